"""A rank of the Megatron learner. transformers' model gives it its weights, and is then kept only for its names."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor

from strop.errors import InputError
from strop.learning.backends.megatron import configs
from strop.learning.backends.megatron.network import Network
from strop.learning.backends.megatron.optimizer import DistributedAdam
from strop.learning.backends.megatron.weights import Link, links_of
from strop.learning.gathering import ABSENT
from strop.learning.learner import LearnerSettings
from strop.learning.optimizer import MOMENTS, Adam, read_state
from strop.learning.packing import MicroBatch
from strop.learning.passes import recomputes
from strop.learning.rank import Job, Rank
from strop.learning.scoring import Scoring
from strop.models.memory.footprint import Footprint


class MegatronRank(Rank):
    check = staticmethod(configs.check)

    @classmethod
    def takes_fast_paths(cls, settings: LearnerSettings) -> bool:
        return False

    @classmethod
    def bytes_held(cls, job: Job, footprint: Footprint) -> int:
        config = configs.for_model(job.config, torch.float32, job.settings.options)
        buffers, count = configs.for_buffers(job.settings.options), footprint.parameters
        experts = 0
        if config.num_moe_experts:
            each = 3 * config.hidden_size * config.moe_ffn_hidden_size
            experts = sum(config.moe_layer_freq) * config.num_moe_experts * each
        own = (count - experts) / config.tensor_model_parallel_size + experts / configs.ranks_over_experts(config)
        shard = count * buffers.num_distributed_optimizer_instances / job.ranks
        # Bytes a parameter, in the order in which the strategies shard them: Adam's state, gradients, weights.
        sizes = [footprint.optimizer / count, 4, footprint.weights / count]
        cut = 1 + configs.STRATEGIES.index(buffers.data_parallel_sharding_strategy) if buffers.use_megatron_fsdp else 1
        return int(shard * sum(sizes[:cut]) + own / config.pipeline_model_parallel_size * sum(sizes[cut:]))

    @torch.no_grad()
    def _build(self, adam: Adam) -> None:
        model, options = self._model, self._settings.options
        config = configs.for_model(model.network.config, model.dtype, options)
        buffers = configs.for_buffers(options)
        self._form_groups(config, buffers)
        self._seat = parallel_state.get_data_parallel_rank()
        network, whole = Network(config, model).to(model.device, model.dtype), model.named_parameters()
        self._shapes = {name: each.shape for name, each in whole.items()}
        self._own_shapes = {name: each.shape for name, each in network.named_parameters()}
        self._links = links_of(network, self._shapes)
        self._holders = defaultdict[str, list[tuple[str, Link]]](list)
        for name, parameter in network.named_parameters():
            parameter.copy_(self._taken(name, whole))
            for link in self._links[name]:
                self._holders[link.name].append((name, link))
        with torch.enable_grad():
            self._adam = DistributedAdam(network, buffers, configs.for_optimizer(adam, model.dtype))
        self._fill(None, whole)  # Megatron has made its master weights from rounded ones
        for name in self._trained:
            whole[name].data = torch.empty(0)

    def _form_groups(self, config: Any, buffers: Any) -> None:
        try:
            torch.cuda.current_device()
        except (AssertionError, RuntimeError):
            raise InputError("learner: Megatron-Core runs only on CUDA GPUs. On a CPU, set learner=native") from None
        if not parallel_state.model_parallel_is_initialized():  # or else the policy's rank has done it
            parallel_state.initialize_model_parallel(
                config.tensor_model_parallel_size,
                config.pipeline_model_parallel_size,
                expert_model_parallel_size=config.expert_model_parallel_size,
                expert_tensor_parallel_size=config.expert_tensor_parallel_size,
                num_distributed_optimizer_instances=buffers.num_distributed_optimizer_instances,
                distributed_timeout_minutes=self._world.timeout.total_seconds() / 60,
                create_gloo_process_groups=False,
            )
            model_parallel_cuda_manual_seed(0)

    def _pass_all(self, micro_batches: Sequence[MicroBatch], scoring: Scoring) -> None:
        # Ranks that swap tokens for their experts must all recompute, or none.
        wanted = recomputes(self._settings, max(len(each.ids) for each in micro_batches), self._model.memory)
        dist.all_reduce(recompute := torch.tensor(int(wanted and torch.is_grad_enabled())), dist.ReduceOp.MAX)

        def forward(remaining: Iterator[MicroBatch], wrapped: Any) -> tuple[Tensor, Any]:
            micro = next(remaining)
            output = wrapped(micro, bool(recompute), lambda hidden, head: scoring.add(hidden, micro, head))
            return output, lambda loss: (loss, torch.tensor(0), None)

        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(micro_batches),
            model=self._adam.wrapped,
            num_microbatches=len(micro_batches),
            seq_length=1,  # the stages tell each other their lengths
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )

    def step(self, learning_rate: float) -> float:
        return self._adam.step(learning_rate)

    def _steps(self) -> int:
        return self._adam.steps

    def _held(self, name: str, moment: str | None = None) -> tuple[int, Tensor]:
        if name not in self._trained:  # a critic's output embeddings
            return 0, self._model.named_parameters()[name].detach().view(-1)
        holders = [(own, link) for own, link in self._holders[name] if own in self._adam.shards]
        whole = torch.full(self._shapes[name] if holders else [0], ABSENT, device=self._model.device)
        for own, link in holders:
            shard, values = self._adam.shards[own], whole.new_full(self._own_shapes[own], ABSENT)
            values.view(-1)[shard.elements] = shard.values(moment)
            link.give(values, whole)
        return 0, whole.view(-1)

    def load(self, folder: Path) -> None:
        if state := read_state(folder):
            for moment in MOMENTS:
                self._fill(moment, {name: each[moment] for name, each in state.items()})
            self._adam.resume_at(int(state[self._trained[0]]["step"]))

    def _fill(self, moment: str | None, whole: Mapping[str, Tensor]) -> None:
        for name, shard in self._adam.shards.items():
            shard.values(moment).copy_(self._taken(name, whole).view(-1)[shard.elements])

    def _taken(self, name: str, whole: Mapping[str, Tensor]) -> Tensor:
        own = torch.zeros(self._own_shapes[name])
        for link in self._links[name]:
            link.take(whole[link.name], own)
        return own
