"""The passes of a learner. Each distinct token is computed once, and logits exist one small chunk at a time."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from strop.episodes.episode import Episode
from strop.learning.learner import Batch, LearnerSettings, Loss, Output
from strop.learning.outputs import Outputs
from strop.learning.packing import MicroBatch, pack_cheaply
from strop.models.attention.flex import Flex, padded_length
from strop.models.attention.layout import Indices, depths
from strop.models.experts import Forced, Routing
from strop.models.hardware import Footprint
from strop.models.layers import fast_kernels
from strop.models.model import Model
from strop.models.values import ValueModel

_CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**29}
_OTHER_CHUNK_LOGITS = 2**26


def micro_batch_sizes(settings: LearnerSettings, footprint: Footprint) -> list[int]:
    """The budgets to choose from. A GPU has one, the largest whose activations fit, within bounds that keep it busy."""
    if settings.micro_batch_tokens:
        return [settings.micro_batch_tokens]
    least, most = (1024, 4096) if footprint.on_cpu else (4096, 16384)
    fitting = max(footprint.working // footprint.activations_per_token, least)
    sizes = [size for size in (least, 2 * least, most) if size <= fitting]
    return sizes if footprint.on_cpu else sizes[-1:]


def recomputes(settings: LearnerSettings, tokens: int, footprint: Footprint) -> bool:
    if settings.activation_checkpointing != "auto":
        return settings.activation_checkpointing
    return tokens * footprint.activations_per_token > footprint.working


class Passes:
    def __init__(self, model: Model, settings: LearnerSettings, temperature: float) -> None:
        self._model, self._settings, self._temperature = model, settings, temperature
        self._budgets = micro_batch_sizes(settings, model.footprint)

    def _pack(self, episodes: Sequence[Episode], ranks: int = 1) -> list[MicroBatch]:
        """With a budget of 1, each pass is one sequence."""
        budgets = [budget * ranks for budget in self._budgets] if self._model.is_tree else [1]
        return pack_cheaply(episodes, budgets, replays=bool(self._model.experts))

    def _routing(self, experts: Forced | None) -> Routing | None:
        shape = self._model.experts
        return (
            Routing(shape, torch.from_numpy(experts).to(self._model.device)) if shape and experts is not None else None
        )

    def _compute(self, batch: Batch, micro_batches: Sequence[MicroBatch], loss: Loss, backward: bool) -> Output:
        model, size = self._model, sum(episode.sampled_tokens for episode in batch.episodes)
        columns = {name: column.to(model.device) for name, column in batch.columns.items()}
        denominators = (torch.ones(size) if batch.denominators is None else batch.denominators).to(model.device)
        values: dict[str, Tensor] = defaultdict(lambda: torch.zeros(size, device=model.device))
        computed = flops = 0
        with torch.set_grad_enabled(backward), fast_kernels() if model.fast else contextlib.nullcontext():
            for whole in micro_batches:
                hidden, micro = self._forward(whole)
                # The head's backward pass runs at once and stops here, which frees each chunk's logits.
                states = hidden.detach().requires_grad_(backward)
                for rows, targets, terms, row_of_term in self._chunks(micro):
                    places = model.tensor(micro.places[terms])
                    tokens = Outputs(model, self._temperature, states[rows], targets, row_of_term)
                    tokens.update({name: column[places] for name, column in columns.items()})
                    named = loss(tokens)
                    del tokens
                    if backward:
                        (named["loss"] / denominators[places]).sum().backward()
                    for name in named:
                        values[name][places] = named[name].detach().float()
                    del named
                if backward:
                    if not len(micro.rows):  # sharded ranks must all have a gradient for the head
                        (0 * model.output(states[:1]).sum()).backward()
                    hidden.backward(states.grad)
                if len(whole.rows):
                    computed += len(whole.ids)
                    pairs = int(depths(whole.branches).sum()) + len(whole.ids)
                    logits = 0 if isinstance(model, ValueModel) else len(np.unique(whole.rows))
                    flops += model.footprint.flops(len(whole.ids), pairs, logits)
        # Backward takes a product for the inputs' gradients, and another for those of weights that are trained.
        passes = 1 if not backward else 2 if model.settings.lora else 3
        return Output({name: each.cpu() for name, each in values.items()}, computed, passes * flops)

    def _forward(self, micro: MicroBatch) -> tuple[Tensor, MicroBatch]:
        """The last layer's states, and the sampled tokens that they predict."""
        model = self._model
        length = padded_length(len(micro.ids), self._budgets[-1]) if model.fast else len(micro.ids)
        layout = (
            Flex(micro.branches, length, model.windows, model.device) if model.fast else model.layout(micro.branches)
        )
        recompute = torch.is_grad_enabled() and recomputes(self._settings, length, model.footprint)
        ids = np.pad(micro.ids, (0, length - len(micro.ids)))
        return model.hidden(ids, layout, recompute, self._routing(micro.experts)), micro

    def _chunks(self, micro: MicroBatch) -> Iterator[tuple[Tensor, Tensor, Indices, Tensor]]:
        """Distinct pairs of a row and a target, the sampled tokens that they stand for, and which pair each one is."""
        model = self._model
        pairs, pair_of_term = np.unique(micro.rows * model.vocabulary + micro.targets, return_inverse=True)
        most = max(_CHUNK_LOGITS.get(model.device.type, _OTHER_CHUNK_LOGITS) // model.vocabulary, 1)
        for chunk in np.array_split(np.arange(len(pairs)), -(-len(pairs) // most)) if len(pairs) else ():
            terms = np.flatnonzero((pair_of_term >= chunk[0]) & (pair_of_term <= chunk[-1]))
            rows, targets = map(model.tensor, np.divmod(pairs[chunk], model.vocabulary))
            yield rows, targets, terms, model.tensor(pair_of_term[terms] - chunk[0])
