"""The learner for one device."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from strop.learning.learner import Batch, LearnerSettings, Loss, Output, selected
from strop.learning.optimizer import Adam, Optimizer
from strop.learning.passes import Passes
from strop.learning.trial import PATHS, training_trial
from strop.learning.weight_streams import WholeWeights
from strop.models.fast_paths.trials import prove
from strop.models.hardware import return_freed_memory, take_peak_memory
from strop.models.model import Model
from strop.weight_sync.interface import WeightStream

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_SHRINK = 16


class SingleDeviceLearner(Passes):
    def __init__(self, model: Model, settings: LearnerSettings, adam: Adam, temperature: float) -> None:
        super().__init__(model, settings, temperature)
        prove(model, training_trial(settings))
        self._optimizer = Optimizer(model.named_parameters(), model.masters, adam, offloads=settings.offload)
        if model.memory.may_lend_optimizer:
            model.lend_memory = self._lend_memory

    def _lend_memory(self) -> int:
        self._optimizer.park()
        return_freed_memory(self._model.device)
        return self._model.memory.optimizer

    async def forward(self, batch: Batch, outputs: Sequence[str] = ("logprob",)) -> Output:
        return await self._model.run(self._run, batch, partial(selected, outputs), False)

    async def forward_backward(self, batch: Batch, loss: Loss) -> Output:
        return await self._model.run(self._run, batch, loss, True)

    async def step(self, learning_rate: float) -> float:
        return await self._model.run(self._optimizer.step, learning_rate)

    async def release(self) -> None:
        await self._model.run(return_freed_memory, self._model.device)

    async def peak_memory(self) -> dict[str, int]:
        return take_peak_memory(self._model.device)

    @property
    def model(self) -> Model:
        """The model that it trains. An embedded sampler in this process runs on the same tensors."""
        return self._model

    async def with_weights(self, send: Callable[[WeightStream], T]) -> list[T]:
        stream = WholeWeights(self._model, int(self._settings.bucket_mb * 2**20))
        return [await self._model.run(send, stream)]

    async def save(self, folder: Path) -> None:
        await self._model.run(self._model.save, folder / "model")
        await self._model.run(self._optimizer.save, folder / "optimizer.safetensors")

    async def load(self, folder: Path) -> None:
        """The weights are not read again: a resumed model is built from the checkpoint's."""
        await self._model.run(self._optimizer.load, folder)

    def _run(self, batch: Batch, loss: Loss, backward: bool) -> Output:
        """After a failure, the whole batch is done again: without a fast path, or in smaller passes."""

        def work() -> Output:
            return self._compute(batch, self._pack(batch.episodes), loss, backward)

        def start_over() -> None:
            if backward:
                self._optimizer.zero_grad()
            return_freed_memory(self._model.device)

        if backward and self._optimizer.has_gradients:  # an earlier batch's would be lost
            return work()
        while True:
            try:
                return self._model.fast.attempt(work, start_over, PATHS)
            except torch.OutOfMemoryError:
                if self._shrink == _MAX_SHRINK:
                    raise
            self._shrink *= 2
            start_over()  # only here is the failed pass's memory free
            log.warning("The learner ran out of memory, and goes on in passes of %s tokens.", f"{self._budgets[-1]:,}")
