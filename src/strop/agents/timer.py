"""Enforces `agent.timeout_s`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator


class AgentTimer:
    """Limits the time that an agent takes between two turns. Waiting for the model or the tools does not count."""

    def __init__(self) -> None:
        self._deadline: asyncio.Timeout | None = None
        self._timeout_s: float | None = None
        self._pauses = 0
        self._is_final = False
        self.has_expired = False
        """Whether time ran out. It is set when `running` ends."""

    @contextlib.asynccontextmanager
    async def running(self, timeout_s: float | None) -> AsyncIterator[None]:
        """Cancel the block when time runs out. That raises nothing, and sets `has_expired`."""
        deadline = asyncio.timeout(timeout_s)
        self._deadline = deadline
        self._timeout_s = timeout_s
        try:
            async with deadline:
                yield
        except Exception:
            if not deadline.expired():
                raise
        finally:
            self._deadline = None
            self.has_expired = deadline.expired()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the timer. Pauses may overlap, and after the last one the agent has its whole time again."""
        self._pauses += 1
        self._reschedule(None)
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._reschedule(self._timeout_s)

    def expire_in(self, seconds: float) -> None:
        """Set a last deadline, which no later pause moves."""
        self._reschedule(seconds)
        self._is_final = True

    def _reschedule(self, seconds: float | None) -> None:
        if self._deadline and not self._is_final and not self._deadline.expired():
            self._deadline.reschedule(None if seconds is None else asyncio.get_running_loop().time() + seconds)
