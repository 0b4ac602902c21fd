"""One rank's part of a sharded learner. Whatever its share of a batch, it runs the same collectives as the others.

A back end is a subclass. It lays the model out over the ranks, runs passes and steps, and says what it holds of each of
transformers' tensors. So all of them write the same checkpoints, and feed the same samplers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from strop.errors import InputError
from strop.learning.gathering import Gathering, write_on_first_rank
from strop.learning.learner import Batch, LearnerSettings, Loss, Output
from strop.learning.optimizer import MOMENTS, Adam
from strop.learning.packing import MicroBatch
from strop.learning.passes import Passes
from strop.learning.trial import training_trial
from strop.learning.weight_streams import ShardedWeights
from strop.models import hardware
from strop.models.attention.layout import Branch
from strop.models.fast_paths.switches import ON_GPU
from strop.models.fast_paths.trials import prove
from strop.models.loading.writing import write_parts
from strop.models.memory.footprint import Footprint
from strop.models.model import Model
from strop.models.settings import ModelSettings
from strop.weight_sync.communicator import Rendezvous
from strop.weight_sync.interface import WeightStream

T = TypeVar("T")

_NONE = np.arange(0)
IDLE = MicroBatch(np.arange(1), [Branch(np.arange(1), 1, [0])], _NONE, _NONE, _NONE)
"""What a rank computes while others have more to do. It has no sampled token, and so no gradient."""


class World:
    """What the policy's and the critic's ranks in one process share."""

    def __init__(self, meeting: Rendezvous, number: int, device: torch.device, settings: LearnerSettings) -> None:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        self.size, self.timeout = meeting.size, timedelta(seconds=meeting.timeout_s)
        if not dist.is_initialized():
            dist.init_process_group(
                backend, store=meeting.store(), rank=number, world_size=self.size, timeout=self.timeout
            )
        degrees = [2**power for power in range(1, settings.max_context_ranks.bit_length())]
        self.teams = {degree: dist.new_subgroups(degree, timeout=self.timeout)[0] for degree in degrees}


@dataclass(frozen=True)
class Job:
    """What a back end is asked to train, as far as that is known before any weights are loaded."""

    settings: LearnerSettings
    model: ModelSettings
    config: Any
    ranks: int


class Rank(Passes, ABC):
    _seat: int
    """Ranks with the same seat compute the same passes together, each with its part of the model."""
    _group: dist.ProcessGroup | None = None
    """Ranks that have a whole copy between them. By default all."""

    def __init__(self, model: Model, settings: LearnerSettings, adam: Adam, temperature: float, world: World) -> None:
        if settings.max_context_ranks > 1 and (model.vision or model.recurrent or not model.is_tree):
            raise InputError(f"learner.max_context_ranks: a {model.network.config.model_type} model cannot be split so")
        if not self.takes_fast_paths(settings):
            model.fast.on = frozenset()
        prove(model, training_trial(settings))
        # A team must cut a batch into the same passes, whatever each rank has free and whichever paths work there.
        least = torch.tensor([model.memory.card.memory, *(path in model.fast for path in ON_GPU)])
        dist.all_reduce(least, dist.ReduceOp.MIN)
        memory, *work = least.tolist()
        model.limit_memory(memory)
        model.fast.on = frozenset(compress(ON_GPU, work))
        super().__init__(model, settings, temperature)
        named = model.named_parameters()
        self._world, self._degree, self._saved = world, 1, model.own_names()
        self._trained = [name for name, parameter in named.items() if parameter.requires_grad]
        shapes = {name: parameter.shape for name, parameter in named.items()}
        self._build(adam)
        self._gathering = Gathering(shapes, model.device, int(settings.bucket_mb * 2**20), self._group)

    @classmethod
    @abstractmethod
    def check(cls, job: Job) -> None:
        """Raises an InputError for what this back end cannot do. It runs before any rank exists."""

    @classmethod
    def takes_fast_paths(cls, settings: LearnerSettings) -> bool:
        """Whether it runs transformers' layers whole, so that they can be compiled around FlexAttention."""
        return True

    @classmethod
    def bytes_held(cls, job: Job, footprint: Footprint) -> int:
        """By each rank, of weights, gradients and the optimizer's state."""
        return footprint.training_state // (job.settings.shard_ranks or job.ranks)

    @abstractmethod
    def _build(self, adam: Adam) -> None:
        """The model is still as its files have it, in main memory."""

    @abstractmethod
    def _held(self, name: str, moment: str | None = None) -> tuple[int, Tensor]:
        """Of the master weights, or of one of Adam's moments. See `gathering.Held`."""

    @abstractmethod
    def _steps(self) -> int:
        """How many updates Adam has applied."""

    @abstractmethod
    def step(self, learning_rate: float) -> float: ...

    @abstractmethod
    def load(self, folder: Path) -> None: ...

    def place(self) -> tuple[int, int]:
        """Its seat, and the most tokens of a pass."""
        return self._seat, self._budgets[-1]

    def run(self, shares: Mapping[int, Batch], loss: Loss, backward: bool) -> dict[int, Output]:
        """`shares` are by the number of seats in their team. A token's values come from one seat."""
        outputs = {}
        for self._degree, batch in shares.items():
            own = self._pack(batch.episodes, self._degree)
            dist.all_reduce(most := torch.tensor(max(len(own), 1)), dist.ReduceOp.MAX)
            outputs[self._degree] = self._compute(batch, own + [IDLE] * (int(most) - len(own)), loss, backward)
        return outputs

    def save(self, folder: Path) -> None:
        """In the files that one device would write, so that any back end and any number of ranks can load them."""
        weights = self._gathering.whole(self._saved, self._held, torch.float32)
        try:
            write_on_first_rank(weights, lambda whole: self._model.write(folder / "model", whole, torch.float32))
        finally:
            write_on_first_rank(self._optimizer_state(), lambda whole: write_parts(whole, folder, "optimizer"))

    def _optimizer_state(self) -> Iterator[tuple[str, Tensor]]:
        if steps := self._steps():
            yield from ((f"{name}/step", torch.tensor(float(steps))) for name in self._trained)
            for moment in MOMENTS:
                whole = self._gathering.whole(self._trained, partial(self._held, moment=moment), torch.float32)
                yield from ((f"{name}/{moment}", tensor) for name, tensor in whole)

    def with_weights(self, send: Callable[[WeightStream], T]) -> T:
        """Call `send` with this rank's end of weight sync."""
        return send(ShardedWeights(self._model, self._trained, self._gathering, self._held))

    def release(self) -> None:
        hardware.return_freed_memory(self._model.device)

    def peak_memory(self) -> dict[str, int]:
        return hardware.take_peak_memory(self._model.device)
