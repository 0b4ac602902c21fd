"""The advantage estimator of ReMax, whose baseline is the reward that greedy decoding gets on the same task."""

from __future__ import annotations

from typing import TYPE_CHECKING

from strop.algorithms.advantages.common import all_samples, discounted_returns
from strop.algorithms.advantages.interface import GREEDY_PART, AdvantageEstimator, Advantages
from strop.algorithms.sample import Groups

if TYPE_CHECKING:
    from strop.algorithms.settings import AlgorithmSettings


class ReMax(AdvantageEstimator):
    """Each token's return, minus the reward of one more episode of its task, which is decoded greedily."""

    needs_greedy_baseline = True
    on_policy_because = "compares samples with a greedy episode of the same weights"

    def advantages(self, groups: Groups, settings: AlgorithmSettings) -> Advantages:
        return [
            discounted_returns(sample.token_rewards, discount=1.0) - sample.episode.reward_parts[GREEDY_PART]
            for sample in all_samples(groups)
        ]
