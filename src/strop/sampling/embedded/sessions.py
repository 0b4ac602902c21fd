"""The sessions that episodes in other processes hold on an embedded sampler."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from strop.sampling.pool.replica import ReplicaSession
from strop.sampling.sampler import Generate, Generation, Generator, SamplingParams


@dataclass
class _Session:
    generate: Generate
    stack: contextlib.ExitStack
    requests: set[asyncio.Future[Generation]] = field(default_factory=set)
    expiry: asyncio.TimerHandle | None = None


class ReplicaSessions:
    """An episode has one session for all of its turns, so admission works as it does on one device."""

    def __init__(self, sampler: Generator, idle_s: float) -> None:
        """A session ends after `idle_s` without a request, since the episode's process may have died."""
        self._sampler, self._idle_s = sampler, idle_s
        self._sessions: dict[ReplicaSession, _Session] = {}

    async def generate(self, ids: Sequence[int], params: SamplingParams, stay: ReplicaSession) -> Generation:
        if stay not in self._sessions:
            stack = contextlib.ExitStack()
            self._sessions[stay] = _Session(stack.enter_context(self._sampler.session(stay.most_sampled)), stack)
        session = self._sessions[stay]
        if session.expiry:
            session.expiry.cancel()
        session.requests.add(request := asyncio.ensure_future(session.generate(ids, params)))
        try:
            await asyncio.wait([request])
        finally:
            request.cancel()
            session.requests.remove(request)
            if not session.requests and stay in self._sessions:
                session.expiry = asyncio.get_running_loop().call_later(self._idle_s, self.end, stay)
        return Generation((), (), (), "length") if request.cancelled() else request.result()

    def end(self, stay: ReplicaSession) -> None:
        """Nobody waits for its requests any more."""
        if session := self._sessions.pop(stay, None):
            for pending in filter(None, [session.expiry, *session.requests]):
                pending.cancel()
            session.stack.close()
