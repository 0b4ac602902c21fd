"""DPPO: policy losses whose trust region bounds how far a token's probability has moved, instead of its ratio."""

from __future__ import annotations

from typing import TYPE_CHECKING

from strop.algorithms.losses.common import log_ratio, policy_gradient, ratio
from strop.algorithms.losses.interface import PolicyLoss
from strop.algorithms.sample import Tokens

if TYPE_CHECKING:
    from torch import Tensor

    from strop.algorithms.settings import AlgorithmSettings


class TotalVariationDPPO(PolicyLoss):
    """DPPO that measures a token's move as the absolute change of its probability."""

    keys = ("clip_low", "clip_high", "dual_clip")

    def per_token(self, tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
        distance = (tokens["logprob"].exp() - tokens["old_logprob"].exp()).abs()
        return _within_trust_region(tokens, distance, settings)


class BinaryKlDPPO(PolicyLoss):
    """DPPO that measures a token's move as the KL over two outcomes: this token, or any other."""

    keys = ("clip_low", "clip_high", "dual_clip")

    def per_token(self, tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
        new, old = tokens["logprob"].exp(), tokens["old_logprob"].exp()
        distance = -old * log_ratio(tokens) + (1 - old) * ((1 - old + 1e-8) / (1 - new + 1e-8)).log()
        return _within_trust_region(tokens, distance, settings)


def _within_trust_region(tokens: Tokens, distance: Tensor, settings: AlgorithmSettings) -> Tensor:
    """A token that has moved too far in the direction of its advantage moves no further."""
    import torch

    is_near = distance <= torch.where(tokens["advantage"] > 0, settings.clip_high, settings.clip_low)
    has_moved_against_advantage = log_ratio(tokens) * tokens["advantage"] <= 0
    mask = is_near | has_moved_against_advantage
    weight = ratio(tokens).detach().clamp(0, settings.dual_clip)
    return mask * weight * policy_gradient(tokens)
