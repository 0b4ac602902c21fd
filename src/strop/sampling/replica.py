"""One member of a pool of samplers, and how new weights get to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from strop.sampling.sampler import Generation, Params, Scores, Usage


@dataclass(frozen=True)
class Stay:
    """An episode's time on one replica, which can then keep room in its KV cache for all of its turns."""

    key: str
    most_sampled: int


class Replica(Protocol):
    """Any of its methods raises an Outage once it is lost."""

    name: str
    shares_device: bool
    """With a learner, so that it has to rest while that trains."""

    async def generate(self, ids: Sequence[int], params: Params, stay: Stay | None = None) -> Generation:
        """It may stop short, even at no token. It then says `length`."""
        ...

    async def end_stay(self, stay: Stay) -> None: ...

    async def score(self, ids: Sequence[int], start: int = 1, top_k: int = 0) -> Scores: ...

    async def release(self, until_update: bool = False) -> Usage: ...

    async def check(self) -> None: ...

    async def aclose(self) -> None: ...


class Courier(Protocol):
    async def prepare(self, weights: Any, version: int) -> None:
        """Once for each version, before any replica is started or brought up to it."""
        ...

    async def deliver(self, replicas: Sequence[Any], weights: Any, version: int) -> dict[str, str]:
        """Returns those that were lost on the way, by name, with the cause."""
        ...
