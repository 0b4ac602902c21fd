"""Merges a batch into token trees, each small enough for one pass.

Sorting the turns by their tokens puts them in depth-first order: each adds only what it does not share with the last.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from strop.episodes.episode import Episode
from strop.models.attention.layout import Branch, Indices, common_length


@dataclass(frozen=True)
class MicroBatch:
    ids: Indices
    branches: list[Branch]
    rows: Indices
    """For each sampled token, the row that predicts it. Several episodes may use one row."""
    targets: Indices
    """Its id."""
    places: Indices
    """Its place in the batch's columns."""


@dataclass(frozen=True)
class _Turn:
    inputs: Indices
    """From the root up to the last sampled token, which predicts nothing and is left out."""
    targets: Indices
    place: int


def pack_cheaply(episodes: Sequence[Episode], budgets: Sequence[int]) -> list[MicroBatch]:
    """Each pass computes its shared prefix again. So a larger budget is taken if it saves a sixth of the work."""
    packings = [pack(episodes, budget) for budget in budgets]
    sizes = [sum(len(micro.ids) for micro in packing) for packing in packings]
    return next(packing for packing, size in zip(packings, sizes, strict=True) if 5 * size <= 6 * min(sizes))


def pack(episodes: Sequence[Episode], max_tokens: int) -> list[MicroBatch]:
    turns = sorted(_turns(episodes), key=lambda turn: turn.inputs.tobytes())
    shared = [common_length(*pair) for pair in pairwise([np.arange(0), *(turn.inputs for turn in turns)])]
    added = np.cumsum([len(turn.inputs) - common for turn, common in zip(turns, shared, strict=True)])

    def size(start: int, end: int) -> int:
        return len(turns[start].inputs) + int(added[end - 1] - added[start])

    micro_batches, start = [], 0
    while start < len(turns):
        end = start + 1
        # A turn that extends all that is there joins even past the budget: alone, it would be just as long.
        while end < len(turns) and size(start, end + 1) <= max(max_tokens, len(turns[end].inputs)):
            end += 1
        if end < len(turns):
            # The next pass computes again what it shares with this one, so cut where that is least.
            half_full = [cut for cut in range(end - 1, start, -1) if 2 * size(start, cut) >= max_tokens]
            end = min([end, *half_full], key=shared.__getitem__)
        micro_batches.append(_merge(turns[start:end], [0, *shared[start + 1 : end]]))
        start = end
    return micro_batches


def _turns(episodes: Sequence[Episode]) -> Iterator[_Turn]:
    place = 0
    for episode in episodes:
        for ids, turn in episode.turns_in_context():
            yield _Turn(np.array(ids[:-1]), np.array(turn.ids), place)
            place += len(turn.ids)


def _merge(turns: Sequence[_Turn], shared: Sequence[int]) -> MicroBatch:
    ids, branches, rows = [], [], []
    path, size = np.arange(0), 0
    for turn, common in zip(turns, shared, strict=True):
        new = turn.inputs[common:]
        path = np.concatenate([path[:common], np.arange(size, size + len(new))])
        size += len(new)
        rows.append(path[-len(turn.targets) :])
        if len(new):
            ids.append(new)
            branches.append(Branch(path, len(new)))
    targets = np.concatenate([turn.targets for turn in turns])
    places = np.concatenate([turn.place + np.arange(len(turn.targets)) for turn in turns])
    return MicroBatch(np.concatenate(ids), branches, np.concatenate(rows), targets, places)
