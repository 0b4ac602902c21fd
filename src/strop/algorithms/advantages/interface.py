"""The advantage estimator interface: what an estimator computes, and how it declares what it needs of a run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from strop.algorithms.sample import Groups

if TYPE_CHECKING:
    from torch import Tensor

    from strop.algorithms.settings import AlgorithmSettings

Advantages = Sequence["float | Tensor"]
"""One entry for each episode, group after group: a number for all of its tokens, or a tensor of shape [tokens]."""

GREEDY_PART = "remax/greedy"
"""The reward part in which an episode carries the reward of its task's greedy episode."""


class AdvantageEstimator(ABC):
    """Turns a step's rewards into advantages. A new one is a subclass, listed in `advantages/__init__.py`.

    The class attributes declare what it needs. From them strop refuses recipes that cannot work, loads other models
    and plans their memory, so no other code has to know of the estimator.

    Checking a recipe imports every estimator's module. So import torch inside the methods that call it, and `Tensor`
    and `AlgorithmSettings` only under `TYPE_CHECKING`.
    """

    keys: ClassVar[tuple[str, ...]] = ()
    """The keys of `algorithm` that it reads. Such a key is refused with every estimator that does not list it."""
    needs_reward: ClassVar[bool] = True
    """Whether it reads rewards. If not, the recipe may have none."""
    needs_group: ClassVar[bool] = False
    """Whether it compares the episodes of one task, so that a group must have at least two."""
    needs_critic: ClassVar[bool] = False
    """Whether it reads a critic's values, in the column `old_value`. It must then write the column `return`, which is
    what the critic learns."""
    needs_greedy_baseline: ClassVar[bool] = False
    """Whether each task is also played once greedily. That reward is in `episode.reward_parts[GREEDY_PART]`."""
    needs_old_logprobs: ClassVar[bool] = False
    """Whether the policy makes a forward pass first. It gives the columns `old_logprob`, `collision` (the sum of the
    squared probabilities of all tokens) and, with importance sampling, `importance`."""
    on_policy_because: ClassVar[str | None] = None
    """If it cannot use stale tokens, the reason, as the words that follow its name in the error message."""

    @classmethod  # noqa: B027
    def check(cls, settings: AlgorithmSettings, given: set[str]) -> None:
        """Raise a ValueError if it cannot work with these settings, of which the recipe has set the `given` keys."""

    @abstractmethod
    def advantages(self, groups: Groups, settings: AlgorithmSettings) -> Advantages:
        """Return the advantages of a whole step. Outages have been left out, so a group may have a single episode."""
