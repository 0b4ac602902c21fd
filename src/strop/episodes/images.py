"""Images among tokens.

A segment keeps the model's own placeholder ids. On the way to a model each becomes a `Patch`, whose value depends on
the image's content. So whatever compares ids, be it a cache, a tree or a router, tells two images apart.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache


@dataclass(frozen=True)
class Image:
    url: str
    """A data URL."""
    token: int
    """The id of its placeholders."""
    tokens: int
    """How many there are."""

    def __repr__(self) -> str:
        return f"<an image of {self.tokens} tokens>"


class Patch(int):
    """One token of an image. It is negative."""

    image: Image
    index: int


@lru_cache(256)
def _patches(image: Image) -> list[Patch]:
    digest = int.from_bytes(hashlib.blake2b(image.url.encode(), digest_size=8).digest())
    patches = [Patch(-1 - (digest + index) % 2**62) for index in range(image.tokens)]
    for index, patch in enumerate(patches):
        patch.image, patch.index = image, index
    return patches


def with_patches(ids: Iterable[int], images: Sequence[Image]) -> Iterable[int]:
    if not images:
        return ids
    patches = (patch for image in images for patch in _patches(image))
    return [next(patches) if id == images[0].token else id for id in ids]


def without_patches(ids: Sequence[int]) -> tuple[tuple[int, ...], tuple[Image, ...]]:
    images = tuple(id.image for id in ids if isinstance(id, Patch) and not id.index)
    return tuple(id.image.token if isinstance(id, Patch) else id for id in ids) if images else tuple(ids), images
