"""An episode's limits: on its turns and tokens, and on the time that its agent takes."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace

from strop.sampling.sampler import SamplingParams


@dataclass(frozen=True)
class Rules:
    """How the turns of an episode are sampled, and how many."""

    params: SamplingParams
    max_turns: int
    max_context_tokens: int
    max_response_tokens: int | None = None

    @property
    def most_sampled(self) -> int:
        return min(self.max_turns * self.params.max_tokens, self.max_context_tokens, self.max_response_tokens or 2**63)

    def reseeded(self, *parts: object) -> "Rules":
        digest = hashlib.blake2b(repr((self.params.seed, *parts)).encode(), digest_size=8).digest()
        return replace(self, params=replace(self.params, seed=int.from_bytes(digest) >> 1))


class Clock:
    """Times an agent from one turn to the next. Waiting for the model is not its time."""

    def __init__(self) -> None:
        self._deadline: asyncio.Timeout | None = None
        self._limit_s: float | None = None
        self._pauses = 0
        self._is_final = False
        self.has_run_out = False

    @contextlib.asynccontextmanager
    async def running(self, limit_s: float | None) -> AsyncIterator[None]:
        """Cancels what is inside when time runs out."""
        self._deadline = deadline = asyncio.timeout(limit_s)
        self._limit_s = limit_s
        try:
            async with deadline:
                yield
        except Exception:
            if not deadline.expired():
                raise
        finally:
            self._deadline, self.has_run_out = None, deadline.expired()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        self._set(None)
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._set(self._limit_s)

    def end_in(self, seconds: float) -> None:
        """Whatever the agent does meanwhile."""
        self._set(seconds)
        self._is_final = True

    def _set(self, seconds: float | None) -> None:
        if self._deadline and not self._is_final and not self._deadline.expired():
            self._deadline.reschedule(None if seconds is None else asyncio.get_running_loop().time() + seconds)
