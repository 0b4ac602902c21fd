"""Optimal token baselines: at each position, the group's mean return, weighted by each episode's gradient so far."""

from collections.abc import Sequence

import torch
from torch import Tensor

from strop.algorithms.sample import Groups, Sample
from strop.algorithms.settings import AlgorithmSettings
from strop.episodes.episode import Episode


def token_baseline(groups: Groups, settings: AlgorithmSettings) -> list[Tensor]:
    """Episodes are aligned by position after the prompt, in which tools' output counts."""
    return [each for group in groups for each in _advantages(group, [_positions(own.episode) for own in group])]


def tool_token_baseline(groups: Groups, settings: AlgorithmSettings) -> list[Tensor]:
    """Episodes are aligned by their sampled tokens alone."""
    return [each for group in groups for each in _advantages(group, [torch.arange(own.length) for own in group])]


def _advantages(group: Sequence[Sample], positions: Sequence[Tensor]) -> list[Tensor]:
    if len({sample.reward for sample in group}) < 2:
        return [torch.zeros(sample.length) for sample in group]
    returns = [sample.token_rewards.flip(0).cumsum(0).flip(0) for sample in group]
    weights = torch.cat([_squared_gradients(sample).cumsum(0) for sample in group])
    places = torch.cat(list(positions))
    baseline = torch.bincount(places, weights * torch.cat(returns)) / (torch.bincount(places, weights) + 1e-8)
    # An episode that goes on alone would be its own baseline, and learn nothing from its end.
    second_longest = sorted(sample.length for sample in group)[-2]
    return [
        own - baseline[at] * ((at < second_longest) | (len(own) <= second_longest))
        for own, at in zip(returns, positions, strict=True)
    ]


def _squared_gradients(sample: Sample) -> Tensor:
    """Of each token's log-probability, with respect to the logits."""
    columns = sample.columns
    squared = 1 - 2 * columns["old_logprob"].double().exp() + columns["collision"]
    return squared.clamp(min=0) * columns.get("importance", 1.0) ** 2


def _positions(episode: Episode) -> Tensor:
    """In the order of the record, so that they are distinct even where the episode forks."""
    is_sampled = torch.tensor([each.is_turn for each in episode.segments for _ in each.ids], dtype=torch.bool)
    places = is_sampled.nonzero()[:, 0]
    return places - places[:1]
