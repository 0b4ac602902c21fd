"""Decides which tokens the next pass computes. It needs no model."""

from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from strop.models.attention.layout import Branch
from strop.sampling.cache import Node, PrefixCache

# A new request leaves this many tokens of room to each running one, or it would soon be pushed out again.
_HEADROOM = 16


@dataclass(eq=False)
class Request:
    ids: list[int]
    wanted: int
    """The first token whose output is still needed. Those before it may come from the cache."""
    tip: Node | None = None
    slots: "array[int]" = field(default_factory=lambda: array("q"))
    """Of the tokens that it holds in the cache."""
    known: int = 0
    """How many of its tokens it, or its episode, has held before."""

    def advance(self, cache: PrefixCache, filled: int | None = None) -> Node:
        tip = self.tip = cache.enter(self.tip or cache.root, self.ids[len(self.slots)], filled)
        self.slots.append(tip.slot)
        return tip

    def release(self, cache: PrefixCache) -> None:
        self.known = max(self.known, len(self.slots))
        if self.tip:
            cache.release(self.tip)
        self.tip, self.slots = None, array("q")


@dataclass
class Pass:
    ids: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    outputs: dict[Request, list[int]] = field(default_factory=dict)
    """The rows that each request wants. Requests with the same tokens share rows."""
    recomputed: int = 0


def schedule(
    requests: Sequence[Request], cache: PrefixCache, max_tokens: int, paused: Collection[Request] = ()
) -> Pass:
    """Serves requests in order. When the cache is full, paused ones and then the last ones give way."""
    batch = Pass()
    row_of: dict[Node, int] = {}
    for place, request in enumerate(requests):
        budget = max_tokens - len(batch.ids)
        if not budget:
            break
        is_new = request.tip is None
        later = chain(paused, map(requests.__getitem__, range(len(requests) - 1, place, -1)))
        rows = reuse(request, cache, row_of)
        missing = len(request.ids) - len(request.slots)
        if is_new and place and missing + _HEADROOM * place > cache.room:
            request.release(cache)
            break
        count = min(missing, budget)
        while count > cache.room and (last := next(later, None)):
            last.release(cache)
        if count := min(count, cache.room):
            batch.recomputed += max(min(count, request.known - len(request.slots)), 0)
            for index in range(len(request.slots), len(request.slots) + count):
                node = request.advance(cache)
                row_of[node] = len(batch.ids)
                batch.ids.append(node.token)
                batch.slots.append(node.slot)
                if index >= request.wanted:
                    rows.append(row_of[node])
            batch.branches.append(Branch(np.array(request.slots), count, request.ids))
        if rows:
            batch.outputs[request] = rows
            request.wanted += len(rows)
    return batch


def reuse(request: Request, cache: PrefixCache, row_of: dict[Node, int]) -> list[int]:
    """Moves past tokens that are cached or already in this pass. Returns the wanted rows among the latter."""
    node, known, usable = request.tip or cache.root, 0, 0
    for index in range(len(request.slots), len(request.ids)):
        if not (child := node.children.get(request.ids[index])) or (index >= request.wanted and child not in row_of):
            break
        node, known = child, known + 1
        if cache.states is None or node in row_of or node.slot in cache.states:
            usable = known
    nodes = [request.advance(cache) for _ in range(usable)]
    if nodes and cache.states and (slot := nodes[-1].slot) in cache.states:
        cache.states[slot] = cache.states.pop(slot)  # the longest unused goes first
    return [row_of[node] for index, node in enumerate(nodes, len(request.slots) - usable) if index >= request.wanted]
