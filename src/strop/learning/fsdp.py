"""Ranks under FSDP2: our own, and the base of back ends that lay transformers' model out with it in their way."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from strop.errors import InputError
from strop.learning.gathering import ABSENT
from strop.learning.learner import Batch, Loss, Output
from strop.learning.optimizer import Adam, Optimizer
from strop.learning.packing import MicroBatch
from strop.learning.rank import IDLE, Job, Rank
from strop.models.attention.context import Sliced


class Root(nn.Module):
    """The outermost unit. Its own weights stay whole between forward and backward, so the head can run in chunks."""

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    @staticmethod
    def forward(work: Callable[[], Tensor]) -> Tensor:
        return work().clone()  # FSDP warns of a view


class FsdpRank(Rank):
    @classmethod
    def check(cls, job: Job) -> None:
        if job.settings.options:
            raise InputError("learner.options are for another back end than `native`. Clear them: learner.options=null")

    def _build(self, adam: Adam) -> None:
        model, self._seat = self._model, dist.get_rank()
        self._root = self._shard()
        self._units: list[Any] = [each for each in self._root.modules() if isinstance(each, FSDPModule)]
        for unit in self._units:  # the loss is divided already
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        for module in self._root.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(model.device))
        sharded: dict[str, Any] = model.named_parameters()
        self._parameters = sharded
        """The sharded ones. In a pass, the model's own are whole."""
        self._compute(Batch([]), [IDLE], dict, backward=False)  # FSDP settles where its shards are in the first pass
        with torch.no_grad():
            self._shards = {name: each.to_local().detach() for name, each in self._parameters.items()}
        masters: Any = {self._shards[name]: self._shards[name] for name in self._trained}
        self._optimizer = Optimizer(self._shards, masters, adam, self._whole_norm)

    def _shard(self) -> nn.Module:
        """Returns the outermost unit. The model comes to the device a layer at a time, and is never whole there."""
        model, mesh = self._model, self._mesh()
        self._group = mesh.get_group("dp_shard")
        options: dict[str, Any] = {"mesh": mesh, "mp_policy": self._precision, "offload_policy": self._offload}
        root = Root(model.modules())
        # Not a vision tower's layers, which ranks run a different number of times.
        for unit in (*model.decoder_layers, root):
            for parameter in unit.parameters():
                if type(parameter) is nn.Parameter:  # and not yet sharded
                    parameter.data = parameter.data.to(self._stored_dtype(parameter))
            fully_shard(unit, reshard_after_forward=unit is not root, **options)
        return root

    def _mesh(self) -> DeviceMesh:
        shape = self._copies, self._world.size // self._copies
        mesh = init_device_mesh(self._model.device.type, shape, mesh_dim_names=("dp_replicate", "dp_shard"))
        return mesh if self._copies > 1 else mesh["dp_shard"]

    @property
    def _copies(self) -> int:
        return self._world.size // (self._settings.shard_ranks or self._world.size)

    @property
    def _precision(self) -> MixedPrecisionPolicy:
        return MixedPrecisionPolicy(self._model.dtype, torch.float32, cast_forward_inputs=False)

    @property
    def _offload(self) -> OffloadPolicy:
        pins = self._model.device.type == "cuda"
        return CPUOffloadPolicy(pin_memory=pins) if self._settings.offload else OffloadPolicy()

    def _stored_dtype(self, parameter: Tensor) -> torch.dtype:
        return torch.float32 if parameter.requires_grad else self._model.dtype

    def _compute(self, batch: Batch, micro_batches: Sequence[MicroBatch], loss: Loss, backward: bool) -> Output:
        output = super()._compute(batch, micro_batches, loss, backward)
        for unit in self._units:  # some stay whole until a backward pass
            unit.reshard()
        return output

    def _inside_root(self, work: Callable[[], Tensor]) -> Tensor:
        return self._root(work)  # type: ignore[no-any-return]

    def _forward(self, micro: MicroBatch) -> tuple[Tensor, MicroBatch]:
        model = self._model
        if self._degree == 1 or micro is IDLE:
            return self._inside_root(lambda: self.hidden(micro)), micro
        layout = Sliced(whole := self._layout(micro, self._degree), self._world.teams[self._degree])
        length = len(whole.positions) + layout.padding
        ids = np.pad(micro.ids, (0, length - len(micro.ids)))[layout.rows]
        recompute, routing = self._recomputes(len(ids)), self._routing(micro.experts, length, layout.rows)
        here = (layout.rows.start <= micro.rows) & (micro.rows < layout.rows.stop)
        own = replace(
            micro, rows=micro.rows[here] - layout.rows.start, targets=micro.targets[here], places=micro.places[here]
        )
        return self._inside_root(lambda: model.hidden(ids, layout, recompute, routing)), own

    def step(self, learning_rate: float) -> float:
        for name in self._trained:
            parameter = self._parameters[name]
            if parameter.grad is not None:
                self._shards[name].grad, parameter.grad = parameter.grad.to_local(), None
        return self._optimizer.step(learning_rate)

    def _whole_norm(self, own: Tensor) -> Tensor:
        """All ranks get the same, so they clip alike, and agree on skipping an update."""
        shares = torch.tensor([_parts(self._parameters[name]) / self._world.size for name in self._trained])
        dist.all_reduce(squares := (own.cpu().double().square() * shares).sum())
        return squares.sqrt().float().to(own.device)

    def _held(self, name: str, moment: str | None = None) -> tuple[int, Tensor]:
        shard = self._optimizer.moment(self._shards[name], moment) if moment else self._shards[name]
        rows, *others = own_part(self._parameters[name])
        if shard.shape[1:] != (row := self._parameters[name].shape[1:]):  # tensor parallelism has cut its rows too
            wide = shard.new_full((len(shard), *row), ABSENT)
            wide[:, *others] = shard
            shard = wide
        return rows.start * row.numel(), shard.reshape(-1)

    def _steps(self) -> int:
        return self._optimizer.steps

    def load(self, folder: Path) -> None:
        self._optimizer.load(folder, lambda name, whole: whole[own_part(self._parameters[name])])


def own_part(parameter: Any) -> tuple[slice, ...]:
    """Where this rank's shard lies in the whole tensor."""
    sizes, starts = compute_local_shape_and_global_offset(parameter.shape, parameter.device_mesh, parameter.placements)
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def _parts(parameter: Any) -> int:
    """Into how many it is cut. If there are more ranks than that, several have the same."""
    sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return prod(size for size, placement in sizes if not placement.is_replicate())
