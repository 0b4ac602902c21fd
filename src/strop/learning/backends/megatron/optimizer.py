"""Megatron's distributed optimizer, under its own data parallelism or under Megatron FSDP."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.optimizer import get_megatron_optimizer
from torch import Tensor
from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class Shard:
    """The elements of a flattened parameter that this rank updates."""

    elements: slice
    master: Tensor
    adam: torch.optim.Optimizer

    def values(self, moment: str | None) -> Tensor:
        """The master weights, or one of Adam's moments, to read or to write."""
        state = self.adam.state[self.master]
        if moment and moment not in state:
            state[moment] = torch.zeros_like(self.master)
        return _local(state[moment] if moment else self.master).view(-1)


class DistributedAdam:
    def __init__(self, network: Any, buffers: Any, config: Any) -> None:
        name_of = {parameter: name for name, parameter in network.named_parameters()}
        wrapper = FullyShardedDataParallel if buffers.use_megatron_fsdp else DistributedDataParallel
        self.wrapped = wrapper(network.config, buffers, network)
        # Without overrides, since Megatron's would spare norms and biases the weight decay.
        self._optimizer = get_megatron_optimizer(config, [self.wrapped], {}, use_gloo_process_groups=False)
        chained = getattr(self._optimizer, "chained_optimizers", [self._optimizer])  # experts have their own
        self._parts = [each for each in chained if not each.is_stub_optimizer]
        self._max_grad_norm, self.steps = config.clip_grad, 0
        self.shards = {name_of[parameter]: shard for parameter, shard in self._shards()}

    def _shards(self) -> Iterator[tuple[Tensor, Shard]]:
        for each in self._parts:
            if self.wrapped.ddp_config.use_megatron_fsdp:
                for master in each.get_parameters():
                    yield master.orig_param, Shard(master.megatron_fsdp_slice, master, each.optimizer)
                continue
            for parameter in each.model_param_gbuf_map:
                own = each._get_model_param_range_map(parameter)["param"]
                master = each._get_main_param_and_optimizer_states(parameter)["param"]
                yield parameter, Shard(slice(own.start, own.end), master, each.optimizer)

    @torch.no_grad()
    def step(self, learning_rate: float) -> float:
        """In parts, since Megatron's own `step` applies a gradient that is not finite."""
        finalize_model_grads([self.wrapped])
        self._optimizer.prepare_grads()
        if math.isfinite(norm := float(self._optimizer.get_grad_norm())):
            if self._max_grad_norm and norm > self._max_grad_norm:
                for master in (master for each in self._parts for master in each.get_parameters()):
                    if master.grad is not None:
                        _local(master.grad).mul_(self._max_grad_norm / (norm + 1e-6))
            for group in self._optimizer.param_groups:
                group["lr"] = learning_rate
            self._optimizer.step_with_ready_grads()
            self.steps += 1
        self.wrapped.zero_grad_buffer()
        self._optimizer.zero_grad()
        return norm

    def resume_at(self, steps: int) -> None:
        """torch's Adam counts for each parameter. Apex's and Transformer Engine's, which Megatron prefers, by group."""
        self.steps = steps
        for shard in self.shards.values():
            shard.adam.state[shard.master]["step"] = torch.tensor(float(steps))
        for group in self._optimizer.param_groups:
            group["step"] = steps


def _local(tensor: Tensor) -> Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()
