"""Finds the recipe's advantage estimator and loss, and wraps and checks those that are the user's own functions."""

from typing import Any

import torch
from torch import Tensor

from strop.algorithms.advantages import ESTIMATORS
from strop.algorithms.advantages.interface import AdvantageEstimator, Advantages
from strop.algorithms.losses import LOSSES, PolicyLoss
from strop.algorithms.sample import Groups, Tokens
from strop.algorithms.settings import AlgorithmSettings
from strop.errors import InputError, RunError, shorten
from strop.workers.code import UserCode, find, user_traceback

_LOSS_COLUMNS = ("logprob", "old_logprob", "sampler_logprob", "raw_logprob", "entropy", "advantage")
_TRIAL_TOKENS = 8


def find_estimator(settings: AlgorithmSettings) -> AdvantageEstimator:
    """Return the advantage estimator that resolved settings name."""
    code = user_functions(settings).get("advantage")
    return _UserEstimator(code) if code else ESTIMATORS[str(settings.advantage)]()


def find_loss(settings: AlgorithmSettings) -> PolicyLoss:
    """Return the policy loss that resolved settings name. The user's own is first tried on made-up tokens."""
    code = user_functions(settings).get("loss")
    if not code:
        return LOSSES[str(settings.loss)]()
    loss = _UserLoss(code)
    try:
        all_at_once = _trial_gradient(loss, settings, _TRIAL_TOKENS)
        in_halves = _trial_gradient(loss, settings, _TRIAL_TOKENS // 2)
    except RunError as error:
        raise InputError(str(error)) from None
    if not torch.allclose(all_at_once, in_halves, rtol=1e-3, atol=1e-6, equal_nan=True):
        raise InputError(
            f"algorithm.loss: what {code.name} gives a token depends on other tokens, or on chance. A loss sees any "
            "few at a time, so its gradient would depend on how the batch is split. Put statistics in the advantage "
            "function."
        )
    return loss


def check_user_functions(settings: AlgorithmSettings) -> None:
    """Raise an InputError if the advantage estimator or the loss cannot be found, or if the loss fails its trial."""
    find_estimator(settings)
    find_loss(settings)


def user_functions(settings: AlgorithmSettings) -> dict[str, UserCode]:
    """Return the user's own functions, under the keys that name them: `advantage`, `loss`, both or neither."""
    registries: dict[str, Any] = {"advantage": ESTIMATORS, "loss": LOSSES}
    functions = {}
    for key, built_in in registries.items():
        use = getattr(settings, key)
        if callable(use) or use not in built_in:
            functions[key] = find(use, f"algorithm.{key}", built_in)
    return functions


class _UserEstimator(AdvantageEstimator):
    """The user's `def advantage(groups)`, which returns a list for each group."""

    def __init__(self, code: UserCode) -> None:
        self._code = code

    def advantages(self, groups: Groups, settings: AlgorithmSettings) -> Advantages:
        returned = _call(self._code, "advantage function", [list(group) for group in groups])
        advantages = _as_tensors(groups, returned)
        if advantages is None or not all(advantage.isfinite().all() for advantage in advantages):
            raise RunError(
                f"The advantage function {self._code.name} must return a list for each group, with for each episode a "
                f"finite number or one for each of its tokens. It returned {shorten(repr(returned))}"
            )
        return advantages


class _UserLoss(PolicyLoss):
    """The user's `def loss(tokens)`."""

    needs_all_episodes = True  # nothing says that it is zero where the advantage is

    def __init__(self, code: UserCode) -> None:
        self._code = code

    def per_token(self, tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
        values = _call(self._code, "loss", tokens)
        if not isinstance(values, Tensor) or values.shape != tokens["logprob"].shape or not values.requires_grad:
            raise RunError(
                f"The loss {self._code.name} must return a tensor with a value for each token, and a gradient. "
                f"strop adds them up. It returned {shorten(repr(values))}"
            )
        return values


def _as_tensors(groups: Groups, returned: Any) -> list[Tensor] | None:
    """Return a tensor for each sample, or None if what was returned does not have the shape of the groups."""
    advantages = []
    try:
        for group, values in zip(groups, returned, strict=True):
            for sample, value in zip(group, values, strict=True):
                advantages.append(torch.as_tensor(value, dtype=torch.float32).expand(sample.length))
    except (TypeError, ValueError, RuntimeError):
        return None
    return advantages


def _trial_gradient(loss: PolicyLoss, settings: AlgorithmSettings, chunk_tokens: int) -> Tensor:
    """Return the loss's gradient on made-up tokens, of which it sees `chunk_tokens` at a time."""
    generator = torch.Generator().manual_seed(0)
    made_up = torch.rand(len(_LOSS_COLUMNS), _TRIAL_TOKENS, generator=generator).requires_grad_()
    for chunk in made_up.split(chunk_tokens, 1):
        tokens = dict(zip(_LOSS_COLUMNS, -chunk, strict=True))  # negative, as log-probabilities are
        tokens |= {"entropy": chunk[-2], "advantage": chunk[-1] - 0.5}
        loss.per_token(tokens, settings).sum().backward()
    assert made_up.grad is not None
    return made_up.grad


def _call(code: UserCode, kind: str, argument: Any) -> Any:
    try:
        return code.load()(argument)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise RunError(f"The {kind} {code.name} failed:\n{user_traceback(error)}") from None
