"""Checks, before a step changes any weight, that its tokens are recent enough and that the sampler is the policy."""

from collections.abc import Sequence

import torch
from torch import Tensor

from strop.algorithms.sample import Sample, joined
from strop.errors import RunError
from strop.runs.folder import Metrics
from strop.training.trained_model import TrainedModel

MAX_GAP = {torch.float32: 1e-3, torch.bfloat16: 0.1}
"""The mean difference in log-probability that rounding can explain."""


def check_lag(samples: Sequence[Sample], version: int, max_lag: int) -> Metrics:
    lags = version - _versions(samples)
    if lags.max() > max_lag or lags.min() < 0:
        raise RunError(
            f"The weights are at version {version} and `rollout.max_lag` is {max_lag}, but this step has tokens of "
            f"versions {version - lags.max()} to {version - lags.min()}. It was not trained on."
        )
    return {"lag/mean": float(lags.float().mean()), "lag/max": int(lags.max())}


async def check_gap(policy: TrainedModel, samples: Sequence[Sample], version: int, max_gap: float) -> Metrics:
    """On the tokens of the current weights that the learner has seen anyway, or else on those of one episode."""
    fresh = [sample for sample in samples if sample.episode.has_tokens_of(version)]
    seen = [sample for sample in fresh if "old_logprob" in sample.columns] or fresh[:1]
    await policy.fill(seen, old_logprob="logprob")
    tokens = joined(seen)
    gap = (tokens["old_logprob"] - tokens["sampler_logprob"]).abs()[_versions(seen) == version]
    if not gap.mean() <= max_gap:
        raise RunError(
            f"The sampler is not the policy that is being trained: their log-probabilities differ by "
            f"{gap.mean():.2g} on average, and `train.max_logprob_gap` allows {max_gap:g}. "
            "This step was not trained on."
        )
    return {"logprob_gap/mean": float(gap.mean()), "logprob_gap/max": float(gap.max())}


def _versions(samples: Sequence[Sample]) -> Tensor:
    spans = torch.tensor([span for sample in samples for turn in sample.episode.turns for span in turn.versions])
    return spans[:, 0].repeat_interleave(spans[:, 1])
