"""Puts a row's images into its messages."""

import re
from collections import deque
from pathlib import Path
from typing import Any

from strop.data.values import optional
from strop.episodes.episode import Message
from strop.episodes.image_files import as_url
from strop.episodes.messages import PLACEHOLDER, checked, image_part, images_of, parts_of, text_part
from strop.errors import InputError
from strop.settings import listed

_SOURCES = ("image_url", "image", "url", "path")


def illustrated(messages: Any, row: dict[str, Any], field: str | None, folder: Path | None) -> list[Message]:
    """Checked messages. The images in `field` fill their placeholders, or else open the first user's message.

    Without a `field`, text that spells a placeholder is text.
    """
    urls = deque(as_url(each, folder) for each in listed(optional(row, field, "data.images_field") or []))
    given, places = len(urls), 0

    def parts(part: Any, role: Any) -> list[Any]:
        nonlocal places
        if not isinstance(part, dict):
            return [part]
        if part.get("type") in ("image", "image_url"):
            if source := next(filter(None, map(part.get, _SOURCES)), None):
                return [image_part(as_url(source, folder))]
            places += 1
            return [image_part(urls.popleft())] if urls else []
        if not (field and role in ("user", "tool") and PLACEHOLDER in str(part.get("text"))):
            return [part]
        texts = re.split(f"({PLACEHOLDER})", str(part["text"]))
        return [
            own
            for text in texts
            for own in (parts({"type": "image"}, role) if text == PLACEHOLDER else [text_part(text)])
        ]

    def filled(message: Any) -> Any:
        if not isinstance(message, dict) or not isinstance(content := message.get("content"), str | list):
            return message
        return message | {"content": [own for part in parts_of(content) for own in parts(part, message.get("role"))]}

    ready = checked(list(map(filled, messages)) if isinstance(messages, list) else messages)
    if places and places != given:
        raise InputError(
            f"the row has {given} image(s), and its messages have {places} placeholder(s) for them. "
            f"`data.images_field` is {field!r}; if it is null, {PLACEHOLDER} is text."
        )
    if urls and any(map(images_of, ready)):
        raise InputError(f"the row has images both in its messages and in {field!r}, with no placeholder for those")
    if urls:
        if not (first := next((each for each in ready if each["role"] == "user"), None)):
            raise InputError("the row has images, and no user's message to show them in")
        first["content"] = [*map(image_part, urls), *parts_of(first["content"])]
    return ready
