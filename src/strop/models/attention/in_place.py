"""Decode attention on a CPU, which reads keys and values where they are in the KV cache."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from strop.models.attention.layout import Branch, depths
from strop.models.fast_paths import cpu_kernels

MAX_ROWS = 12
"""The most rows of a branch that attends in place. With more, it pays to copy its keys together."""


class InPlaceAttention:
    """Attention for the short branches of a pass, with the C kernel. `starts` has the first row of each."""

    def __init__(self, branches: Sequence[Branch], starts: Sequence[int]) -> None:
        self.rows = np.concatenate(
            [start + np.arange(branch.rows) for branch, start in zip(branches, starts, strict=True)]
        )
        lengths = np.array([len(branch.path) for branch in branches])
        roots = np.repeat(lengths.cumsum() - lengths, [branch.rows for branch in branches])
        self._slots = torch.from_numpy(np.concatenate([branch.path for branch in branches]))
        self._roots, self._ends = torch.from_numpy(roots), torch.from_numpy(roots + depths(branches) + 1)
        self._longest = int(lengths.max())

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float) -> Tensor:
        starts = torch.maximum(self._roots, self._ends - window) if window else self._roots
        return cpu_kernels.attend(query * scale, key, value, self._slots, starts, self._ends, self._longest)
