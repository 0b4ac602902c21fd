"""What a loss can ask of the model for a chunk of tokens. Each is costly, so it is made on demand."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from strop.learning.picked import PickedLogprobs
from strop.models.critic import ValueModel
from strop.models.fast_paths.compiling import compiled
from strop.models.model import Model, policy_logprobs

Head = Callable[[Tensor], Tensor]
"""From states to their logits, or to a critic's values."""


def _picked(logits: Tensor, targets: Tensor, vocabulary: int, temperature: float) -> Tensor:
    # In this form the compiler fuses it all, and keeps no fp32 copy of the logits.
    return -torch.nn.functional.nll_loss(policy_logprobs(logits, vocabulary, temperature), targets, reduction="none")


def _entropy(logits: Tensor, vocabulary: int, temperature: float) -> Tensor:
    logprobs = policy_logprobs(logits, vocabulary, temperature)
    return -(logprobs.exp() * logprobs).sum(1)


def _collision(logits: Tensor, vocabulary: int, temperature: float) -> Tensor:
    return (2 * policy_logprobs(logits, vocabulary, temperature)).exp().sum(1)


def _raw_top(logits: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    return logits[rows[:, None], ids].float() - logits.float().logsumexp(1)[rows, None]


class Outputs(dict[str, Tensor]):
    """The batch's columns for these tokens, and the model's outputs by name. Tokens may share a row of `states`."""

    def __init__(
        self, model: Model, head: Head, temperature: float, states: Tensor, targets: Tensor, rows: Tensor
    ) -> None:
        self._model, self._head, self._temperature = model, head, temperature
        self._states, self._targets, self._rows = states, targets, rows
        self._readers: list[None] = []

    def __missing__(self, name: str) -> Tensor:
        model, rows = self._model, self._rows
        policy = model.vocabulary, self._temperature
        match name:
            case "logprob":
                value = self._picked(*policy)[rows]
            case "raw_logprob":
                value = self._picked(self._logits.shape[1], 1.0)[rows]
            case "raw_top_logprobs":
                self._readers.append(None)  # its backward pass reads the logits, at any time
                value = self._of_logits(_raw_top, rows, self["top_ids"])
            case "entropy":
                value = self._of_logits(_entropy, *policy)[rows]
            case "collision":
                value = self._of_logits(_collision, *policy)[rows]
            case "value" if isinstance(model, ValueModel):
                value = self._head(self._states)[rows, 0]
            case _:
                raise KeyError(name)
        return self.setdefault(name, value)

    @cached_property
    def _logits(self) -> Tensor:
        return self._head(self._states)

    def _picked(self, vocabulary: int, temperature: float) -> Tensor:
        if "compile" in self._model.fast:
            return self._of_logits(_picked, self._targets, vocabulary, temperature)
        value: Tensor = PickedLogprobs.apply(self._logits, self._targets, vocabulary, temperature, self._readers)
        return value

    def _of_logits(self, function: Callable[..., Tensor], *more: object) -> Tensor:
        is_compiled = "compile" in self._model.fast
        return (compiled(function, "the output head", any_shape=True) if is_compiled else function)(self._logits, *more)
