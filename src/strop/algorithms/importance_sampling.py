"""Importance weights and rejection, for tokens that other weights sampled than those that the step began with."""

import math

import torch
from torch import Tensor

from strop.algorithms.divergences import bounded
from strop.algorithms.sample import Tokens, per_episode
from strop.algorithms.settings import AlgorithmSettings


def needs_a_pass(settings: AlgorithmSettings) -> bool:
    """Whether the weights must be known before the update. One token's own can be worked out during it."""
    return settings.correction == "sequence" or bool(settings.reject)


def importance(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    """Zero for a rejected token."""
    log_ratio = tokens["old_logprob"] - tokens["sampler_logprob"]
    weights = torch.ones_like(log_ratio)
    if settings.correction in ("token", "sequence"):
        own = log_ratio if settings.correction == "token" else per_episode(log_ratio, tokens["episode"], "sum")
        weights = bounded(own).exp().clamp(max=settings.correction_cap)
    for rule, bound in settings.reject.items():
        scope, estimator = rule.split("_")
        ratio = bounded(log_ratio)
        values = {"k1": ratio, "k2": ratio.square() / 2, "k3": ratio.expm1() - ratio}[estimator]
        if scope != "token":
            values = per_episode(values, tokens["episode"], "amax" if scope == "max" else scope)
        low, high = map(math.log, bound) if isinstance(bound, tuple) else (-math.inf, bound)
        weights = weights * ((values >= low) & (values <= high))
    return weights
