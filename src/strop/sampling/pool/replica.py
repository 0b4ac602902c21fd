"""The interface of one member of a pool of samplers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from strop.sampling.sampler import Generation, SamplingParams, Scores, Usage


@dataclass(frozen=True)
class ReplicaSession:
    """Identifies an episode to one replica, which can then keep room in its KV cache for all of its turns."""

    key: str
    max_sampled_tokens: int
    """The most tokens that the episode may sample in all."""


class Replica(Protocol):
    """One copy of the model that samples: an embedded sampler or a server.

    Its methods raise an Outage once it is lost.
    """

    name: str
    shares_device: bool
    """Whether it is on a learner's device, and so cannot sample while that trains."""

    async def generate(
        self, ids: Sequence[int], params: SamplingParams, session: ReplicaSession | None = None
    ) -> Generation:
        """Sample a continuation. It may stop short, even with no token, and its `ended_by` is then `length`."""
        ...

    async def end_session(self, session: ReplicaSession) -> None:
        """Free the room that it keeps for this session."""
        ...

    async def score(self, ids: Sequence[int], start: int = 1, top_k: int = 0) -> Scores:
        """As `Sampler.score`."""
        ...

    async def release(self, until_weight_sync: bool = False) -> Usage:
        """As `Sampler.release`."""
        ...

    async def check(self) -> None:
        """Raise an Outage unless it is healthy."""
        ...

    async def aclose(self) -> None:
        """Shut it down, or disconnect from a server that strop did not start."""
        ...
