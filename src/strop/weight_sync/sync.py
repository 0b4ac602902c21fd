"""One run's weight sync: a transport, and the check that what it delivered has taken effect."""

from collections.abc import Sequence
from typing import Any

from strop.weight_sync.interface import WeightTransport
from strop.weight_sync.verification import ScoreTokens, Verifier


class WeightSync:
    """Brings replicas to the learner's weights. A pool drives it, since only the pool knows who joins and leaves."""

    def __init__(self, transport: WeightTransport[Any], verifier: Verifier) -> None:
        self._transport = transport
        self._verifier = verifier

    async def prepare(self, version: int) -> None:
        """Take the learner's present weights as this version. They must not change until it is delivered."""
        await self._transport.prepare(version)
        await self._verifier.expect()

    async def deliver(self, replicas: Sequence[Any], version: int) -> dict[str, str]:
        """Send the version, and return the names of the replicas that were lost on the way, with the cause."""
        return await self._transport.deliver(replicas, version)

    async def verify(self, score: ScoreTokens) -> str | None:
        """Return why the replica that scores in this way does not have the version, or None if it does."""
        return await self._verifier.problem(score)
