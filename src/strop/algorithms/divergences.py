"""Estimates of how far the policy is from another model, for each token."""

import torch
from torch import Tensor

from strop.algorithms.settings import AlgorithmSettings, Estimator

_MAX_LOG_RATIO = 20.0  # past this an exponential overflows in the backward pass, while the loss still looks normal
_MAX_K3 = 10.0
_MAX_ERROR = 0.2


def bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def kl(logprob: Tensor, other: Tensor, estimator: Estimator) -> Tensor:
    """Of the policy from the other model, on the policy's samples. A `+` gives it k2's gradient, which is unbiased."""
    difference = logprob - other
    name, k2 = estimator.rstrip("+"), difference.square() / 2
    if name == "k3":
        value = (bounded(-difference).expm1() - bounded(-difference)).clamp(max=_MAX_K3)
    else:
        value = {"k1": difference, "abs": difference.abs(), "k2": k2}[name]
    return value if name == estimator else value.detach() + (k2 - k2.detach())


def forward_kl(logprobs: Tensor, teacher: Tensor) -> Tensor:
    """Of the teacher from the policy, over the teacher's likeliest tokens. They are not renormalized."""
    return torch.sum(teacher.exp() * (teacher - logprobs), 1).clamp(min=0)


def adapted_weight(weight: float, measured: float, episodes: int, settings: AlgorithmSettings) -> float:
    """Proportional control of the KL's weight, as in Ziegler et al. (2019)."""
    if not settings.kl_target:
        return weight
    error = min(max(measured / settings.kl_target - 1, -_MAX_ERROR), _MAX_ERROR)
    return weight * (1 + error * min(episodes / settings.kl_horizon_episodes, 1.0))
