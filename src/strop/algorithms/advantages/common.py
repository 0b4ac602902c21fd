"""What advantage estimators share: centering, standardizing, whitening and discounted returns."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from strop.algorithms.advantages.interface import Advantages
from strop.algorithms.sample import Groups, Sample

if TYPE_CHECKING:
    from torch import Tensor


def all_samples(groups: Groups) -> list[Sample]:
    """Return a step's samples, in the order in which an estimator returns their advantages."""
    return [sample for group in groups for sample in group]


def rewards_of(samples: Sequence[Sample]) -> list[float]:
    """Return each sample's reward, with its penalties."""
    return [sample.reward for sample in samples]


def centered(values: Sequence[float], weights: Sequence[int] | None = None) -> list[float]:
    """Subtract the (weighted) mean. Equal values get exactly zero, which rounding in the mean would not give them."""
    if len(set(values)) < 2:
        return [0.0] * len(values)
    mean = statistics.fmean(values, weights if weights and any(weights) else None)
    return [value - mean for value in values]


def standardized(values: Sequence[float]) -> list[float]:
    """Subtract the mean, and divide by the sample standard deviation."""
    deviation = statistics.stdev(values) if len(values) > 1 else 0.0
    return [value / (deviation + 1e-6) for value in centered(values)]


def discounted_returns(rewards: Tensor, discount: float) -> Tensor:
    """Return G[t], the sum over k >= t of discount**(k - t) * rewards[k]. Both have shape [tokens]."""
    import torch

    backwards = list(accumulate(reversed(rewards.tolist()), lambda later, reward: reward + discount * later))
    return torch.tensor(backwards[::-1], dtype=torch.float64)


def whitened(groups: Groups, advantages: Advantages) -> Advantages:
    """Shift and scale advantages to a mean of 0 and a variance of 1, over all tokens of the step."""
    import torch

    lengths = [sample.length for sample in all_samples(groups)]
    per_token = [
        torch.as_tensor(advantage, dtype=torch.float64).expand(length)
        for advantage, length in zip(advantages, lengths, strict=True)
    ]
    values = torch.cat(per_token)
    if not len(values) or values.max() == values.min():  # scaling would only blow up the mean's rounding error
        return [0.0] * len(lengths)
    return torch.split((values - values.mean()) / (values.var() + 1e-8).sqrt(), lengths)
