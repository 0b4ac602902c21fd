"""The KV cache, in pages that form a tree: sequences share their common start, which stays until room is needed.

A slot holds one token's keys and values, and a page is a run of slots. Sharing is by token, and not by page: a sequence
that departs from another in mid-page goes on in a page of its own, and nothing is copied.
"""

from array import array
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from strop.episodes.routes import Choices
from strop.models.attention.layout import Indices, States

SPARE_STATES = 16
"""Recurrent states that no request is at, such as those after prompts and where they part."""

_LEAST_PAGES = 64
_LEAST_COMPILED_SLOTS = 2**16


@dataclass(eq=False, slots=True)
class Page:
    """Consecutive tokens, which follow the first `after` of its parent's."""

    first_slot: int
    parent: "Page | None"
    after: int
    tokens: list[int] = field(default_factory=list)
    children: dict[int, dict[int, list["Page"]]] = field(default_factory=dict)
    """By their `after`, and then by their first token."""
    users: int = 0


Run = tuple[Page, int, int]
"""A page's tokens from one offset to another."""


@dataclass(eq=False)
class Path:
    """The tokens that one sequence holds, from the root on. Their pages cannot be evicted."""

    pages: list[Page] = field(default_factory=list)
    offset: int = 0
    """How many tokens of the last page are its own."""
    slots: "array[int]" = field(default_factory=lambda: array("q"))

    def __len__(self) -> int:
        return len(self.slots)


