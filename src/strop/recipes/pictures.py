"""Pictures of a few discs, drawn on the spot. Only by looking can a model tell how many there are."""

import random
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageDraw

_COLOURS = ["red", "green", "blue", "orange", "purple"]
_CELL_PIXELS = 64
_CELLS_PER_SIDE = 4


def problems(count: int, held_out: bool = False) -> Iterator[dict[str, Any]]:
    """Yield `count` pictures of one to four discs. Each answer is as frequent, so a blind guess earns a quarter."""
    for number in range(count):
        discs = number % 4 + 1
        image = _picture(discs, random.Random(f"{held_out}/{number}"))
        yield {"prompt": "How many circles are there? Answer with a digit.", "answer": str(discs), "images": [image]}


def _picture(discs: int, rng: random.Random) -> Image.Image:
    """Draw each disc near the centre of a grid cell of its own, so that none overlap."""
    side = _CELL_PIXELS * _CELLS_PER_SIDE
    image = Image.new("RGB", (side, side), "white")
    for cell in rng.sample(range(_CELLS_PER_SIDE**2), discs):
        column, row = divmod(cell, _CELLS_PER_SIDE)
        x = _CELL_PIXELS * column + _CELL_PIXELS // 2 + rng.randint(-6, 6)
        y = _CELL_PIXELS * row + _CELL_PIXELS // 2 + rng.randint(-6, 6)
        radius = rng.randint(16, 24)
        ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), rng.choice(_COLOURS))
    return image
