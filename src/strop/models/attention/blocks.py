"""Tree attention from torch's ordinary attention, for any device.

Branches that share enough ancestors form a block, which reads their keys once under a mask. Others stay apart, so that
the cost follows each one's own context. Blocks of about one shape are stacked into a single call.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from strop.models.attention.in_place import MAX_ROWS, InPlace
from strop.models.attention.layout import Attend, Branch, Compiled, Indices, depths
from strop.models.memory.activations import attention_once, is_keeping
from strop.models.memory.budget import MAX_BLOCK_ROWS

Store = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes a layer's number and its new keys and values, and returns all that paths may point to."""


@dataclass(frozen=True)
class _Costs:
    """In query-key pairs."""

    call: int
    max_rows: int
    """Of a block. Short ones skip most of the keys that lie ahead of them."""
    max_keys: int
    """Of a stack, which copies them."""
    fetch: int = 4
    """For one key."""

    def of(self, rows: int, keys: int) -> int:
        return (rows + self.fetch) * keys


_ON_CPU, _ON_ACCELERATOR = _Costs(2_500, 256, 4096), _Costs(500_000, MAX_BLOCK_ROWS, 2**18)
_ON_CUDA = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass
class _Block:
    branches: list[Branch]
    keys: Indices
    """Sorted."""
    rows: int
    first_row: int
    """Its rows follow one another."""


class _Stack:
    """Blocks padded to one shape. A padding row repeats a real one, and no row sees a padding key."""

    def __init__(self, blocks: Sequence[_Block], device: torch.device) -> None:
        self.count, self.height = len(blocks), max(block.rows for block in blocks)
        width = max(len(block.keys) for block in blocks)
        branches = [(block, branch) for block in blocks for branch in block.branches]
        key_depths = np.full((len(branches), width), np.iinfo(np.int32).max, dtype=np.int32)
        for number, (block, branch) in enumerate(branches):
            key_depths[number, np.searchsorted(block.keys, branch.path)] = np.arange(len(branch.path))
        heights = np.array([[block.rows] for block in blocks])
        offsets = np.minimum(np.arange(self.height), heights - 1)
        self.rows: Indices = (offsets + [[block.first_row] for block in blocks]).ravel()
        own_rows = offsets + heights.cumsum()[:, None] - heights
        row_branches = np.repeat(np.arange(len(branches)), [branch.rows for _, branch in branches])[own_rows]
        row_depths = depths([branch for _, branch in branches])[own_rows].astype(np.int32)
        keys = np.concatenate([np.resize(block.keys, width) for block in blocks])
        self._keys, self._key_depths, self._row_branches, self._row_depths = (
            torch.from_numpy(each).to(device) for each in (keys, key_depths, row_branches, row_depths)
        )
        self._masks: dict[int | None, Tensor] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float, **more: Any
    ) -> Tensor:
        if query.is_cpu:
            return self._attend(query, key, value, window, scale, **more)
        # The masks and the copied keys of all blocks are quadratic in the context, so backward makes them again.
        attend = partial(checkpoint, use_reentrant=False) if torch.is_grad_enabled() else operator.call
        output: Tensor = attend(self._attend, query, key, value, window, scale, **more)
        return output

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float, **more: Any
    ) -> Tensor:
        group = query.shape[1] // key.shape[1]
        # The heads that share a key become extra rows, so that it is read once for all of them.
        folded = query.view(self.count, self.height, key.shape[1], group, -1).transpose(1, 2).flatten(2, 3)
        keys, values = (
            each.index_select(0, self._keys).unflatten(0, (self.count, -1)).transpose(1, 2) for each in (key, value)
        )
        mask = self._mask(window, group, query)
        attention: Callable[..., Tensor] = torch.nn.functional.scaled_dot_product_attention
        if more:
            attention = _by_hand
        elif is_keeping() and key.shape == value.shape:
            attention = attention_once
        # Not cuDNN's, which makes a new plan for every shape.
        with sdpa_kernel(_ON_CUDA) if query.is_cuda else contextlib.nullcontext():
            output: Tensor = attention(folded, keys, values, mask, scale=scale, **more)
        return torch.unflatten(output, 2, (self.height, group)).transpose(1, 2).reshape(*query.shape[:2], -1)

    def _mask(self, window: int | None, group: int, like: Tensor) -> Tensor:
        if (mask := self._masks.get(window)) is None:
            back = self._row_depths[..., None] - self._key_depths[self._row_branches]
            visible = ((back >= 0) & (back < window) if window else back >= 0).repeat_interleave(group, 1)[:, None]
            mask = like.new_full(visible.shape, -torch.inf).masked_fill_(visible, 0)
            if mask.numel() <= 2**24:  # made once for all layers, unless a long context makes that too much to keep
                self._masks[window] = mask
        return mask


