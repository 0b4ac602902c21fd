"""Generalized advantage estimation (GAE), the advantage estimator of PPO."""

from __future__ import annotations

from typing import TYPE_CHECKING

from strop.algorithms.advantages.common import all_samples, discounted_returns, whitened
from strop.algorithms.advantages.interface import AdvantageEstimator, Advantages
from strop.algorithms.sample import Groups

if TYPE_CHECKING:
    from strop.algorithms.settings import AlgorithmSettings


class GAE(AdvantageEstimator):
    """The discounted sum of the critic's TD errors, whitened. It also gives each sample the critic's target."""

    keys = ("discount", "gae_lambda", "critic")
    needs_critic = True

    def advantages(self, groups: Groups, settings: AlgorithmSettings) -> Advantages:
        advantages = []
        for sample in all_samples(groups):
            values = sample.columns["old_value"].double()
            td_errors = sample.token_rewards - values
            td_errors[:-1] += settings.discount * values[1:]
            advantage = discounted_returns(td_errors, settings.discount * settings.gae_lambda)
            sample.columns["return"] = (advantage + values).float()
            advantages.append(advantage)
        return whitened(groups, advantages)
