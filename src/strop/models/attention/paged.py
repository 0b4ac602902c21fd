"""Tree attention for decoding on a GPU: one new token for each sequence, read straight from the cache's slots.

Neighbouring sequences with a common start form a group, which reads that start once. The kernels find the cache
through addresses in a tensor, so a CUDA graph stays valid when the cache grows, or is freed and made again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from strop.models.attention.layout import Attend, Indices, common_length

MAX_GROUP = 8
PLAN_ROWS = 4


def make_plan(paths: Sequence[Indices], spare: Indices) -> tuple[Indices, Indices]:
    """A table of slots and the plan for reading it. `spare` has each sequence's slots for its next tokens.

    For each sequence, the plan has its length with the first new token, the length that its group shares, the size of
    its group if it leads one, and the place in the table of its position 0. Only a leader's shared slots are listed.
    """
    plan = np.zeros((PLAN_ROWS, len(paths)), dtype=np.int64)
    parts, size, first = [], 0, 0
    while first < len(paths):
        end, shared = first + 1, 0
        while end < min(first + MAX_GROUP, len(paths)):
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
    plan: Tensor
    addresses: Tensor

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float) -> Tensor:
        outputs, log_weights = _partial_attention(query, key, value, self.plan, self.addresses, window or 0, scale)
        return torch.sum(outputs * log_weights.softmax(0)[..., None], 0).to(query.dtype)


class Paged:
    compiled: Literal["no", "per_shape", "any_shape"] = "any_shape"

    def __init__(self, plan: Tensor, addresses: Tensor) -> None:
        """`addresses` has a row for each layer: of its keys, its values and the table. A length of 0 is padding."""
        self._plan, self._addresses = plan, addresses
        self.positions = (plan[0] - 1).clamp(min=0)

    def at(self, layer: int) -> Attend:
        return _Layer(self._plan, self._addresses[layer])


@torch.library.custom_op("strop::paged_attention", mutates_args=())
def _partial_attention(
    query: Tensor, key: Tensor, value: Tensor, plan: Tensor, addresses: Tensor, window: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Stores the new keys and values. Returns an output and a log-weight for each part of the context."""
    from strop.models.attention import kernels

    outputs, log_weights = _allocate(query)
    query, key, value = (each.contiguous() for each in (query, key, value))
    kernels.launch(query, key, value, plan, addresses, outputs, log_weights, window, scale, MAX_GROUP)
    return outputs, log_weights


@_partial_attention.register_fake
def _allocate(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    parts = 2 * _splits(query.shape[0])
    return query.new_empty(parts, *query.shape, dtype=torch.float32), query.new_empty(
        parts, *query.shape[:2], dtype=torch.float32
    )


def _splits(rows: int) -> int:
    """With few sequences, each is split further to keep the whole GPU busy."""
    return 16 if rows <= 16 else 2
