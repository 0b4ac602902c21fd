"""Draws tokens. A draw depends on its seed and position alone, not on what else is in the batch.

It is the Gumbel-max trick, which unlike a cumulative sum almost never turns a rounding difference into another token.
Choosing a bucket and then a token in it takes a few hundred random numbers a row, instead of one for each token.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strop.sampling.sampler import Params

_BUCKET = 256


def choose(logprobs: Tensor, params: Sequence[Params], positions: Sequence[int]) -> Tensor:
    weights = logprobs.exp()
    for row, each in enumerate(params):
        if each.temperature == 0 or each.top_k or each.top_p < 1:
            weights[row] = _kept(weights[row], 1 if each.temperature == 0 else each.top_k, each.top_p)
    if spare := -weights.shape[1] % _BUCKET:
        weights = torch.nn.functional.pad(weights, (0, spare))
    buckets = weights.unflatten(1, (-1, _BUCKET))
    waits = _exponential([each.seed for each in params], positions, _BUCKET + buckets.shape[1]).to(weights.device)
    bucket: Tensor = (buckets.sum(2) / waits[:, _BUCKET:]).argmax(1)
    inside = buckets[torch.arange(len(buckets), device=bucket.device), bucket]
    return torch.argmax(inside / waits[:, :_BUCKET], 1) + bucket * _BUCKET


def _kept(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    best, ids = weights.topk(min(top_k or len(weights), len(weights)))
    if top_p < 1:
        best = best * (best.cumsum(0) - best < top_p * best.sum())
    return torch.zeros_like(weights).scatter_(0, ids, best)


def _exponential(seeds: Sequence[int], positions: Sequence[int], count: int) -> Tensor:
    rows = _mix(_mix(np.array(seeds, dtype=np.uint64)) + np.array(positions, dtype=np.uint64))
    bits = _mix(rows[:, None] + np.arange(count, dtype=np.uint64))
    return torch.from_numpy(-np.log(((bits >> np.uint64(12)) + 0.5) / 2.0**52)).float()


def _mix(bits: NDArray[Any]) -> NDArray[Any]:
    """SplitMix64, as a hash."""
    bits = (bits + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits
