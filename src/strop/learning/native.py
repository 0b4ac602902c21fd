"""The learner for one device."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from strop.learning.learner import Batch, LearnerSettings, Loss, Output, selected
from strop.learning.optimizer import Adam, Optimizer
from strop.learning.passes import Passes
from strop.models.model import Model


class NativeLearner(Passes):
    def __init__(self, model: Model, settings: LearnerSettings, adam: Adam, temperature: float) -> None:
        super().__init__(model, settings, temperature)
        self._optimizer = Optimizer(model.named_parameters(), model.masters, adam)

    async def forward(self, batch: Batch, outputs: Sequence[str] = ("logprob",)) -> Output:
        return await self._model.run(self._run, batch, partial(selected, outputs), False)

    async def forward_backward(self, batch: Batch, loss: Loss) -> Output:
        return await self._model.run(self._run, batch, loss, True)

    async def step(self, learning_rate: float) -> float:
        return await self._model.run(self._optimizer.step, learning_rate)

    def weights(self) -> Model:
        return self._model

    async def save(self, folder: Path) -> None:
        await self._model.run(self._model.save, folder / "model")
        await self._model.run(self._optimizer.save, folder / "optimizer.safetensors")

    async def load(self, folder: Path) -> None:
        """The weights are not read again: a resumed model is built from the checkpoint's."""
        await self._model.run(self._optimizer.load, folder)

    def _run(self, batch: Batch, loss: Loss, backward: bool) -> Output:
        return self._compute(batch, self._pack(batch.episodes), loss, backward)
