"""Brings OpenAI-style messages, from data or from an agent, into one form."""

import json
from typing import Any

from strop.episodes.episode import Message
from strop.errors import InputError, shorten

_ROLES = ("system", "user", "assistant", "tool")


def checked(messages: Any) -> list[Message]:
    """Copies in which content is a string, arguments are JSON text, and nothing is null."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"expected a list of messages, not {shorten(repr(messages))}")
    return [_message(message) for message in messages]


def _message(message: Any) -> Message:
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        raise InputError(f"a message needs a role ({', '.join(_ROLES)}) and content: {shorten(repr(message))}")
    message = {key: value for key, value in message.items() if value is not None}
    calls = message.pop("tool_calls", [])
    content = message.get("content", "" if calls else None)
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text", "")) for part in content)
    if not isinstance(content, str) or not isinstance(calls, list):
        raise InputError(f"a message's content must be text, and its calls a list: {shorten(repr(message))}")
    return {**message, "content": content} | ({"tool_calls": list(map(_call, calls))} if calls else {})


def _call(call: Any) -> dict[str, Any]:
    try:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        if isinstance(name, str) and isinstance(json.loads(text), dict):
            return {"type": "function", **call, "function": {"name": name, "arguments": text}}
    except (KeyError, TypeError, ValueError, AttributeError):
        pass
    raise InputError(f'a tool call needs a "function" with a name and an object of arguments: {shorten(repr(call))}')
