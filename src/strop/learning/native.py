"""The learner for one device. Each distinct token is computed once, and logits exist one small chunk at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from strop.learning.learner import Batch, LearnerSettings, Loss, Output
from strop.learning.optimizer import Adam, Optimizer
from strop.learning.packing import MicroBatch, pack
from strop.models.attention import Indices, Tree
from strop.models.hardware import Footprint, total_memory
from strop.models.model import Model

_CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}


def micro_batch_tokens(settings: LearnerSettings, device: torch.device) -> int:
    return settings.micro_batch_tokens or (1024 if device.type == "cpu" else 8192)


def recomputes(settings: LearnerSettings, tokens: int, footprint: Footprint, device: torch.device) -> bool:
    if settings.activation_checkpointing != "auto":
        return settings.activation_checkpointing
    return tokens * footprint.activations_per_token > total_memory(device) / 4


class _Tokens(dict[str, Tensor]):
    """What a loss sees. Raw log-probabilities take a second softmax, so they are made only if it asks."""

    def __init__(self, logits: Tensor, rows: Tensor, targets: Tensor) -> None:
        self._logits, self._picks = logits, (rows, targets)

    def __missing__(self, name: str) -> Tensor:
        if name != "raw_logprob":
            raise KeyError(name)
        return self.setdefault(name, self._logits.log_softmax(-1)[self._picks])


class NativeLearner:
    def __init__(self, model: Model, settings: LearnerSettings, adam: Adam, temperature: float) -> None:
        self._model, self._settings, self._temperature = model, settings, temperature
        self._optimizer = Optimizer(dict(model.network.named_parameters()), model.masters, adam)

    async def forward(self, batch: Batch) -> Output:
        return await self._model.run(self._run, batch, None)

    async def forward_backward(self, batch: Batch, loss: Loss) -> Output:
        return await self._model.run(self._run, batch, loss)

    async def step(self, learning_rate: float) -> float:
        return await self._model.run(self._optimizer.step, learning_rate)

    def weights(self) -> Model:
        return self._model

    async def save(self, folder: Path) -> None:
        await self._model.run(self._model.save, folder / "model")
        await self._model.run(self._optimizer.save, folder / "optimizer.safetensors")

    async def load(self, folder: Path) -> None:
        """The weights are not read again: a resumed model is built from the checkpoint's."""
        await self._model.run(self._optimizer.load, folder / "optimizer.safetensors")

    def _run(self, batch: Batch, loss: Loss | None) -> Output:
        device = self._model.device
        columns = {name: column.to(device) for name, column in batch.columns.items()}
        logprobs = torch.empty(sum(episode.sampled_tokens for episode in batch.episodes), device=device)
        means: dict[str, Tensor] = {}
        micro_batches = pack(batch.episodes, micro_batch_tokens(self._settings, device))
        with torch.set_grad_enabled(loss is not None):
            for micro in micro_batches:
                recompute = loss is not None and recomputes(
                    self._settings, len(micro.ids), self._model.footprint, device
                )
                hidden = self._model.hidden(micro.ids, Tree(micro.branches, device), recompute)
                hidden_gradient = torch.zeros_like(hidden)
                for rows, terms, row_of_term in self._chunks(micro):
                    # The head's backward pass runs at once and stops here, which frees this chunk's logits.
                    states = hidden.detach()[rows].requires_grad_(loss is not None)
                    places = self._model.tensor(micro.places[terms])
                    tokens = self._head(states, row_of_term, self._model.tensor(micro.targets[terms]))
                    logprobs[places] = tokens["logprob"].detach()
                    if loss:
                        tokens.update({name: column[places] for name, column in columns.items()})
                        shares = {name: each.sum() / batch.denominator for name, each in loss(tokens).items()}
                        shares["loss"].backward()
                        means |= {name: share.detach() + means.get(name, 0) for name, share in shares.items()}
                        assert states.grad is not None
                        hidden_gradient[rows] = states.grad
                    del tokens
                if loss:
                    hidden.backward(hidden_gradient)
        computed = sum(len(micro.ids) for micro in micro_batches)
        return Output(logprobs.cpu(), {name: float(mean) for name, mean in means.items()}, computed)

    def _head(self, states: Tensor, rows: Tensor, targets: Tensor) -> _Tokens:
        logits = self._model.logits(states)
        tokens = _Tokens(logits, rows, targets)
        tokens["logprob"] = self._model.sampling_logprobs(logits, self._temperature)[rows, targets]
        return tokens

    def _chunks(self, micro: MicroBatch) -> Iterator[tuple[Tensor, Indices, Tensor]]:
        """Distinct rows, the sampled tokens that they predict, and which of those rows predicts each."""
        rows, row_of_term = np.unique(micro.rows, return_inverse=True)
        most = max(_CHUNK_LOGITS[self._model.device.type] // self._model.vocabulary, 1)
        for chunk in np.array_split(np.arange(len(rows)), -(-len(rows) // most)):
            terms = np.flatnonzero((row_of_term >= chunk[0]) & (row_of_term <= chunk[-1]))
            yield self._model.tensor(rows[chunk]), terms, self._model.tensor(row_of_term[terms] - chunk[0])
