"""Brings OpenAI-style messages, from data or from an agent, into one form."""

import json
from collections.abc import Sequence
from typing import Any

from strop.episodes.episode import Message
from strop.errors import InputError, shorten

Content = str | list[dict[str, Any]]
"""It is a list of parts only if one of them is an image."""
PLACEHOLDER = "<image>"

_ROLES = ("system", "user", "assistant", "tool")


def checked(messages: Any) -> list[Message]:
    """Copies in which content without images is a string, arguments are JSON text, and nothing is null."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"expected a list of messages, not {shorten(repr(messages))}")
    return [_message(message) for message in messages]


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def joined(parts: Sequence[dict[str, Any]]) -> Content:
    if any("image_url" in part for part in parts):
        return [part for part in parts if part.get("text") != ""]
    return "".join(part["text"] for part in parts)


def parts_of(content: Content) -> list[dict[str, Any]]:
    return [text_part(content)] if isinstance(content, str) else content


def with_images(text: str, urls: Sequence[str]) -> Content:
    """Each takes the place of a placeholder, if there is one for each. Otherwise they follow the text."""
    texts = text.split(PLACEHOLDER) if text.count(PLACEHOLDER) == len(urls) else [text, *[""] * len(urls)]
    pairs = zip(map(image_part, urls), map(text_part, texts[1:]), strict=True)
    return joined([text_part(texts[0]), *(part for pair in pairs for part in pair)])


def text_of(message: Message) -> str:
    return "".join(part.get("text") or "" for part in parts_of(message.get("content") or ""))


def images_of(message: Message) -> list[str]:
    return [part["image_url"]["url"] for part in parts_of(message["content"]) if "image_url" in part]


def _message(message: Any) -> Message:
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        raise InputError(f"a message needs a role ({', '.join(_ROLES)}) and content: {shorten(repr(message))}")
    message = {key: value for key, value in message.items() if value is not None}
    calls = message.pop("tool_calls", [])
    content = message.get("content", "" if calls else None)
    if not isinstance(content, str | list) or not isinstance(calls, list):
        raise InputError(f"a message's content must be text, and its calls a list: {shorten(repr(message))}")
    content = content if isinstance(content, str) else joined(list(map(_part, content)))
    if not isinstance(content, str) and message["role"] not in ("user", "tool"):
        raise InputError(f"only the user and tools can show images, and not the {message['role']}")
    return {**message, "content": content} | ({"tool_calls": list(map(_call, calls))} if calls else {})


def _part(part: Any) -> dict[str, Any]:
    if isinstance(part, dict) and part.get("type") == "text":
        return text_part(str(part.get("text", "")))
    address = part.get("image_url") if isinstance(part, dict) else None
    if isinstance(url := address.get("url") if isinstance(address, dict) else address, str):
        return image_part(url)
    raise InputError(f"a message's content must be text or images: {shorten(repr(part))}")


def _call(call: Any) -> dict[str, Any]:
    try:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        if isinstance(name, str) and isinstance(json.loads(text), dict):
            return {"type": "function", **call, "function": {"name": name, "arguments": text}}
    except (KeyError, TypeError, ValueError, AttributeError):
        pass
    raise InputError(f'a tool call needs a "function" with a name and an object of arguments: {shorten(repr(call))}')
