"""Carries images through a chat template, which knows only text.

An image becomes the template's own placeholder, followed by its URL between two `URL_MARK`s. Encoding takes the URLs
out again, and puts each image's tokens in place of its placeholder.
"""

import re
from collections.abc import Sequence
from typing import Protocol

from strop.chat.codec import URL_MARK, TokenCodec
from strop.episodes.messages import Content, parts_of, text_part
from strop.errors import InputError

_MARKED_URL = re.compile(f"{URL_MARK}([^{URL_MARK}]*){URL_MARK}")


class ImageProcessor(Protocol):
    """Turns an image into the tokens that stand for it in a vision-language model's context."""

    token: int
    """The id of the placeholder that the chat template writes once for each image."""

    def ids(self, url: str) -> Sequence[int]:
        """Return the ids that replace that placeholder for this image."""
        ...


def flatten(content: Content, codec: TokenCodec, placeholder: str, untrusted: bool) -> str:
    """Return a message's content as one string: its text escaped, and each image as a placeholder and a marked URL."""
    pieces = []
    for part in parts_of(content):
        if "text" in part:
            pieces.append(codec.escape(part["text"], untrusted))
        else:
            pieces.append(f"{placeholder}{URL_MARK}{part['image_url']['url']}{URL_MARK}")
    return "".join(pieces)


def has_images(text: str) -> bool:
    return URL_MARK in text


def as_parts(text: str, placeholder: str) -> list[dict[str, str]]:
    """Return flattened content as parts again, so that the template places the images itself. The URLs stay text."""
    first, *rest = re.split(f"{re.escape(placeholder)}(?={URL_MARK})", text) if placeholder else [text]
    parts = [text_part(first)] if first or not rest else []
    for text_after in rest:
        parts += [{"type": "image"}, text_part(text_after)]
    return parts


def encode_with_images(text: str, codec: TokenCodec, processor: ImageProcessor | None) -> list[int]:
    """Return the ids of rendered text, with each image's tokens in place of its placeholder."""
    urls = _MARKED_URL.findall(text) if processor else []
    if not (processor and urls):
        return codec.encode(text)
    text_ids = codec.encode(_MARKED_URL.sub("", text))
    count = text_ids.count(processor.token)
    if count != len(urls):
        raise InputError(f"there are {len(urls)} image(s), and the chat template shows {count} placeholder(s)")
    ids: list[int] = []
    remaining_urls = iter(urls)
    for token in text_ids:
        if token == processor.token:
            ids += processor.ids(next(remaining_urls))
        else:
            ids.append(token)
    return ids