def _by_hand(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """torch's attention has neither caps nor sinks."""
    scores = (query @ key.mT).float() * scale
    scores = (cap * torch.tanh(scores / cap) if cap else scores) + mask
    if sinks is not None:
        by_row = sinks.view(key.shape[1], -1).repeat(1, query.shape[2] * key.shape[1] // len(sinks))
        scores = torch.cat([scores, by_row.float().expand(len(query), -1, -1)[..., None]], -1)
    return scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value


class Blocks:
    """Without a store, paths point to the rows of the pass itself."""

    compiled: Compiled = "no"

    def __init__(
        self, branches: Sequence[Branch], device: torch.device, store: Store | None = None, in_place: bool = False
    ) -> None:
        """With `in_place`, a short branch reads its keys without copying them."""
        self.branches, self._store = branches, store
        self.windows: set[int | None] = set()
        """Those that layers have asked for."""
        self.layers: set[int] = set()
        """Those that have attended."""
        self.head_sizes: set[int] = set()
        self.is_plain = True
        """Whether all of them have asked for ordinary attention."""
        costs = _ON_CPU if device.type == "cpu" else _ON_ACCELERATOR
        starts = np.cumsum([0, *(branch.rows for branch in branches)])[:-1]
        is_short = np.array([in_place and branch.rows <= MAX_ROWS for branch in branches])
        blocks = _blocks(list(compress(branches, ~is_short)), starts[~is_short].tolist(), costs)
        self._stacks: list[_Stack | InPlace] = [_Stack(stack, device) for stack in _stacked(blocks, costs)]
        if is_short.any():
            self._stacks.append(InPlace(list(compress(branches, is_short)), starts[is_short].tolist()))
        order = np.concatenate([stack.rows for stack in self._stacks])
        self._is_in_order = len(self._stacks) == 1 and np.array_equal(order, np.arange(starts[-1] + branches[-1].rows))
        _, way_back = np.unique(order, return_index=True)
        self.positions, self._order, self._way_back = (
            torch.from_numpy(each).to(device) for each in (depths(branches), order, way_back)
        )

    def at(self, layer: int) -> Attend:
        return partial(self._attend, layer)

    def _attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float, **more: Any
    ) -> Tensor:
        self.windows.add(window)
        self.layers.add(layer)
        self.is_plain &= not more and key.shape == value.shape
        self.head_sizes.add(query.shape[2])
        if self._store:
            key, value = self._store(layer, key, value)
        if self._is_in_order:
            return self._stacks[0].attend(query.contiguous(), key, value, window, scale, **more)
        queries = query.index_select(0, self._order).split([len(stack.rows) for stack in self._stacks])
        outputs = [
            stack.attend(own, key, value, window, scale, **more)
            for stack, own in zip(self._stacks, queries, strict=True)
        ]
        return torch.cat(outputs).index_select(0, self._way_back)


def _blocks(branches: Sequence[Branch], starts: Sequence[int], costs: _Costs) -> list[_Block]:
    """`starts` has each branch's first row."""
    blocks: list[_Block] = []
    for branch, first_row in _cut(branches, starts, costs.max_rows):
        own = np.sort(branch.path)
        follows = blocks and blocks[-1].first_row + blocks[-1].rows == first_row
        if follows and (block := blocks[-1]).rows + branch.rows <= costs.max_rows:
            new = own[block.keys.take(np.searchsorted(block.keys, own), mode="clip") != own]
            apart = costs.of(block.rows, len(block.keys)) + costs.of(branch.rows, len(own))
            if costs.of(block.rows + branch.rows, len(block.keys) + len(new)) <= apart:
                block.branches.append(branch)
                block.keys = np.sort(np.concatenate([block.keys, new]))
                block.rows += branch.rows
                continue
        blocks.append(_Block([branch], own, branch.rows, first_row))
    return blocks


def _cut(branches: Sequence[Branch], starts: Sequence[int], max_rows: int) -> Iterator[tuple[Branch, int]]:
    for branch, first_row in zip(branches, starts, strict=True):
        before = len(branch.path) - branch.rows
        for done in range(0, branch.rows, max_rows):
            rows = min(max_rows, branch.rows - done)
            yield Branch(branch.path[: before + done + rows], rows), first_row + done


def _stacked(blocks: Sequence[_Block], costs: _Costs) -> list[list[_Block]]:
    """A block joins a stack if the padding costs less than a call of its own."""
    stacks: list[list[_Block]] = []
    height = width = 0
    for block in sorted(blocks, key=lambda block: (block.rows, len(block.keys)), reverse=True):
        count, wider = len(stacks[-1]) if stacks else 0, max(width, len(block.keys))
        apart = count * costs.of(height, width) + costs.of(block.rows, len(block.keys)) + costs.call
        if count and (count + 1) * wider <= costs.max_keys and (count + 1) * costs.of(height, wider) <= apart:
            stacks[-1].append(block)
            width = wider
        else:
            stacks.append([block])
            height, width = block.rows, len(block.keys)
    return stacks
