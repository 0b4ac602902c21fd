"""Finds the recipe's credit and loss. The user's own are given the form of the built-in ones, and are checked."""

from typing import Any

import torch
from torch import Tensor

from strop.algorithms.advantages import CREDITS, Advantages, Credit
from strop.algorithms.losses import LOSSES, PolicyLoss
from strop.algorithms.sample import Groups, Tokens
from strop.algorithms.settings import AlgorithmSettings
from strop.errors import InputError, RunError, shorten
from strop.workers.code import UserCode, find, user_traceback

_LOSS_SEES = ("logprob", "old_logprob", "sampler_logprob", "raw_logprob", "entropy", "advantage")


def own_code(settings: AlgorithmSettings) -> dict[str, UserCode]:
    built_in: dict[str, Any] = {"credit": CREDITS, "loss": LOSSES}
    return {
        key: find(use, f"algorithm.{key}", known)
        for key, known in built_in.items()
        if callable(use := getattr(settings, key)) or use not in known
    }


def check_own_code(settings: AlgorithmSettings) -> None:
    find_credit(settings)
    find_loss(settings)


def find_credit(settings: AlgorithmSettings) -> Credit:
    if not (code := own_code(settings).get("credit")):
        return CREDITS[str(settings.credit)]

    def credit(groups: Groups, settings: AlgorithmSettings) -> Advantages:
        given = _call(code, "credit", [list(group) for group in groups])
        try:
            advantages = [
                torch.as_tensor(each, dtype=torch.float32).expand(sample.length)
                for group, own in zip(groups, given, strict=True)
                for sample, each in zip(group, own, strict=True)
            ]
            if all(each.isfinite().all() for each in advantages):
                return advantages
        except (TypeError, ValueError, RuntimeError):
            pass
        raise RunError(
            f"The credit {code.name} must return a list for each group, with for each episode a finite number "
            f"or one for each of its tokens. It returned {shorten(repr(given))}"
        )

    return credit


def find_loss(settings: AlgorithmSettings) -> PolicyLoss:
    if not (code := own_code(settings).get("loss")):
        return LOSSES[str(settings.loss)]

    def per_token(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
        values = _call(code, "loss", tokens)
        if not isinstance(values, Tensor) or values.shape != tokens["logprob"].shape or not values.requires_grad:
            raise RunError(
                f"The loss {code.name} must return a tensor with a value for each token, and a gradient. "
                f"strop adds them up. It returned {shorten(repr(values))}"
            )
        return values

    try:
        whole, halves = (_gradient(PolicyLoss(per_token), settings, size) for size in (8, 4))
    except RunError as error:
        raise InputError(str(error)) from None
    if not torch.allclose(whole, halves, rtol=1e-3, atol=1e-6, equal_nan=True):
        raise InputError(
            f"algorithm.loss: what {code.name} gives a token depends on other tokens, or on chance. A loss sees any "
            "few at a time, so its gradient would depend on how the batch is split. Put statistics in the credit."
        )
    return PolicyLoss(per_token, needs_all=True)


def _gradient(loss: PolicyLoss, settings: AlgorithmSettings, size: int) -> Tensor:
    """On made-up tokens, `size` at a time."""
    made_up = torch.rand(len(_LOSS_SEES), 8, generator=torch.Generator().manual_seed(0)).requires_grad_()
    for chunk in made_up.split(size, 1):
        tokens = dict(zip(_LOSS_SEES, -chunk, strict=True)) | {"entropy": chunk[-2], "advantage": chunk[-1] - 0.5}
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
