"""The passes of a learner. Each distinct token is computed once."""

import contextlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from strop.episodes.episode import Episode
from strop.learning.learner import Batch, LearnerSettings, Loss, Output
from strop.learning.packing import MicroBatch, pack_cheaply
from strop.learning.scoring import Scoring
from strop.models.attention.flex import Flex, padded_length
from strop.models.attention.layout import depths
from strop.models.experts import Forced, Routing
from strop.models.hardware import Footprint
from strop.models.layers import fast_kernels
from strop.models.model import Model
from strop.models.values import ValueModel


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
        model, scoring = self._model, Scoring(self._model, self._temperature, batch, loss)
        with torch.set_grad_enabled(backward), fast_kernels() if model.fast else contextlib.nullcontext():
            self._pass_all(micro_batches, scoring)
        computed = flops = 0
        for micro in (each for each in micro_batches if len(each.rows)):
            computed += len(micro.ids)
            pairs = int(depths(micro.branches).sum()) + len(micro.ids)
            logits = 0 if isinstance(model, ValueModel) else len(np.unique(micro.rows))
            flops += model.footprint.flops(len(micro.ids), pairs, logits)
        # Backward takes a product for the inputs' gradients, and another for those of weights that are trained.
        passes = 1 if not backward else 2 if model.settings.lora else 3
        return Output({name: each.cpu() for name, each in scoring.values.items()}, computed, passes * flops)

    def _pass_all(self, micro_batches: Sequence[MicroBatch], scoring: Scoring) -> None:
        for whole in micro_batches:
            hidden, micro = self._forward(whole)
            if (gradient := scoring.add(hidden, micro, self._model.output)) is not None:
                hidden.backward(gradient)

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
