"""Paged attention for decoding on a GPU: one new token for each sequence, read straight from the KV cache's slots.

Neighbouring sequences with a common prefix form a group, which reads that prefix once. The kernels find the KV cache
through addresses in a tensor, so a CUDA graph stays valid when the cache grows, or is freed and made again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from strop.models.attention.layout import Attend, Compiled, Indices, common_length

PLAN_ROWS = 4
FEW_SPLITS, MANY_SPLITS = 2, 16
_BUSY_BLOCKS = 256
"""About how many blocks of a kernel a large GPU runs at once."""


def max_group(heads: int, key_heads: int) -> int:
    """Return the most sequences in a group.

    The kernel has a line for each of a group's query heads that share a key head, and over 128 lines do not fit its
    registers.
    """
    return max(min(8, 128 // (heads // key_heads)), 1)


def splits_for(paths: Sequence[Indices], key_heads: int) -> int:
    """Return into how many parts each context is split: many, if the longest would otherwise finish last by itself."""
    even_share = sum(map(len, paths)) * key_heads / _BUSY_BLOCKS
    return MANY_SPLITS if max(map(len, paths)) / FEW_SPLITS > even_share else FEW_SPLITS


def make_plan(paths: Sequence[Indices], spare: Indices, group_size: int) -> tuple[Indices, Indices]:
    """Return a table of slots and the plan for reading it. `spare` has each sequence's slots for its next tokens.

    The plan has a column for each sequence, and four rows: its length with the first new token, the length of the
    prefix that its group shares, the size of its group if it leads one, and where its position 0 is in the table. The
    shared slots are listed only for the group's leader.
    """
    plan = np.zeros((PLAN_ROWS, len(paths)), dtype=np.int64)
    parts, size, first = [], 0, 0
    while first < len(paths):
        end, shared = first + 1, 0
        while end < min(first + group_size, len(paths)):
            common = common_length(paths[first][: shared or None], paths[end])
            if common * (end - first) <= shared * (end - first - 1):  # joining would save nothing
                break
            end, shared = end + 1, common
        for row in range(first, end):
            skipped = shared if row > first else 0
            plan[:, row] = len(paths[row]) + 1, shared, end - first if row == first else 0, size - skipped
            parts += [paths[row][skipped:], spare[row]]
            size += len(paths[row]) - skipped + len(spare[row])
        first = end
    return np.concatenate(parts), plan


@dataclass(frozen=True)
class _Layer:
    """One layer's attention. It merges the parts of each context by their softmax weights."""

    plan: Tensor
    addresses: Tensor
    splits: int

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float) -> Tensor:
        outputs, log_weights = _partial_attention(
            query, key, value, self.plan, self.addresses, self.splits, window or 0, scale
        )
        return torch.sum(outputs * log_weights.softmax(0)[..., None], 0).to(query.dtype)


class PagedDecodeLayout:
    """The layout for one decode step on a GPU. A row whose length in the `plan` is 0 is padding."""

    compiled: Compiled = "any_shape"

    def __init__(self, plan: Tensor, addresses: Tensor, splits: int) -> None:
        """`addresses` has a row for each layer, with the addresses of its keys, its values and the table of slots."""
        self._plan, self._addresses, self._splits = plan, addresses, splits
        self.positions = (plan[0] - 1).clamp(min=0)

    def at(self, layer: int) -> Attend:
        return _Layer(self._plan, self._addresses[layer], self._splits)


@torch.library.custom_op("strop::paged_attention", mutates_args=())
def _partial_attention(
    query: Tensor, key: Tensor, value: Tensor, plan: Tensor, addresses: Tensor, splits: int, window: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Store the new keys and values, and return an output and a log-weight for each part of the context."""
    from strop.models.attention import kernels

    outputs, log_weights = _allocate(query, key, value, plan, addresses, splits)
    query, key, value = (tensor.contiguous() for tensor in (query, key, value))
    group_size = max_group(query.shape[1], key.shape[1])
    kernels.launch(query, key, value, plan, addresses, outputs, log_weights, window, scale, group_size)
    return outputs, log_weights


@_partial_attention.register_fake
def _allocate(
    query: Tensor, key: Tensor, value: Tensor, plan: Tensor, addresses: Tensor, splits: int, *_: object
) -> tuple[Tensor, Tensor]:
    outputs = query.new_empty(2 * splits, *query.shape, dtype=torch.float32)
    return outputs, outputs.new_empty(outputs.shape[:3])
