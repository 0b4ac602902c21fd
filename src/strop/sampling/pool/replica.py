"""One member of a pool of samplers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from strop.sampling.sampler import Generation, SamplingParams, Scores, Usage


@dataclass(frozen=True)
class ReplicaSession:
    """An episode's time on one replica, which can then keep room in its KV cache for all of its turns."""

    key: str
    most_sampled: int


class Replica(Protocol):
    """Any of its methods raises an Outage once it is lost."""

    name: str
    shares_device: bool
    """With a learner, so that it has to rest while that trains."""

    async def generate(
        self, ids: Sequence[int], params: SamplingParams, stay: ReplicaSession | None = None
    ) -> Generation:
        """It may stop short, even at no token. It then says `length`."""
        ...

    async def end_stay(self, stay: ReplicaSession) -> None: ...

    async def score(self, ids: Sequence[int], start: int = 1, top_k: int = 0) -> Scores: ...

    async def release(self, until_update: bool = False) -> Usage: ...

    async def check(self) -> None: ...

    async def aclose(self) -> None: ...
