"""Images on their way through a chat template, which knows only text.

An image becomes the template's own placeholder, and then its URL between two noncharacters. Encoding takes the URLs out
again, and puts each image's tokens in place of its placeholder.
"""

import re
from collections.abc import Sequence
from typing import Any, Protocol

from strop.chat.codec import EDGE, Codec
from strop.episodes.messages import Content
from strop.errors import InputError

_URL = re.compile(f"{EDGE}([^{EDGE}]*){EDGE}")


class ImageProcessor(Protocol):
    token: int

    def ids(self, url: str) -> Sequence[int]: ...


def flattened(content: Content, codec: Codec, placeholder: str, untrusted: bool) -> str:
    parts: Any = [{"text": content}] if isinstance(content, str) else content
    return "".join(
        codec.escape(part["text"], untrusted)
        if "text" in part
        else f"{placeholder}{EDGE}{part['image_url']['url']}{EDGE}"
        for part in parts
    )


def has_images(text: str) -> bool:
    return EDGE in text


def as_parts(text: str, placeholder: str) -> list[dict[str, str]]:
    """For the template to place the images itself."""
    first, *rest = re.split(f"{re.escape(placeholder)}(?={EDGE})", text) if placeholder else [text]
    images = [part for each in rest for part in ({"type": "image"}, {"type": "text", "text": each})]
    return [{"type": "text", "text": first}] * bool(first or not rest) + images


def encoded(text: str, codec: Codec, eyes: ImageProcessor | None) -> list[int]:
    if not (eyes and (urls := _URL.findall(text))):
        return codec.encode(text)
    plain, images = codec.encode(_URL.sub("", text)), iter(urls)
    if (count := plain.count(eyes.token)) != len(urls):
        raise InputError(f"there are {len(urls)} image(s), and the chat template shows {count} placeholder(s)")
    return [id for each in plain for id in (eyes.ids(next(images)) if each == eyes.token else [each])]
