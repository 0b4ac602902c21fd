"""Context parallelism: each rank of a team has a slice of the rows, and attends over all rows for a slice of the heads.

Swapping rows for heads leaves the tree's own attention as it is.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from strop.models.attention.layout import Attend, Compiled, Layout


class _Swap(torch.autograd.Function):
    """Sends each rank its entry of the first dimension. It is its own inverse, and so its own gradient."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, team: dist.ProcessGroup) -> Tensor:
        context.team, tensor = team, tensor.contiguous()
        dist.all_to_all_single(swapped := torch.empty_like(tensor), tensor, group=team)
        return swapped

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _Swap.apply(gradients[0], context.team), None


class Sliced:
    compiled: Compiled = "no"

    def __init__(self, whole: Layout, team: dist.ProcessGroup) -> None:
        self._whole, self._team, self._degree, self._length = whole, team, team.size(), len(whole.positions)
        size = -(-self._length // self._degree)
        self.padding = size * self._degree - self._length
        self.rows = slice(team.rank() * size, (team.rank() + 1) * size)
        self.positions = pad(whole.positions, (0, self.padding))[self.rows]

    def at(self, layer: int) -> Attend:
        return partial(self._attend, self._whole.at(layer))

    def _attend(
        self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float, **more: Any
    ) -> Tensor:
        rows, heads, _ = query.shape
        if key.shape[1] % self._degree:  # the heads that share a key would be parted from it
            key, value = (each.repeat_interleave(heads // key.shape[1], 1) for each in (key, value))
        query, key, value = map(self._all_rows, (query, key, value))
        if "sinks" in more:
            more["sinks"] = pad(more["sinks"], (0, -heads % self._degree)).view(self._degree, -1)[self._team.rank()]
        output = pad(attend(query, key, value, window, scale, **more), (0, 0, 0, 0, 0, self.padding))
        swapped: Tensor = _Swap.apply(output.unflatten(0, (self._degree, rows)), self._team)
        return swapped.transpose(0, 1).flatten(1, 2)[:, :heads]

    def _all_rows(self, tensor: Tensor) -> Tensor:
        by_rank = pad(tensor, (0, 0, 0, -tensor.shape[1] % self._degree)).unflatten(1, (self._degree, -1))
        swapped: Tensor = _Swap.apply(by_rank.transpose(0, 1), self._team)
        return swapped.flatten(0, 1)[: self._length]
