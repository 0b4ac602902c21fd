"""Decides which tokens are computed next, and who gives way when the KV cache is full. It needs no model."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from strop.models.attention.layout import Branch
from strop.sampling.embedded.kv_cache import Path, PrefixCache

# A new request leaves at least this many tokens of room to each running one, or it would soon be pushed out again.
_HEADROOM = 16


@dataclass(eq=False)
class Request:
    """A sequence whose tokens are to be computed."""

    ids: list[int]
    wanted: int
    """The first token whose output is still needed. Those before it may come from the cache."""
    path: Path = field(default_factory=Path)
    """The tokens that it holds in the cache."""
    known: int = 0
    """How many of its tokens it, or its episode, has held before."""
    number: int = 0
    """Of its episode, in the order of arrival. The youngest give way: they have the least to compute again."""

    @property
    def missing(self) -> int:
        return len(self.ids) - len(self.path)

    def release(self, cache: PrefixCache) -> None:
        self.known = max(self.known, len(self.path))
        cache.release(self.path)
        self.path = Path()


@dataclass
class Pass:
    """One forward pass over the cache."""

    ids: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    outputs: dict[Request, list[int]] = field(default_factory=dict)
    """The rows that each request wants. Requests with the same tokens share rows."""
    recomputed: int = 0


def schedule(
    requests: Sequence[Request],
    cache: PrefixCache,
    max_tokens: int,
    paused: Collection[Request] = (),
    decoding: int = 0,
) -> Pass:
    """Serves requests in order. When the cache is full, younger ones give way.

    `decoding` counts requests that go on outside this pass. They keep their tokens, and room to grow.
    """
    batch, row_of, is_full = Pass(), dict[int, int](), False
    for place, request in enumerate(requests):
        budget, is_new = max_tokens - len(batch.ids), not request.path
        if not budget:
            break
        if is_new and is_full:  # it must not overtake an older one that waits for room
            continue
        rows = reuse(request, cache, row_of)
        headroom = (place + decoding) * max(_HEADROOM, cache.page_size)
        if is_new and headroom and request.missing + headroom > cache.room:
            request.release(cache)
            is_full = True
            continue
        start, count = len(request.path), min(request.missing, budget)
        if count > cache.room_after(request.path):
            # One that is paused gives way to a younger one only if nothing else could go on.
            others = [each for each in paused if each.number > request.number or not (place or decoding)]
            for victim in _youngest_first([*requests[place + 1 :], *others]):
                victim.release(cache)
                if count <= cache.room_after(request.path):
                    break
        cache.extend(request.path, request.ids, start + count)
        if slots := request.path.slots[start:].tolist():
            own_rows = range(len(batch.ids), len(batch.ids) + len(slots))
            row_of.update(zip(slots, own_rows, strict=True))
            rows += own_rows[max(request.wanted - start, 0) :]
            batch.ids += request.ids[start : start + len(slots)]
            batch.slots += slots
            batch.branches.append(Branch(np.array(request.path.slots), len(slots), request.ids))
            batch.recomputed += max(min(len(slots), request.known - start), 0)
        if rows:
            batch.outputs[request] = rows
            request.wanted += len(rows)
    return batch


def reuse(request: Request, cache: PrefixCache, row_of: dict[int, int]) -> list[int]:
    """Moves past tokens that are cached or already in this pass. Returns the wanted rows among the latter."""
    runs, start = cache.match(request.path, request.ids, len(request.ids)), len(request.path)
    slots = list(chain.from_iterable(range(page.first_slot + low, page.first_slot + high) for page, low, high in runs))
    unwanted = usable = min(max(request.wanted - start, 0), len(slots))
    while usable < len(slots) and slots[usable] in row_of:
        usable += 1
    if cache.states is not None:
        while usable and slots[usable - 1] not in row_of and slots[usable - 1] not in cache.states:
            usable -= 1
        if usable and (slot := slots[usable - 1]) in cache.states:
            cache.states[slot] = cache.states.pop(slot)  # the longest unused goes first
    cache.follow(request.path, runs, usable)
    return [row_of[slot] for slot in slots[unwanted:usable]]


def _youngest_first(requests: Sequence[Request]) -> list[Request]:
    return sorted(requests, key=lambda request: request.number)[::-1]


def preempt(
    decoding: Sequence[Request],
    steps: int,
    requests: Sequence[Request],
    cache: PrefixCache,
    paused: Collection[Request],
) -> None:
    """Makes room for `steps` tokens of each that is `decoding`."""
    for victim in _youngest_first([*requests, *paused]):
        if cache.needs([request.path for request in decoding if request.path], steps) <= cache.room:
            return
        victim.release(cache)
