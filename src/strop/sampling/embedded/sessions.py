"""The sessions that episodes in other processes hold on an embedded sampler."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from strop.sampling.pool.replica import ReplicaSession
from strop.sampling.sampler import Generate, Generation, Generator, SamplingParams


@dataclass
class _OpenSession:
    generate: Generate
    stack: contextlib.ExitStack
    requests: set[asyncio.Future[Generation]] = field(default_factory=set)
    expiry: asyncio.TimerHandle | None = None


class ReplicaSessions:
    """Keeps one sampler session for all of a remote episode's turns, so that admission works as on one device."""

    def __init__(self, sampler: Generator, idle_s: float) -> None:
        """A session ends after `idle_s` without a request, since the episode's process may have died."""
        self._sampler = sampler
        self._idle_s = idle_s
        self._open: dict[ReplicaSession, _OpenSession] = {}

    async def generate(self, ids: Sequence[int], params: SamplingParams, session: ReplicaSession) -> Generation:
        """Sample in this session, opening it if need be. If it is ended meanwhile, the result has no tokens."""
        if session not in self._open:
            stack = contextlib.ExitStack()
            generate = stack.enter_context(self._sampler.session(session.max_sampled_tokens))
            self._open[session] = _OpenSession(generate, stack)
        opened = self._open[session]
        if opened.expiry:
            opened.expiry.cancel()
        request = asyncio.ensure_future(opened.generate(ids, params))
        opened.requests.add(request)
        try:
            await asyncio.wait([request])
        finally:
            request.cancel()
            opened.requests.remove(request)
            if not opened.requests and session in self._open:
                opened.expiry = asyncio.get_running_loop().call_later(self._idle_s, self.end, session)
        return Generation((), (), (), "length") if request.cancelled() else request.result()

    def end(self, session: ReplicaSession) -> None:
        """Close the session and cancel its requests, for which nobody waits any more."""
        opened = self._open.pop(session, None)
        if not opened:
            return
        if opened.expiry:
            opened.expiry.cancel()
        for request in opened.requests:
            request.cancel()
        opened.stack.close()
