"""The advantage estimators of REINFORCE++, which normalize over the whole step instead of within a group."""

from __future__ import annotations

from typing import TYPE_CHECKING

from strop.algorithms.advantages.common import all_samples, discounted_returns, whitened
from strop.algorithms.advantages.group_relative import DrGRPO
from strop.algorithms.advantages.interface import AdvantageEstimator, Advantages
from strop.algorithms.sample import Groups

if TYPE_CHECKING:
    from strop.algorithms.settings import AlgorithmSettings


class ReinforcePP(AdvantageEstimator):
    """Each token's discounted return, whitened."""

    keys = ("discount",)

    def advantages(self, groups: Groups, settings: AlgorithmSettings) -> Advantages:
        returns = [discounted_returns(sample.token_rewards, settings.discount) for sample in all_samples(groups)]
        return whitened(groups, returns)


class ReinforcePPBaseline(AdvantageEstimator):
    """The reward minus its group's mean, whitened."""

    needs_group = True

    def advantages(self, groups: Groups, settings: AlgorithmSettings) -> Advantages:
        return whitened(groups, DrGRPO().advantages(groups, settings))