class PrefixCache:
    """Holds the keys and values of one weight version."""

    def __init__(
        self, capacity: int, page_size: int, spare_states: int | None = None, is_compiled: bool = False
    ) -> None:
        """A small cache has smaller pages. If it `is_compiled` against, its tensors take few sizes."""
        self.page_size = min(page_size, 1 << max(capacity // _LEAST_PAGES, 1).bit_length() - 1)
        self._pages, self._spare_states, self._is_compiled = -(-capacity // self.page_size), spare_states, is_compiled
        self.states: States | None = None if spare_states is None else {}
        """If the model is recurrent, a sequence can go on only from a slot that has one."""
        self.experts: Choices | None = None
        """By slot."""
        self._root = Page(-1, None, 0)
        self._touched = 0
        self._free: list[int] = []
        # Longest unused first. Paths are released from the tip, so a page always comes before its parent.
        self._idle: OrderedDict[Page, None] = OrderedDict()
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def capacity(self) -> int:
        return self._pages * self.page_size

    @property
    def room(self) -> int:
        """The slots of all pages that are not in use."""
        return (self._pages - self._touched + len(self._free) + len(self._idle)) * self.page_size

    def enlarge(self, tokens: int) -> None:
        self._pages += tokens // self.page_size

    def room_after(self, path: Path) -> int:
        return self.room + len(self._tail(path))

    def match(self, path: Path, ids: Sequence[int], end: int) -> list[Run]:
        """The longest continuation of the path by `ids[len(path) : end]` that the cache has."""
        start = path.pages[-1] if path.pages else self._root
        best, furthest = (start, path.offset), len(path)
        open_ends = [(start, path.offset, len(path))]
        while open_ends:  # a tree and not a line: decoding may leave the same tokens in two pages
            page, offset, position = open_ends.pop()
            same = _common(page.tokens[offset:], list(ids[position : min(end, position + len(page.tokens) - offset)]))
            if position + same > furthest:
                best, furthest = (page, offset + same), position + same
            for after, by_token in page.children.items():
                if offset <= after <= offset + same and (at := position + after - offset) < end:
                    open_ends += [(child, 0, at) for child in by_token.get(ids[at], ())]
        (page, stop), runs = best, []
        while page is not start:
            assert page.parent
            runs.append((page, 0, stop))
            page, stop = page.parent, page.after
        return [run for run in [(start, path.offset, stop), *reversed(runs)] if run[1] < run[2]]

    def follow(self, path: Path, runs: Sequence[Run], count: int) -> None:
        """Extends the path by the first `count` tokens of a match."""
        for page, start, stop in runs:
            if (stop := min(stop, start + count)) > start:
                self._enter(path, page, start, stop)
                count -= stop - start

    def extend(self, path: Path, ids: Sequence[int], end: int) -> None:
        """Gives `ids[len(path) : end]` slots that are about to be computed, as far as there is room."""
        self.follow(path, self.match(path, ids, end), end)
        new = ids[len(path) : min(end, len(path) + self.room_after(path))]
        self.append(path, new, self._take(self._pages_for(len(new) - len(self._tail(path)))))

    def needs(self, paths: Sequence[Path], count: int) -> int:
        """The room that `reserve` would take."""
        return self.page_size * sum(self._pages_for(count - len(tail)) for tail in self._tails(paths))

    def reserve(self, paths: Sequence[Path], count: int) -> tuple[Indices, list[list[int]]]:
        """`count` slots for each path's next tokens, and its new pages. `append` must follow for each, in order."""
        slots, pages = np.empty((len(paths), count), dtype=np.int64), []
        for row, tail in enumerate(self._tails(paths)):
            pages.append(self._take(self._pages_for(count - len(tail))))
            offsets = range(min(count, self.page_size))
            slots[row] = [*tail[:count], *(first + offset for first in pages[-1] for offset in offsets)][:count]
        return slots, pages

    def append(self, path: Path, tokens: Sequence[int], pages: Sequence[int]) -> None:
        """Puts tokens into the rest of the path's page, and then into new ones. Any that are left over go back."""
        if done := min(len(self._tail(path)), len(tokens)):
            path.pages[-1].tokens += tokens[:done]
            self._enter(path, path.pages[-1], path.offset, path.offset + done)
        for first_slot in pages:
            if not (own := list(tokens[done : done + self.page_size])):
                self._free.append(first_slot)
                continue
            parent = path.pages[-1] if path.pages else self._root
            page = Page(first_slot, parent, path.offset, own)
            parent.children.setdefault(page.after, {}).setdefault(own[0], []).append(page)
            self._enter(path, page, 0, len(own))
            done += len(own)

    def release(self, path: Path) -> None:
        for page in reversed(path.pages):
            page.users -= 1
            if not page.users:
                self._idle[page] = None

    def _enter(self, path: Path, page: Page, start: int, stop: int) -> None:
        if not start:
            self._idle.pop(page, None)
            page.users += 1
            path.pages.append(page)
        path.offset = stop
        path.slots.extend(range(page.first_slot + start, page.first_slot + stop))

    def _tail(self, path: Path) -> range:
        """The unused slots of its last page, unless another sequence has gone on there."""
        if not path.pages or path.offset < len((page := path.pages[-1]).tokens):
            return range(0)
        return range(page.first_slot + path.offset, page.first_slot + self.page_size)

    def _tails(self, paths: Sequence[Path]) -> Iterator[range]:
        """Of paths that end at the same token, the first gets the rest of the page."""
        taken = set[range]()
        for tail in map(self._tail, paths):
            yield range(0) if tail in taken else tail
            taken.add(tail)

    def _pages_for(self, tokens: int) -> int:
        return max(-(-tokens // self.page_size), 0)

    def _take(self, count: int) -> list[int]:
        """The first slots of pages that belong to nobody: free ones, then new ones, and last evicted ones."""
        taken = [self._free.pop() for _ in range(min(count, len(self._free)))]
        while len(taken) < count and self._touched < self._pages:
            taken.append(self._touched * self.page_size)
            self._touched += 1
        return taken + [self._evict() for _ in range(count - len(taken))]

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        assert page.parent and not page.children
        by_token = page.parent.children[page.after]
        by_token[page.tokens[0]].remove(page)
        if not by_token[page.tokens[0]]:
            del by_token[page.tokens[0]]
        if not by_token:
            del page.parent.children[page.after]
        for slot in range(page.first_slot, page.first_slot + len(page.tokens)) if self.states else ():
            (self.states or {}).pop(slot, None)
        return page.first_slot

    def thin_states(self, passed: Collection[int], in_use: Collection[int]) -> None:
        """A state takes as much memory as thousands of tokens, so few are kept."""
        if self.states is not None:
            idle = [slot for slot in self.states if slot not in in_use]
            for slot in {*idle} - {*[slot for slot in reversed(idle) if slot not in passed][: self._spare_states]}:
                del self.states[slot]

    def store_experts(self, slots: Indices, choices: Choices) -> None:
        if self.experts is None:
            self.experts = choices[:0]
        if len(self.experts) < self._touched * self.page_size:
            self.experts = np.pad(self.experts, [(0, self._size() - len(self.experts)), (0, 0), (0, 0)])
        self.experts = self.experts.astype(np.promote_types(self.experts.dtype, choices.dtype), copy=False)
        self.experts[slots] = choices

    def store(self, slots: Tensor, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Writes one layer's new keys and values, and returns those of all slots."""
        self._layers.setdefault(layer, (keys[:0], values[:0]))
        all_keys, all_values = self._grown(layer)
        return all_keys.index_copy_(0, slots, keys), all_values.index_copy_(0, slots, values)

    def tensors(self) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values."""
        return [self._grown(layer) for layer in sorted(self._layers)]

    def _grown(self, layer: int) -> tuple[Tensor, Tensor]:
        """The tensors grow with use, so that a generous budget costs nothing."""
        if len((held := self._layers[layer])[0]) < self._touched * self.page_size:
            # FlexAttention reads whole tiles, and a weight of 0 would not hide a NaN in a slot that was never written.
            make = Tensor.new_zeros if self._is_compiled else Tensor.new_empty
            keys, values = (make(old, (self._size(), *old.shape[1:])) for old in held)
            keys[: len(held[0])], values[: len(held[1])] = held
            self._layers[layer] = keys, values
        return self._layers[layer]

    def _size(self) -> int:
        """How many slots the tensors should have now."""
        if not self._is_compiled:
            return min(2 * self._touched * self.page_size, self.capacity)
        pages = self._pages
        while pages // 4 >= max(self._touched, _LEAST_COMPILED_SLOTS // self.page_size):
            pages //= 4
        return pages * self.page_size


def _common(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(index for index in range(length) if first[index] != second[index])
