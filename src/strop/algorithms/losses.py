"""Policy losses: from aligned tensors to a value for each token.

A loss sees any few tokens at a time. What it needs of whole episodes or of the whole update is worked out beforehand,
by its `statistics`, so that no gradient depends on how a batch is split.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from strop.algorithms.divergences import bounded
from strop.algorithms.sample import Tokens, per_episode
from strop.algorithms.settings import AlgorithmSettings

_MAX_EPISODE_LOG_RATIO = 10.0


@dataclass(frozen=True)
class PolicyLoss:
    per_token: Callable[[Tokens, AlgorithmSettings], Tensor]
    statistics: Callable[[Tokens, AlgorithmSettings], dict[str, Tensor]] | None = None
    """More columns, from those of the whole update."""
    needs_all: bool = False
    """Whether episodes with no advantage matter too."""


def clip(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    """PPO's, with a second bound on the ratio where the advantage is negative."""
    return _clipped(_ratio(tokens), tokens["advantage"], settings, settings.dual_clip)


def reinforce(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    return -tokens["advantage"] * tokens["logprob"]


def cispo(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    return _ratio(tokens).detach().clamp(1 - settings.clip_low, 1 + settings.clip_high) * reinforce(tokens, settings)


def sapo(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    tau = torch.where(tokens["advantage"] > 0, settings.tau_positive, settings.tau_negative)
    return -tokens["advantage"] * 4 / tau * torch.sigmoid(tau * (_ratio(tokens) - 1))


def dro(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    return reinforce(tokens, settings) + settings.trust_weight / 2 * _log_ratio(tokens).square()


def dppo_tv(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    return _within_trust(tokens, (tokens["logprob"].exp() - tokens["old_logprob"].exp()).abs(), settings)


def dppo_kl(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    new, old = tokens["logprob"].exp(), tokens["old_logprob"].exp()
    binary_kl = -old * _log_ratio(tokens) + (1 - old) * ((1 - old + 1e-8) / (1 - new + 1e-8)).log()
    return _within_trust(tokens, binary_kl, settings)


def gspo(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    log_ratio = tokens["episode_log_ratio"] + _only_gradient(tokens["logprob"])
    return _clipped(log_ratio.clamp(max=_MAX_EPISODE_LOG_RATIO).exp(), tokens["advantage"], settings)


def _gspo_statistics(tokens: Tokens, settings: AlgorithmSettings) -> dict[str, Tensor]:
    return {"episode_log_ratio": per_episode(_log_ratio(tokens), tokens["episode"], "mean")}


def geo_mean(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    log_ratio = tokens["episode_log_ratio"] + _only_gradient(_clipped_log_ratio(tokens, settings))
    return -tokens["episode_advantage"] * bounded(log_ratio).exp()


def _geo_mean_statistics(tokens: Tokens, settings: AlgorithmSettings) -> dict[str, Tensor]:
    return {
        "episode_log_ratio": per_episode(_clipped_log_ratio(tokens, settings), tokens["episode"], "mean"),
        "episode_advantage": per_episode(tokens["advantage"], tokens["episode"], "mean"),
    }


def clip_cov(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    return _clipped(_ratio(tokens), tokens["advantage"], settings) * ~tokens["chosen"]


def _clip_cov_statistics(tokens: Tokens, settings: AlgorithmSettings) -> dict[str, Tensor]:
    covariance, (low, high) = _covariance(tokens), settings.cov_bounds
    ratio, advantage = _ratio(tokens), tokens["advantage"]
    is_eligible = (
        (covariance > low) & (covariance < high) & (_clipped(ratio, advantage, settings) <= -advantage * ratio)
    )
    # Seeded by the batch itself, so that a resumed run makes the same choice.
    lots = torch.rand(len(ratio), generator=torch.Generator().manual_seed(int(tokens["episode"].sum())))
    return {"chosen": _highest(lots + is_eligible, settings.cov_share) & is_eligible}


def kl_cov(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    return -tokens["advantage"] * _ratio(tokens) + settings.trust_weight * tokens["chosen"] * _log_ratio(tokens).abs()


def _kl_cov_statistics(tokens: Tokens, settings: AlgorithmSettings) -> dict[str, Tensor]:
    return {"chosen": _highest(_covariance(tokens), settings.cov_share)}


LOSSES = {
    **{loss.__name__: PolicyLoss(loss) for loss in (clip, reinforce, cispo, sapo, dppo_tv, dppo_kl)},
    "dro": PolicyLoss(dro, needs_all=True),
    "gspo": PolicyLoss(gspo, _gspo_statistics),
    "geo_mean": PolicyLoss(geo_mean, _geo_mean_statistics),
    "clip_cov": PolicyLoss(clip_cov, _clip_cov_statistics, needs_all=True),
    "kl_cov": PolicyLoss(kl_cov, _kl_cov_statistics, needs_all=True),
}


def _log_ratio(tokens: Tokens) -> Tensor:
    return tokens["logprob"] - tokens["old_logprob"]


def _ratio(tokens: Tokens) -> Tensor:
    return bounded(_log_ratio(tokens)).exp()


def _only_gradient(values: Tensor) -> Tensor:
    return values - values.detach()


def _clipped(ratio: Tensor, advantage: Tensor, settings: AlgorithmSettings, most: float | None = None) -> Tensor:
    rising, falling = ratio.clamp(max=1 + settings.clip_high), ratio.clamp(1 - settings.clip_low, most)
    return -advantage * torch.where(advantage >= 0, rising, falling)


def _clipped_log_ratio(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    log_ratio = _log_ratio(tokens)
    rising, falling = log_ratio.clamp(max=settings.clip_high), log_ratio.clamp(min=-settings.clip_low)
    return torch.where(tokens["advantage"] > 0, rising, falling) * (tokens["advantage"] != 0)


def _within_trust(tokens: Tokens, distance: Tensor, settings: AlgorithmSettings) -> Tensor:
    """A token that has moved too far in the direction of its advantage moves no further."""
    is_near = distance <= torch.where(tokens["advantage"] > 0, settings.clip_high, settings.clip_low)
    keep = is_near | (_log_ratio(tokens) * tokens["advantage"] <= 0)
    ratio = _ratio(tokens).detach().clamp(0, settings.dual_clip)
    return keep * ratio * reinforce(tokens, settings)


def _covariance(tokens: Tokens) -> Tensor:
    return (tokens["advantage"] - tokens["advantage"].mean()) * (tokens["logprob"] - tokens["logprob"].mean())


def _highest(values: Tensor, share: float) -> Tensor:
    best = values.topk(max(int(share * len(values)), 1)).indices
    return torch.zeros_like(values, dtype=torch.bool).index_fill_(0, best, True)
