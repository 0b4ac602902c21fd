"""Credit: from a step's groups to each episode's advantage, as one number or as one for each token."""

import logging
import statistics
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from strop.algorithms.sample import Groups, Sample
from strop.algorithms.settings import AlgorithmSettings
from strop.algorithms.token_baselines import token_baseline, tool_token_baseline
from strop.errors import RunError, did_you_mean

log = logging.getLogger(__name__)

Advantages = Sequence[float | Tensor]
"""Group by group, episode by episode."""
Credit = Callable[[Groups, AlgorithmSettings], Advantages]

GREEDY_PART = "remax/greedy"
"""The reward part in which an episode carries the reward of its task's greedy episode."""


def grpo(groups: Groups, settings: AlgorithmSettings) -> Advantages:
    return [value for group in groups for value in _standardized(_rewards(group))]


def dr_grpo(groups: Groups, settings: AlgorithmSettings) -> Advantages:
    return [value for group in groups for value in _centered(_rewards(group))]


def rloo(groups: Groups, settings: AlgorithmSettings) -> Advantages:
    return [value * len(group) / max(len(group) - 1, 1) for group in groups for value in _centered(_rewards(group))]


def opo(groups: Groups, settings: AlgorithmSettings) -> Advantages:
    return [value for group in groups for value in _centered(_rewards(group), [each.length for each in group])]


def gpg(groups: Groups, settings: AlgorithmSettings) -> Advantages:
    rewards = _rewards(_flat(groups))
    scale = len(rewards) / max(sum(map(bool, rewards)), 1)
    return [scale * value for value in dr_grpo(groups, settings)]


def pass_at_k(groups: Groups, settings: AlgorithmSettings) -> Advantages:
    """Only a group's best episode gets credit: its lead over the second best."""
    advantages = []
    for scores in map(_standardized, map(_rewards, groups)):
        second = sorted(scores)[-2:][0]
        advantages += [max(score - second, 0.0) for score in scores]
    return advantages


def gdpo(groups: Groups, settings: AlgorithmSettings) -> Advantages:
    """Each part of the reward is standardized by itself. Penalties are one more part."""
    known = {name for each in _flat(groups) for name in each.episode.reward_parts}
    for name in sorted(settings.parts.keys() - known):
        if not name.startswith("tool/"):
            raise RunError(f"algorithm.parts: no reward has a part {name!r}. {did_you_mean(name, known)}")
        log.warning("algorithm.parts names %r, which no episode of a whole step has earned.", name)
    totals = []
    for group in groups:
        total = torch.tensor(_standardized([each.reward - (each.episode.reward or 0.0) for each in group]))
        for name, weight in settings.parts.items():
            total += weight * torch.tensor(_standardized([each.episode.reward_parts.get(name, 0.0) for each in group]))
        totals += total.tolist()
    return _whitened(groups, totals)


def reinforce_pp(groups: Groups, settings: AlgorithmSettings) -> Advantages:
    return _whitened(groups, [_to_go(each.token_rewards, settings.discount) for each in _flat(groups)])


def reinforce_pp_baseline(groups: Groups, settings: AlgorithmSettings) -> Advantages:
    return _whitened(groups, dr_grpo(groups, settings))


def remax(groups: Groups, settings: AlgorithmSettings) -> Advantages:
    return [_to_go(each.token_rewards, 1.0) - each.episode.reward_parts[GREEDY_PART] for each in _flat(groups)]


def gae(groups: Groups, settings: AlgorithmSettings) -> Advantages:
    """It also leaves each sample the `return` that the critic is to learn."""
    advantages = []
    for sample in _flat(groups):
        values = sample.columns["old_value"].double()
        surprises = sample.token_rewards - values
        surprises[:-1] += settings.discount * values[1:]
        advantages.append(_to_go(surprises, settings.discount * settings.gae_lambda))
        sample.columns["return"] = (advantages[-1] + values).float()
    return _whitened(groups, advantages)


def constant(groups: Groups, settings: AlgorithmSettings) -> Advantages:
    return [1.0] * len(_flat(groups))


def none(groups: Groups, settings: AlgorithmSettings) -> Advantages:
    return [0.0] * len(_flat(groups))


CREDITS: dict[str, Credit] = {
    credit.__name__: credit
    for credit in (
        *(grpo, dr_grpo, rloo, opo, gpg, pass_at_k, gdpo, reinforce_pp, reinforce_pp_baseline, remax, gae),
        *(token_baseline, tool_token_baseline, constant, none),
    )
}


def _flat(groups: Groups) -> list[Sample]:
    return [sample for group in groups for sample in group]


def _rewards(samples: Sequence[Sample]) -> list[float]:
    return [sample.reward for sample in samples]


def _centered(values: Sequence[float], weights: Sequence[int] | None = None) -> list[float]:
    """Ties get exactly zero, which rounding in the mean would not give them."""
    if len(set(values)) < 2:
        return [0.0] * len(values)
    mean = statistics.fmean(values, weights if weights and any(weights) else None)
    return [value - mean for value in values]


def _standardized(values: Sequence[float]) -> list[float]:
    spread = statistics.stdev(values) if len(values) > 1 else 0.0
    return [value / (spread + 1e-6) for value in _centered(values)]


def _to_go(rewards: Tensor, discount: float) -> Tensor:
    later_first = accumulate(reversed(rewards.tolist()), lambda later, own: own + discount * later)
    return torch.tensor([*later_first][::-1], dtype=torch.float64)


def _whitened(groups: Groups, advantages: Advantages) -> Advantages:
    """To a mean of 0 and a variance of 1, over all tokens of the step."""
    lengths = [sample.length for sample in _flat(groups)]
    values = torch.cat(
        [torch.as_tensor(each, dtype=torch.float64).expand(n) for each, n in zip(advantages, lengths, strict=True)]
    )
    if not len(values) or values.max() == values.min():
        return [0.0] * len(lengths)
    return torch.split((values - values.mean()) / (values.var() + 1e-8).sqrt(), lengths)
