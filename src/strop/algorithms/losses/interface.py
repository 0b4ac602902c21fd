"""The policy loss interface: what a loss computes, and what it declares about itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

from strop.algorithms.sample import Tokens

if TYPE_CHECKING:
    from torch import Tensor

    from strop.algorithms.settings import Aggregation, AlgorithmSettings


class PolicyLoss(ABC):
    """Gives each token its policy loss. A new one is a subclass, listed in `losses/__init__.py`.

    A loss sees any few tokens at a time, and no gradient may depend on how a batch is split. So one that needs to know
    something of whole episodes, or of the whole update, is a `LossWithStatistics`.

    Checking a recipe imports every loss's module. So import torch inside the methods that call it, and `Tensor` and
    `AlgorithmSettings` only under `TYPE_CHECKING`.
    """

    keys: ClassVar[tuple[str, ...]] = ()
    """The keys of `algorithm` that it reads. Such a key is refused with every loss that does not list it."""
    default_aggregation: ClassVar[Aggregation] = "token_mean"
    """How its tokens' losses are added up, unless the recipe sets `aggregation`."""
    has_ratio: ClassVar[bool] = True
    """Whether it reads `old_logprob`, through which `importance_sampling: bypass` works."""
    needs_all_episodes: ClassVar[bool] = False
    """Whether episodes whose advantages are all zero matter to it. If not, the learner can skip them."""

    @abstractmethod
    def per_token(self, tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
        """Return each token's loss, from the columns `advantage`, `logprob` (with a gradient) and `old_logprob`."""


class LossWithStatistics(PolicyLoss):
    """A policy loss that also reads statistics of whole episodes or of the whole update, worked out beforehand."""

    @abstractmethod
    def statistics(self, tokens: Tokens, settings: AlgorithmSettings) -> dict[str, Tensor]:
        """Return more columns for `per_token`, from all tokens of an update. Their column `episode` numbers them."""
