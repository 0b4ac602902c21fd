"""The scheduler: decides which tokens are computed next, and whom to preempt when the KV cache is full.

It needs no model. A preempted request gives up its pages, and is prefilled again later.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from strop.models.attention.layout import Branch
from strop.sampling.embedded.kv_cache import Path, PrefixCache

# A new request leaves at least this many tokens of room to each running one, or it would soon be preempted.
_HEADROOM = 16


@dataclass(eq=False)
class Request:
    """A sequence whose tokens are to be computed. It is all that the scheduler knows of a job."""

    ids: list[int]
    next_output: int
    """The index of the first token whose output is still needed. Those before it may come from the prefix cache."""
    path: Path = field(default_factory=Path)
    """The tokens that it holds in the KV cache."""
    held_before: int = 0
    """How many of its tokens it, or its episode, has had in the cache. Computing those counts as recomputation."""
    arrival: int = 0
    """Its episode's number, in order of arrival. The youngest are preempted first: they have least to recompute."""

    @property
    def missing(self) -> int:
        """How many of its tokens are not in the KV cache."""
        return len(self.ids) - len(self.path)

    def release(self, cache: PrefixCache) -> None:
        """Give up its pages, because it has ended or is preempted."""
        self.held_before = max(self.held_before, len(self.path))
        cache.release(self.path)
        self.path = Path()


@dataclass
class ScheduledBatch:
    """The tokens of one forward pass, with the KV cache slots that their keys and values go to."""

    ids: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    outputs: dict[Request, list[int]] = field(default_factory=dict)
    """The rows whose logits each request needs. Requests with the same tokens share rows."""
    recomputed: int = 0
    """How many of its tokens were in the cache before."""


def schedule(
    requests: Sequence[Request],
    cache: PrefixCache,
    max_tokens: int,
    paused: Collection[Request] = (),
    decoding: int = 0,
) -> ScheduledBatch:
    """Fill a batch of at most `max_tokens` from the requests, in order, and allocate its slots.

    A long prompt is prefilled in chunks. When the KV cache is full, younger requests are preempted, and so are the
    `paused` ones of episodes between two turns. `decoding` counts the requests in multi-step decoding, outside this
    batch. They keep their tokens, and room to grow.
    """
    batch = ScheduledBatch()
    row_of: dict[int, int] = {}  # by slot
    is_full = False
    for place, request in enumerate(requests):
        budget = max_tokens - len(batch.ids)
        is_new = not request.path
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
        start = len(request.path)
        count = min(request.missing, budget)
        if count > cache.room_after(request.path):
            # A paused request is preempted for a younger one only if nothing else could go on.
            preemptible = [other for other in paused if other.arrival > request.arrival or not (place or decoding)]
            for victim in _youngest_first([*requests[place + 1 :], *preemptible]):
                victim.release(cache)
                if count <= cache.room_after(request.path):
                    break
        cache.extend(request.path, request.ids, start + count)
        slots = request.path.slots[start:].tolist()
        if slots:
            new_rows = range(len(batch.ids), len(batch.ids) + len(slots))
            row_of.update(zip(slots, new_rows, strict=True))
            rows += new_rows[max(request.next_output - start, 0) :]
            batch.ids += request.ids[start : start + len(slots)]
            batch.slots += slots
            batch.branches.append(Branch(np.array(request.path.slots), len(slots), request.ids))
            batch.recomputed += max(min(len(slots), request.held_before - start), 0)
        if rows:
            batch.outputs[request] = rows
            request.next_output += len(rows)
    return batch


def reuse(request: Request, cache: PrefixCache, row_of: dict[int, int]) -> list[int]:
    """Extend the request's path over tokens that are in the prefix cache, or already in this batch.

    `row_of` has the batch's row for each of its slots. Return the rows among those whose outputs the request needs.
    """
    start = len(request.path)
    runs = cache.match(request.path, request.ids, len(request.ids))
    slots = list(chain.from_iterable(range(page.first_slot + low, page.first_slot + high) for page, low, high in runs))
    unwanted = usable = min(max(request.next_output - start, 0), len(slots))
    while usable < len(slots) and slots[usable] in row_of:
        usable += 1
    if cache.states is not None:  # a recurrent model can go on only from a state
        while usable and slots[usable - 1] not in row_of and slots[usable - 1] not in cache.states:
            usable -= 1
        if usable and slots[usable - 1] in cache.states:
            last_slot = slots[usable - 1]
            cache.states[last_slot] = cache.states.pop(last_slot)  # makes it the most recently used
    cache.follow(request.path, runs, usable)
    return [row_of[slot] for slot in slots[unwanted:usable]]


def _youngest_first(requests: Sequence[Request]) -> list[Request]:
    return sorted(requests, key=lambda request: request.arrival)[::-1]


def preempt(
    decoding: Sequence[Request],
    steps: int,
    requests: Sequence[Request],
    cache: PrefixCache,
    paused: Collection[Request],
) -> None:
    """Preempt requests, youngest first, until each that is still `decoding` has room for `steps` more tokens."""
    for victim in _youngest_first([*requests, *paused]):
        if cache.needs([request.path for request in decoding if request.path], steps) <= cache.room:
            return
        victim.release(cache)
