"""One rank's part of a sharded learner. Whatever its share of a batch, it runs the same collectives as the others."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from strop.errors import InputError
from strop.learning.learner import Batch, LearnerSettings, Loss, Output
from strop.learning.optimizer import Adam, Optimizer
from strop.learning.packing import MicroBatch
from strop.learning.passes import Passes, recomputes
from strop.models import transfer
from strop.models.attention.blocks import Blocks
from strop.models.attention.context import Sliced
from strop.models.attention.layout import Branch
from strop.models.experts import FREE
from strop.models.model import Model
from strop.models.sharded import Sharding

_NONE = np.arange(0)
_IDLE = MicroBatch(np.arange(1), [Branch(np.arange(1), 1, [0])], _NONE, _NONE, _NONE)
"""What a rank computes while others have more to do. It has no sampled token, and so no gradient."""


class World:
    """What the policy's and the critic's ranks in one process share."""

    def __init__(self, meeting: transfer.Meeting, number: int, device: torch.device, settings: LearnerSettings) -> None:
        backend, timeout = (
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            timedelta(seconds=meeting.timeout_s),
        )
        if not dist.is_initialized():
            dist.init_process_group(
                backend, store=meeting.store(), rank=number, world_size=meeting.size, timeout=timeout
            )
        shards = settings.shard_ranks or meeting.size
        self.mesh = init_device_mesh(device.type, (meeting.size // shards, shards), mesh_dim_names=("copy", "shard"))
        degrees = [2**power for power in range(1, settings.max_context_ranks.bit_length())]
        self.teams = {degree: dist.new_subgroups(degree, timeout=timeout)[0] for degree in degrees}
        self.channel = transfer.Channel(device)


class Rank(Passes):
    def __init__(self, model: Model, settings: LearnerSettings, adam: Adam, temperature: float, world: World) -> None:
        if settings.max_context_ranks > 1 and (model.vision or model.recurrent or not model.is_tree):
            raise InputError(f"learner.max_context_ranks: a {model.network.config.model_type} model cannot be split so")
        # A team must cut a batch into the same passes, whatever each rank has free.
        dist.all_reduce(memory := torch.tensor(model.footprint.memory), dist.ReduceOp.MIN)
        model.footprint = replace(model.footprint, memory=int(memory))
        super().__init__(model, settings, temperature)
        self._world, self._sharding = world, Sharding(model, world.mesh, settings.offload)
        self._bucket_bytes, self._degree = int(settings.bucket_mb * 2**20), 1
        self.run({1: Batch([])}, dict, backward=False)  # FSDP settles where its shards are in the first pass
        self._shards = self._sharding.shards(self._sharding.trained)
        masters: Any = {shard: shard for shard in self._shards.values()}
        self._optimizer = Optimizer(self._shards, masters, adam, self._whole_norm)

    def pass_tokens(self) -> int:
        return self._budgets[-1]

    def run(self, shares: Mapping[int, Batch], loss: Loss, backward: bool) -> dict[int, Output]:
        """`shares` are by the size of their team. A token's values come from one rank, and are 0 on the others."""
        outputs = {}
        for self._degree, batch in shares.items():
            own = self._pack(batch.episodes, self._degree)
            dist.all_reduce(most := torch.tensor(max(len(own), 1)), dist.ReduceOp.MAX)
            if batch.denominators is not None:  # FSDP takes the mean over ranks, where we want the sum
                batch = replace(batch, denominators=batch.denominators / dist.get_world_size())
            outputs[self._degree] = self._compute(batch, own + [_IDLE] * (int(most) - len(own)), loss, backward)
        self._sharding.reshard()
        return outputs

    def _forward(self, micro: MicroBatch) -> tuple[Tensor, MicroBatch]:
        model = self._model
        if self._degree == 1 or micro is _IDLE:
            return self._sharding.forward(lambda: Passes._forward(self, micro)[0]), micro
        layout = Sliced(Blocks(micro.branches, model.device), self._world.teams[self._degree])
        ids = np.pad(micro.ids, (0, layout.padding))[layout.rows]
        recompute = torch.is_grad_enabled() and recomputes(self._settings, len(ids), model.footprint)
        experts = micro.experts
        if experts is not None:
            experts = np.pad(experts, [(0, layout.padding), (0, 0), (0, 0)], constant_values=FREE)[layout.rows]
        here = (layout.rows.start <= micro.rows) & (micro.rows < layout.rows.stop)
        own = replace(
            micro, rows=micro.rows[here] - layout.rows.start, targets=micro.targets[here], places=micro.places[here]
        )
        return self._sharding.forward(lambda: model.hidden(ids, layout, recompute, self._routing(experts))), own

    def step(self, learning_rate: float) -> float:
        for name, shard in self._shards.items():
            parameter = self._sharding.parameters[name]
            shard.grad, parameter.grad = parameter.grad if parameter.grad is None else parameter.grad.to_local(), None
        return self._optimizer.step(learning_rate)

    def _whole_norm(self, own: Tensor) -> Tensor:
        """All ranks get the same, so they clip alike, and agree on skipping an update."""
        dist.all_reduce(squares := own.cpu().double().square())
        return (squares / self._world.mesh.size(0)).sqrt().float().to(own.device)

    def save(self, folder: Path) -> None:
        """In the files that one device would write, so that any number of ranks can load them."""
        model, sharding = self._model, self._sharding
        weights = self._whole(sharding.shards(model.own_names()), torch.float32)
        state = self._optimizer.state()
        whole = (
            (
                f"{name}/{key}",
                self._sharding.whole(name, value, torch.float32, self._bucket_bytes) if value.ndim else value,
            )
            for name in state
            for key, value in state[name].items()
        )
        try:
            self._write(weights, lambda whole: model.write(folder / "model", whole, torch.float32))
        finally:
            self._write(whole, lambda tensors: transfer.write_parts(tensors, folder, "optimizer"))

    def load(self, folder: Path) -> None:
        self._optimizer.load(folder, self._sharding.own_rows)

    def export(self, folder: Path, unties: bool) -> None:
        model = self._model
        self._write(
            self._whole(self._shards, model.trained_dtype),
            lambda whole: model.write(folder, whole, model.dtype, unties),
        )

    def _whole(self, shards: Mapping[str, Tensor], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        return ((name, self._sharding.whole(name, shard, dtype, self._bucket_bytes)) for name, shard in shards.items())

    def _write(self, tensors: Iterable[tuple[str, Tensor]], write: Any) -> None:
        try:
            if not dist.get_rank():
                write(tensors)
        finally:  # also after a full disk, since the others are gathering with us
            for _ in tensors:
                pass

    def send(self, meeting: transfer.Meeting | None, on_all: bool, beside: Model | None) -> str | None:
        """The first rank passes each bucket on to a meeting of replicas, and any rank to the replica `beside` it.

        Returns why the meeting failed, if it did.
        """
        problem, own = None, beside.named_parameters() if beside else {}
        for bucket, pieces in self._sharding.gathered(
            self._shards, self._model.trained_dtype, self._bucket_bytes, on_all
        ):
            if beside:
                transfer.unpack(bucket, pieces, own)
            if meeting and not dist.get_rank() and not problem:
                try:
                    self._world.channel.broadcast(bucket, meeting, 0)
                except RuntimeError as error:  # the other ranks go on gathering, and so must this one
                    problem = str(error)
        return problem

    def hang_up(self) -> None:
        self._world.channel.close()

    def manifest(self) -> transfer.Manifest:
        sizes = [(name, self._sharding.parameters[name].numel()) for name in self._shards]
        return transfer.Manifest(sizes, self._model.trained_dtype, self._bucket_bytes)
