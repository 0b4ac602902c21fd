"""An episode's limits on turns and tokens, with the parameters that it is sampled with."""

import hashlib
from dataclasses import dataclass, replace

from strop.sampling.sampler import SamplingParams


@dataclass(frozen=True)
class EpisodeLimits:
    """How many turns and tokens an episode may have, and how each turn is sampled. Evaluation has its own."""

    params: SamplingParams
    """The sampling parameters of one turn."""
    max_turns: int
    max_context_tokens: int
    """The limit on a turn's context and its sampled tokens together."""
    max_response_tokens: int | None = None
    """The limit on all that follows the prompt, including tool results."""

    @property
    def max_sampled_tokens(self) -> int:
        """The most tokens that an episode can sample on one branch."""
        tokens = min(self.max_turns * self.params.max_tokens, self.max_context_tokens)
        return min(tokens, self.max_response_tokens or tokens)

    def reseeded(self, *parts: object) -> "EpisodeLimits":
        """Return a copy with a seed derived from this one and `parts`, such as the number of a sample or a turn."""
        digest = hashlib.blake2b(repr((self.params.seed, *parts)).encode(), digest_size=8).digest()
        return replace(self, params=replace(self.params, seed=int.from_bytes(digest) >> 1))
