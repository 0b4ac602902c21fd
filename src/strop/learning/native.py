"""The learner for one device. Each distinct token is computed once, and logits exist one small chunk at a time."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from strop.learning.learner import Batch, LearnerSettings, Loss, Output
from strop.learning.optimizer import Adam, Optimizer
from strop.learning.packing import MicroBatch, pack
from strop.models.attention.blocks import Blocks
from strop.models.attention.flex import Flex, padded_length
from strop.models.attention.layout import Indices, depths
from strop.models.hardware import Footprint
from strop.models.layers import compiled, fast_kernels
from strop.models.model import Model, policy_logprobs

_CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**29}


def micro_batch_tokens(settings: LearnerSettings, footprint: Footprint, device: torch.device) -> int:
    """On a GPU, the largest power of two whose activations fit, within bounds that keep it busy."""
    fitting = max(footprint.working // footprint.activations_per_token, 4096)
    return settings.micro_batch_tokens or (1024 if device.type == "cpu" else min(1 << fitting.bit_length() - 1, 16384))


def recomputes(settings: LearnerSettings, tokens: int, footprint: Footprint) -> bool:
    if settings.activation_checkpointing != "auto":
        return settings.activation_checkpointing
    return tokens * footprint.activations_per_token > footprint.working


class _Tokens(dict[str, Tensor]):
    """What a loss sees. Raw log-probabilities take a second softmax, so they are made only if it asks."""

    def __init__(self, raw: Callable[[], Tensor]) -> None:
        self._raw = raw

    def __missing__(self, name: str) -> Tensor:
        if name != "raw_logprob":
            raise KeyError(name)
        return self.setdefault(name, self._raw())


def _picked(logits: Tensor, targets: Tensor, vocabulary: int, temperature: float) -> Tensor:
    # In this form the compiler fuses it all, and keeps no fp32 copy of the logits.
    return -torch.nn.functional.nll_loss(policy_logprobs(logits, vocabulary, temperature), targets, reduction="none")


class NativeLearner:
    def __init__(self, model: Model, settings: LearnerSettings, adam: Adam, temperature: float) -> None:
        self._model, self._settings, self._temperature = model, settings, temperature
        self._budget = micro_batch_tokens(settings, model.footprint, model.device)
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
        model = self._model
        columns = {name: column.to(model.device) for name, column in batch.columns.items()}
        logprobs = torch.empty(sum(episode.sampled_tokens for episode in batch.episodes), device=model.device)
        means: dict[str, Tensor] = {}
        computed = flops = 0
        with torch.set_grad_enabled(loss is not None), fast_kernels() if model.fast else contextlib.nullcontext():
            for micro in pack(batch.episodes, self._budget):
                hidden = self._hidden(micro)
                # The head's backward pass runs at once and stops here, which frees each chunk's logits.
                states = hidden.detach().requires_grad_(loss is not None)
                for rows, targets, terms, row_of_term in self._chunks(micro):
                    places = model.tensor(micro.places[terms])
                    tokens = self._head(states[rows], targets, row_of_term)
                    logprobs[places] = tokens["logprob"].detach()
                    if loss:
                        tokens.update({name: column[places] for name, column in columns.items()})
                        shares = {name: each.sum() / batch.denominator for name, each in loss(tokens).items()}
                        shares["loss"].backward()
                        means |= {name: share.detach() + means.get(name, 0) for name, share in shares.items()}
                    del tokens
                if loss:
                    hidden.backward(states.grad)
                computed += len(micro.ids)
                pairs = int(depths(micro.branches).sum()) + len(micro.ids)
                flops += model.footprint.flops(len(micro.ids), pairs, len(np.unique(micro.rows)))
        # Backward takes a product for the inputs' gradients, and another for those of weights that are trained.
        passes = 1 if not loss else 3 if model.footprint.trained == model.footprint.parameters else 2
        return Output(logprobs.cpu(), {name: float(mean) for name, mean in means.items()}, computed, passes * flops)

    def _hidden(self, micro: MicroBatch) -> Tensor:
        model = self._model
        length = padded_length(len(micro.ids), self._budget) if model.fast else len(micro.ids)
        layout = (
            Flex(micro.branches, length, model.windows, model.device)
            if model.fast
            else Blocks(micro.branches, model.device)
        )
        recompute = torch.is_grad_enabled() and recomputes(self._settings, length, model.footprint)
        return model.hidden(np.pad(micro.ids, (0, length - len(micro.ids))), layout, recompute)

    def _head(self, states: Tensor, targets: Tensor, row_of_term: Tensor) -> _Tokens:
        model = self._model
        logits = model.logits(states)
        picked = partial(compiled(_picked, any_shape=True) if model.fast else _picked, logits, targets)
        tokens = _Tokens(lambda: picked(logits.shape[1], 1.0)[row_of_term])
        tokens["logprob"] = picked(model.vocabulary, self._temperature)[row_of_term]
        return tokens

    def _chunks(self, micro: MicroBatch) -> Iterator[tuple[Tensor, Tensor, Indices, Tensor]]:
        """Distinct pairs of a row and a target, the sampled tokens that they stand for, and which pair each one is."""
        model = self._model
        pairs, pair_of_term = np.unique(micro.rows * model.vocabulary + micro.targets, return_inverse=True)
        most = max(_CHUNK_LOGITS[model.device.type] // model.vocabulary, 1)
        for chunk in np.array_split(np.arange(len(pairs)), -(-len(pairs) // most)):
            terms = np.flatnonzero((pair_of_term >= chunk[0]) & (pair_of_term <= chunk[-1]))
            rows, targets = map(model.tensor, np.divmod(pairs[chunk], model.vocabulary))
            yield rows, targets, terms, model.tensor(pair_of_term[terms] - chunk[0])
