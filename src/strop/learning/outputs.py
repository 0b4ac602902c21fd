"""What a loss can ask of the model for a chunk of tokens. Each is costly, so it is made on demand."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from strop.models.layers import compiled
from strop.models.model import Model, policy_logprobs
from strop.models.values import ValueModel

Head = Callable[[Tensor], Tensor]
"""From states to their logits, or to a critic's values."""


def _picked(logits: Tensor, targets: Tensor, vocabulary: int, temperature: float) -> Tensor:
    # In this form the compiler fuses it all, and keeps no fp32 copy of the logits.
    return -torch.nn.functional.nll_loss(policy_logprobs(logits, vocabulary, temperature), targets, reduction="none")


class Outputs(dict[str, Tensor]):
    """The batch's columns for these tokens, and the model's outputs by name. Tokens may share a row of `states`."""

    def __init__(
        self, model: Model, head: Head, temperature: float, states: Tensor, targets: Tensor, rows: Tensor
    ) -> None:
        self._model, self._head, self._temperature = model, head, temperature
        self._states, self._targets, self._rows = states, targets, rows

    def __missing__(self, name: str) -> Tensor:
        model, rows = self._model, self._rows
        picked = compiled(_picked, any_shape=True) if model.fast else _picked
        match name:
            case "logprob":
                value = picked(self._logits, self._targets, model.vocabulary, self._temperature)[rows]
            case "raw_logprob":
                value = picked(self._logits, self._targets, self._logits.shape[1], 1.0)[rows]
            case "raw_top_logprobs":
                value = self._logits.float().log_softmax(1)[rows[:, None], self["top_ids"]]
            case "entropy":
                value = -(self._logprobs.exp() * self._logprobs).sum(1)[rows]
            case "collision":
                value = (2 * self._logprobs).exp().sum(1)[rows]
            case "value" if isinstance(model, ValueModel):
                value = self._head(self._states)[rows, 0]
            case _:
                raise KeyError(name)
        return self.setdefault(name, value)

    @cached_property
    def _logits(self) -> Tensor:
        return self._head(self._states)

    @cached_property
    def _logprobs(self) -> Tensor:
        return policy_logprobs(self._logits, self._model.vocabulary, self._temperature)
