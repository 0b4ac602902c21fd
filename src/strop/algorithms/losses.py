"""Losses: from aligned tensors to a value for each sampled token. The learner adds them up."""

from collections.abc import Mapping

import torch
from torch import Tensor

from strop.algorithms.settings import AlgorithmSettings

_MAX_LOG_RATIO = 20.0  # past this an exponential overflows in the backward pass, while the loss still looks normal
_DUAL_CLIP = 3.0
_MAX_KL = 10.0


def policy_loss(settings: AlgorithmSettings, tokens: Mapping[str, Tensor]) -> dict[str, Tensor]:
    logprob = tokens["logprob"]
    old = tokens.get("old_logprob", logprob.detach())  # before a step's first update, the two are the same
    loss = clipped(logprob - old, tokens["advantage"], settings.clip_low, settings.clip_high)
    if not settings.kl_weight:
        return {"loss": loss}
    divergence = kl(tokens["raw_logprob"], tokens["reference_logprob"])
    return {"loss": loss + settings.kl_weight * divergence, "kl": divergence}


def clipped(log_ratio: Tensor, advantage: Tensor, low: float, high: float) -> Tensor:
    """PPO's objective, with a second bound on the ratio where the advantage is negative."""
    ratio = log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    return -advantage * torch.where(advantage >= 0, ratio.clamp(max=1 + high), ratio.clamp(1 - low, _DUAL_CLIP))


def kl(logprob: Tensor, reference: Tensor) -> Tensor:
    """The k3 estimator."""
    log_ratio = (reference - logprob).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return (log_ratio.expm1() - log_ratio).clamp(max=_MAX_KL)
