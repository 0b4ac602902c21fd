"""Context parallelism in the manner of DeepSpeed-Ulysses, for any layout.

Each rank of a process group has a slice of the rows. For attention, an all-to-all gives it all rows for a slice of the
heads instead, which leaves the tree's own attention as it is.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from strop.models.attention.layout import Attend, Compiled, Layout


class _AllToAll(torch.autograd.Function):
    """Sends each rank its entry of the first dimension. It is its own inverse, and so its own gradient."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        context.group = group
        tensor = tensor.contiguous()
        swapped = torch.empty_like(tensor)
        dist.all_to_all_single(swapped, tensor, group=group)
        return swapped

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradients[0], context.group), None


class ContextParallelLayout:
    """This rank's part of a `whole` layout under context parallelism.

    The rows are padded with `padding` more, so that they divide among the ranks, and `rows` is this rank's slice.
    """

    compiled: Compiled = "no"

    def __init__(self, whole: Layout, group: dist.ProcessGroup) -> None:
        self._whole = whole
        self._group = group
        self._degree = group.size()
        self._length = len(whole.positions)
        size = -(-self._length // self._degree)
        self.padding = size * self._degree - self._length
        self.rows = slice(group.rank() * size, (group.rank() + 1) * size)
        self.positions = pad(whole.positions, (0, self.padding))[self.rows]

    def at(self, layer: int) -> Attend:
        return partial(self._attend, self._whole.at(layer))

    def _attend(
        self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float, **extras: Any
    ) -> Tensor:
        rows, heads, _ = query.shape
        if key.shape[1] % self._degree:  # the heads that share a key would be parted from it
            key, value = (tensor.repeat_interleave(heads // key.shape[1], 1) for tensor in (key, value))
        query, key, value = map(self._all_rows, (query, key, value))
        if "sinks" in extras:
            extras["sinks"] = pad(extras["sinks"], (0, -heads % self._degree)).view(self._degree, -1)[
                self._group.rank()
            ]
        output = pad(attend(query, key, value, window, scale, **extras), (0, 0, 0, 0, 0, self.padding))
        swapped: Tensor = _AllToAll.apply(output.unflatten(0, (self._degree, rows)), self._group)
        return swapped.transpose(0, 1).flatten(1, 2)[:, :heads]

    def _all_rows(self, tensor: Tensor) -> Tensor:
        """Exchange this rank's rows of all heads for all rows of this rank's heads."""
        by_rank = pad(tensor, (0, 0, 0, -tensor.shape[1] % self._degree)).unflatten(1, (self._degree, -1))
        swapped: Tensor = _AllToAll.apply(by_rank.transpose(0, 1), self._group)
        return swapped.flatten(0, 1)[: self._length]
