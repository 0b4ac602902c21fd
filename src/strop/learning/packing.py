"""Merges a batch into token trees, each small enough for one pass.

Sorting the turns by their tokens puts them in depth-first order: each adds only what it does not share with the last.
Two tokens are the same only if their ids, their images and their replayed experts are.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from strop.episodes import routes
from strop.episodes.episode import Episode
from strop.episodes.routes import Choices
from strop.models.attention.layout import Branch, Indices, common_length
from strop.models.experts import FREE, Forced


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
    experts: Forced | None = None
    """For each row and layer, those to replay."""


@dataclass(frozen=True)
class _Turn:
    inputs: Indices
    """From the root up to the last sampled token, which predicts nothing and is left out. Experts are hashed in."""
    targets: Indices
    place: int
    ids: list[int]
    experts: Choices | None


def pack_cheaply(episodes: Sequence[Episode], budgets: Sequence[int], replays: bool = True) -> list[MicroBatch]:
    """Each pass computes its shared prefix again. So a larger budget is taken if it saves a sixth of the work."""
    turns = sorted(_turns(episodes, replays), key=lambda turn: turn.inputs.tobytes())
    packings = [_pack(turns, budget) for budget in budgets]
    sizes = [sum(len(micro.ids) for micro in packing) for packing in packings]
    return next(packing for packing, size in zip(packings, sizes, strict=True) if 5 * size <= 6 * min(sizes))


def _pack(turns: Sequence[_Turn], max_tokens: int) -> list[MicroBatch]:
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


def _turns(episodes: Sequence[Episode], replays: bool) -> Iterator[_Turn]:
    """A turn that has several routes counts as one for each."""
    place = 0
    for episode in episodes:
        for index, turn in enumerate(episode.segments):
            if not turn.is_turn:
                continue
            ids, own = episode.ids(index), len(turn.routes) * replays
            start, plain = len(ids) - len(turn.ids), np.array(ids)
            for experts in deque(routes.along(episode.path(index)), own) if own else [None]:
                end = len(ids) if experts is None else len(experts) + 1
                yield _Turn(_keys(plain[: end - 1], experts), plain[start:end], place, ids, experts)
                start, place = end, place + end - start
            if start != len(ids):
                raise ValueError("a turn's routes do not cover its tokens")


def _keys(ids: Indices, experts: Choices | None) -> Indices:
    if experts is None:
        return ids
    factors = np.random.default_rng(0).integers(2**62, size=experts[0].size)
    keys: Indices = ids + (experts.reshape(len(ids), -1).astype(np.int64) + 1) @ factors
    return keys


def _merge(turns: Sequence[_Turn], shared: Sequence[int]) -> MicroBatch:
    ids, branches, rows, experts = list[int](), [], [], []
    path, shape = np.arange(0), next((turn.experts.shape[1:] for turn in turns if turn.experts is not None), None)
    for turn, common in zip(turns, shared, strict=True):
        new = turn.ids[common : len(turn.inputs)]
        path = np.concatenate([path[:common], np.arange(len(ids), len(ids) + len(new))])
        rows.append(path[-len(turn.targets) :])
        if new:
            ids += new
            branches.append(Branch(path, len(new), turn.ids))
        if shape:
            experts.append(np.full((len(new), *shape), FREE) if turn.experts is None else turn.experts[common:])
    targets = np.concatenate([turn.targets for turn in turns])
    places = np.concatenate([turn.place + np.arange(len(turn.targets)) for turn in turns])
    forced = np.concatenate(experts, dtype=np.int16) if shape else None
    return MicroBatch(np.array(ids), branches, np.concatenate(rows), targets, places, forced)
