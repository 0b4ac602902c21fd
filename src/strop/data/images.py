"""Puts a row's images into its messages."""

import re
from collections import deque
from pathlib import Path
from typing import Any

from strop.data.values import optional
from strop.episodes.episode import Message
from strop.episodes.image_files import as_url
from strop.episodes.messages import PLACEHOLDER, image_part, images_of, normalize_messages, parts_of, text_part
from strop.errors import InputError
from strop.settings import listed
from strop.workers.code import strings_in

_SOURCE_KEYS = ("image_url", "image", "url", "path")
"""The keys under which the formats in use put the image of a message's part."""


def with_images(messages: Any, row: dict[str, Any], field: str | None, folder: Path | None) -> list[Message]:
    """Validate a row's messages, and return them with every image in them as a data URL.

    The images in the row's `field` fill the messages' placeholders in order. If there is no placeholder, they open the
    first user message. Without a `field`, text that spells a placeholder stays text. Paths start at `folder`.
    """
    urls = [as_url(image, folder, decodes=False) for image in listed(optional(row, field, "data.images_field") or [])]
    filler = _PlaceholderFiller(urls, folder, in_text=bool(field))
    if isinstance(messages, list):
        messages = [filler.fill(message) for message in messages]
    filled = normalize_messages(messages)
    if filler.placeholders and filler.placeholders != len(urls):
        raise InputError(
            f"the row has {len(urls)} image(s), and its messages have {filler.placeholders} placeholder(s) for them. "
            f"`data.images_field` is {field!r}; if it is null, {PLACEHOLDER} is text."
        )
    if urls and not filler.placeholders:
        if any(map(images_of, filled)):
            raise InputError(f"the row has images both in its messages and in {field!r}, with no placeholder for those")
        first_user_message = next((message for message in filled if message["role"] == "user"), None)
        if not first_user_message:
            raise InputError("the row has images, and no user's message to show them in")
        first_user_message["content"] = [*map(image_part, urls), *parts_of(first_user_message["content"])]
    return filled


def has_images_from_files(messages: list[Message], row: dict[str, Any]) -> bool:
    """Return whether the messages have an image that the row only names, and does not hold."""
    urls = [url for message in messages if not isinstance(message["content"], str) for url in images_of(message)]
    return bool(urls) and not {text for _, text in strings_in(row)}.issuperset(urls)


class _PlaceholderFiller:
    """Replaces placeholders with a row's images, in order, and counts them.

    A placeholder is an image part without an image or, if `in_text`, an `<image>` in the text of a user or a tool.
    Whatever is malformed passes through unchanged, for `checked` to explain.
    """

    def __init__(self, urls: list[str], folder: Path | None, in_text: bool) -> None:
        self._unused_urls = deque(urls)
        self._folder = folder
        self._in_text = in_text
        self.placeholders = 0

    def fill(self, message: Any) -> Any:
        if not isinstance(message, dict) or not isinstance(message.get("content"), str | list):
            return message
        content = []
        for part in parts_of(message["content"]):
            content += self._expand(part, message.get("role"))
        return message | {"content": content}

    def _expand(self, part: Any, role: Any) -> list[Any]:
        if not isinstance(part, dict):
            return [part]
        if part.get("type") in ("image", "image_url"):
            source = next((part[key] for key in _SOURCE_KEYS if part.get(key)), None)
            return [image_part(as_url(source, self._folder, decodes=False))] if source else self._next_image()
        if not (self._in_text and role in ("user", "tool") and PLACEHOLDER in str(part.get("text"))):
            return [part]
        parts: list[Any] = []
        for text in re.split(f"({PLACEHOLDER})", str(part["text"])):
            parts += self._next_image() if text == PLACEHOLDER else [text_part(text)]
        return parts

    def _next_image(self) -> list[Any]:
        self.placeholders += 1
        return [image_part(self._unused_urls.popleft())] if self._unused_urls else []
