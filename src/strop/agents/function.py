"""Runs the user's function as an agent: in the event loop if it is async, and else in a worker."""

import asyncio
import contextlib
import copy
import inspect
import logging
import sys
import threading
import traceback
from collections.abc import AsyncIterator
from types import SimpleNamespace

from strop.agents.policy import AgentFailed, EpisodeOver, Policy
from strop.agents.settings import AgentSettings
from strop.agents.tool_loop import BUILT_IN
from strop.episodes.episode import Episode
from strop.errors import InputError, Outage, RunError
from strop.workers.code import find, is_async, user_traceback
from strop.workers.host import Job, is_outage
from strop.workers.pool import CodeSettings, Pool

log = logging.getLogger(__name__)

_BLOCKED_S = 15.0
_NO_LIMIT_S = 1e9
"""For a worker's call. The episode's clock ends it."""


class Function:
    def __init__(self, settings: AgentSettings) -> None:
        self.code = code = find(settings.use, "agent", [*BUILT_IN, "command", "outside"])
        try:
            inspect.signature(code.load()).bind("task", "policy")
        except TypeError:
            raise InputError(f"agent: it must be written `async def {code.name}(task, policy)`, or `def`") from None
        self.is_async = is_async(code.load())
        if self.is_async and settings.in_process:
            raise InputError("agent: `in_process` has no effect on an async function")
        limits = CodeSettings(
            use=code.name, timeout_s=_NO_LIMIT_S, max_concurrent=2**31, in_process=settings.in_process
        )
        self._pool = Pool(code, limits, is_async=False, keeps_state=False, main_thread=False, imports=[])

    def running(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._watching_the_loop() if self.is_async else self._pool.running()

    async def run(self, episode: Episode, policy: Policy) -> None:
        await (self._run_here if self.is_async else self._run_in_a_worker)(episode, policy)

    async def _run_here(self, episode: Episode, policy: Policy) -> None:
        try:
            await self.code.load()(copy.deepcopy(episode.task), policy)
        except (Outage, RunError):
            raise
        except (Exception, BaseExceptionGroup) as error:
            if isinstance(error, BaseExceptionGroup) and not error.split(EpisodeOver)[1]:
                return
            if is_outage(error):
                raise Outage(f"{self.code.name}: {error}") from None
            raise AgentFailed(user_traceback(error)) from None

    async def _run_in_a_worker(self, episode: Episode, policy: Policy) -> None:
        handle = SimpleNamespace(**{name: getattr(policy, name) for name in ("prompt", "base_url", "api_key")})
        outcome = await self._pool.call(Job(None, copy.deepcopy((episode.task, handle)), finish=callable))
        if outcome.status == "outage":
            raise Outage(f"{self.code.name}: {outcome.cause}")
        if outcome.status != "ok":
            raise AgentFailed(outcome.traceback or outcome.cause)

    @contextlib.asynccontextmanager
    async def _watching_the_loop(self) -> AsyncIterator[None]:
        """A synchronous client in an async agent waits for the gateway, which waits for it. Only a thread can tell."""
        loop, thread, done = asyncio.get_running_loop(), threading.get_ident(), threading.Event()

        def watch() -> None:
            while not done.wait(_BLOCKED_S / 3):
                loop.call_soon_threadsafe((turned := threading.Event()).set)
                if not turned.wait(_BLOCKED_S) and not done.is_set():
                    stack = traceback.walk_stack(sys._current_frames()[thread])
                    if any(frame.f_code is Function._run_here.__code__ for frame, _ in stack):
                        return log.warning(
                            "The agent %s has blocked the event loop for %g s, and nothing else can run. An "
                            "`async def` needs an async client, such as AsyncOpenAI. For OpenAI, write a plain `def`.",
                            *(self.code.name, _BLOCKED_S),
                        )

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()
