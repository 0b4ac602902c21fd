"""Draws tokens. A draw depends on its seed and position alone, not on what else is in the batch.

It is the Gumbel-max trick, which unlike a cumulative sum almost never turns a rounding difference into another token.
Choosing a bucket and then a token in it takes a few hundred random numbers a row, instead of one for each token.
"""

import torch
from torch import Tensor

_BUCKET = 256


def draw(weights: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """One id for each row of probabilities, which need not add up to 1. It all stays on the device."""
    if spare := -weights.shape[1] % _BUCKET:
        weights = torch.nn.functional.pad(weights, (0, spare))
    buckets = weights.unflatten(1, (-1, _BUCKET))
    counters = torch.arange(_BUCKET + buckets.shape[1], device=weights.device)
    bits = _mix(_mix(_mix(seeds) + positions)[:, None] + counters)
    bits = bits.cpu() if bits.is_mps else bits  # it has no fp64
    waits = -((_shifted(bits, 12).double() + 0.5) / 2.0**52).log().float().to(weights.device)
    bucket = torch.argmax(buckets.sum(2) / waits[:, _BUCKET:], 1)
    inside = buckets[torch.arange(len(buckets), device=bucket.device), bucket]
    return torch.argmax(inside / waits[:, :_BUCKET], 1) + bucket * _BUCKET


def truncated(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    """One row, with zeros for what top-k and then top-p leave out."""
    best, ids = weights.topk(min(top_k or len(weights), len(weights)))
    if top_p < 1:
        best = best * (best.cumsum(0) - best < top_p * best.sum())
    return torch.zeros_like(weights).scatter_(0, ids, best)


def _mix(bits: Tensor) -> Tensor:
    """SplitMix64, as a hash. Its constants are written as the signed integers that torch has."""
    bits = (bits + 1) * (0x9E3779B97F4A7C15 - 2**64)
    bits = (bits ^ _shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shifted(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return bits ^ _shifted(bits, 31)


def _shifted(bits: Tensor, by: int) -> Tensor:
    return (bits >> by) & ((1 << (64 - by)) - 1)
