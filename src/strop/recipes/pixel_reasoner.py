"""Pixel Reasoner's questions on large images, and its reward for curiosity."""

import logging
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from strop.data.sources import read
from strop.episodes.episode import Episode
from strop.errors import InputError

log = logging.getLogger(__name__)

_WANTED_RATE = 0.3


def questions(folder: str, held_out: bool = False) -> Iterator[dict[str, Any]]:
    """Yield the questions about images from the data set in `folder`. One in forty is held out."""
    file = Path(folder, "release.parquet")
    if not file.is_file():
        raise InputError(
            f"there is no file {file}. Download TIGER-Lab/PixelReasoner-RL-Data, and unzip its images.zip."
        )
    rows = list(read(str(file.resolve())))
    if videos := sum(bool(row.get("is_video")) for row in rows):
        log.warning("%d rows of %s were left out because they are about videos.", videos, file)
    rows = [row for row in rows if not row.get("is_video")]
    held_out_count = (len(rows) + 39) // 40
    held_out_numbers = set(random.Random(0).sample(range(len(rows)), held_out_count))
    for number, row in enumerate(rows):
        if (number in held_out_numbers) == held_out:
            yield {"prompt": row["question"], "answer": row["answer"], "images": [str(Path(folder, row["image"][0]))]}


# A run stores a fingerprint of this function and of the file's docstring, imports and constants. A change to any of
# them, other than to comments, keeps existing runs from resuming.
async def curiosity(episodes: list[Episode]) -> list[float]:
    """A bonus for using the tool while few of the group do, and a cost for each call after the first."""
    counts = [sum(call.status == "ok" for call in episode.calls) for episode in episodes]
    # The bonus is half of how far the share of episodes that used the tool is below the wanted rate.
    bonus = 0.5 * max(_WANTED_RATE - sum(map(bool, counts)) / len(counts), 0)
    # Only an episode that used the tool gets it, less 0.05 for each further call.
    return [bonus * bool(count) + 0.05 * min(1 - count, 0) for count in counts]
