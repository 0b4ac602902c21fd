"""Per-token estimates of the KL divergence between the policy and another model, and the adaptive KL controller."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from strop.algorithms.settings import AlgorithmSettings, KlEstimator

_MAX_LOG_RATIO = 20.0  # past this an exponential overflows in the backward pass, while the loss still looks normal
_MAX_K3 = 10.0
_MAX_CONTROLLER_ERROR = 0.2


def bounded(log_ratio: Tensor) -> Tensor:
    """Clamp a log ratio to where it is safe to take its exponential."""
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def kl(logprob: Tensor, other_logprob: Tensor, estimator: KlEstimator) -> Tensor:
    """Estimate KL(policy || other model) at each token that the policy sampled.

    An estimator whose name ends in `+` keeps its value, and takes the gradient of k2, which is unbiased.
    """
    log_ratio = logprob - other_logprob
    k2 = log_ratio.square() / 2
    name = estimator.rstrip("+")
    if name == "k3":
        value = (bounded(-log_ratio).expm1() - bounded(-log_ratio)).clamp(max=_MAX_K3)
    else:
        value = {"k1": log_ratio, "abs": log_ratio.abs(), "k2": k2}[name]
    if estimator.endswith("+"):
        return value.detach() + (k2 - k2.detach())
    return value


def forward_kl(logprobs: Tensor, teacher_logprobs: Tensor) -> Tensor:
    """Return KL(teacher || policy) over the teacher's k likeliest tokens, which are not renormalized.

    Both arguments have shape [tokens, k].
    """
    return (teacher_logprobs.exp() * (teacher_logprobs - logprobs)).sum(1).clamp(min=0)


def adapted_kl_weight(weight: float, measured_kl: float, episodes: int, settings: AlgorithmSettings) -> float:
    """Return the KL's weight for the next step, by the proportional control of Ziegler et al. (2019)."""
    if not settings.kl_target:
        return weight
    error = min(max(measured_kl / settings.kl_target - 1, -_MAX_CONTROLLER_ERROR), _MAX_CONTROLLER_ERROR)
    return weight * (1 + error * min(episodes / settings.kl_horizon_episodes, 1.0))
