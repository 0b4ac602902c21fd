"""Pictures of a few discs, drawn on the spot. Only by looking can a model tell how many there are."""

import random
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageDraw

_COLOURS = ["red", "green", "blue", "orange", "purple"]
_CELL, _CELLS = 64, 4


def problems(count: int, held_out: bool = False) -> Iterator[dict[str, Any]]:
    """Each answer is as frequent as any other, so a blind guess earns a quarter."""
    for number in range(count):
        rng, discs = random.Random(f"{held_out}/{number}"), number % 4 + 1
        image = Image.new("RGB", (_CELL * _CELLS,) * 2, "white")
        for cell in rng.sample(range(_CELLS**2), discs):
            x, y = (_CELL * place + _CELL // 2 + rng.randint(-6, 6) for place in divmod(cell, _CELLS))
            radius = rng.randint(16, 24)
            ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), rng.choice(_COLOURS))
        yield {"prompt": "How many circles are there? Answer with a digit.", "answer": str(discs), "images": [image]}
