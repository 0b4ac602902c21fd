"""The passes of a learner. Each distinct token is computed once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from strop.episodes.episode import Episode
from strop.learning.learner import Batch, LearnerSettings, Loss, Output
from strop.learning.packing import MicroBatch, pack_cheaply
from strop.learning.scoring import Scoring
from strop.models.attention.flex import Flex, padded_length
from strop.models.attention.layout import Layout, depths
from strop.models.critic import ValueModel
from strop.models.experts import FREE, Forced, Routing
from strop.models.hardware import trim_heap
from strop.models.memory.budget import MemoryBudget
from strop.models.model import Model

_WORTH_TRIMMING = 512
"""Tokens of a pass."""


def micro_batch_sizes(settings: LearnerSettings, memory: MemoryBudget) -> list[int]:
    """The budgets to choose from. A GPU has one, the largest whose activations fit, within bounds that keep it busy."""
    if settings.micro_batch_tokens:
        return [settings.micro_batch_tokens]
    least, most = (1024, 4096) if memory.card.is_cpu else (4096, 16384)
    sizes = [least, *(size for size in (2 * least, most) if memory.holds_activations(size))]
    return sizes if memory.card.is_cpu else sizes[-1:]


def recomputes(settings: LearnerSettings, tokens: int, memory: MemoryBudget) -> bool:
    """Whether a pass uses activation checkpointing."""
    if settings.activation_checkpointing != "auto":
        return settings.activation_checkpointing
    return not memory.holds_activations(tokens)


class Passes:
    """What every learner does with its part of a batch: pack it, and run forward and backward."""

    def __init__(self, model: Model, settings: LearnerSettings, temperature: float) -> None:
        self._model, self._settings, self._temperature = model, settings, temperature
        self._shrink = 1
        """How many times smaller its passes are than planned, after running out of memory."""

    @property
    def _budgets(self) -> list[int]:
        return [max(size // self._shrink, 1) for size in micro_batch_sizes(self._settings, self._model.memory)]

    def _pack(self, episodes: Sequence[Episode], ranks: int = 1) -> list[MicroBatch]:
        """With a budget of 1, each pass is one sequence."""
        budgets = [budget * ranks for budget in self._budgets] if self._model.is_tree else [1]
        return pack_cheaply(episodes, budgets, replays=bool(self._model.experts))

    def _routing(self, experts: Forced | None, length: int, rows: slice = slice(None)) -> Routing | None:
        """For these `rows` of a pass that is padded to `length`."""
        if not (shape := self._model.experts) or experts is None:
            return None
        padded = np.pad(experts, [(0, length - len(experts)), (0, 0), (0, 0)], constant_values=FREE)
        return Routing(shape, torch.from_numpy(padded[rows]).to(self._model.device))

    def _compute(self, batch: Batch, micro_batches: Sequence[MicroBatch], loss: Loss, backward: bool) -> Output:
        model, scoring = self._model, Scoring(self._model, self._temperature, batch, loss, self._shrink)
        with torch.set_grad_enabled(backward):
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
                del hidden, gradient
                if self._model.device.type == "cpu" and len(micro.ids) >= _WORTH_TRIMMING:
                    trim_heap()

    def _forward(self, micro: MicroBatch) -> tuple[Tensor, MicroBatch]:
        """The last layer's states, and the sampled tokens that they predict."""
        return self.hidden(micro), micro

    def hidden(self, micro: MicroBatch) -> Tensor:
        layout = self._layout(micro)
        ids = np.pad(micro.ids, (0, len(layout.positions) - len(micro.ids)))
        return self._model.hidden(ids, layout, self._recomputes(len(ids)), self._routing(micro.experts, len(ids)))

    def _layout(self, micro: MicroBatch, ranks: int = 1) -> Layout:
        """FlexAttention's has more rows than the pass has tokens."""
        model = self._model
        if "flex_attention" not in model.fast:
            return model.layout(micro.branches)
        length = padded_length(len(micro.ids), ranks * self._budgets[-1])
        return Flex(micro.branches, length, model.windows, model.device)

    def _recomputes(self, tokens: int) -> bool:
        """Once memory has run out, the estimate is not to be trusted."""
        has_run_out = self._shrink > 1 and self._settings.activation_checkpointing == "auto"
        return torch.is_grad_enabled() and (has_run_out or recomputes(self._settings, tokens, self._model.memory))
