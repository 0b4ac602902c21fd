"""The recipe's agent, and what comes of an episode in which it fails."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Protocol

from strop.agents.command import run_command
from strop.agents.function import Function
from strop.agents.gateway.outside import OutsideGateway
from strop.agents.gateway.server import Gateway
from strop.agents.gateway.session import GatewaySession
from strop.agents.policy import AgentFailed, EpisodeOver, Policy
from strop.agents.settings import AgentSettings
from strop.agents.tool_loop import BUILT_IN, tool_loop
from strop.episodes.episode import Episode
from strop.errors import InputError, Outage, RunError

log = logging.getLogger(__name__)

_MAX_PROCESSES = 32
_GRACE_S = 2.0
"""For a process to end by itself, which spares a worker its restart."""


class Agent(Protocol):
    is_apart: bool
    """It runs in another process, where the recipe's tools and user are out of its reach."""

    def running(self) -> contextlib.AbstractAsyncContextManager[None]: ...

    def slot(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Held by an episode from before it takes tools or a place in the sampler."""
        ...

    async def play(self, episode: Episode, policy: Policy) -> None: ...


def find_agent(settings: AgentSettings, answer_field: str = "answer", reports_reward: bool = False) -> Agent:
    if settings.is_built_in:
        return _BuiltIn(settings)
    if settings.use == "outside":
        gateway = OutsideGateway(settings, reports_reward)
        return _Own("outside", settings, gateway, gateway.offer, settings.max_concurrent)
    processes = settings.max_concurrent or _MAX_PROCESSES
    if command := settings.command:
        if not os.path.isdir(folder := settings.folder or "."):
            raise InputError(f"agent.folder: there is no folder {folder}")

        async def run(guest: GatewaySession) -> None:
            await run_command(command, folder, answer_field, guest.episode, guest.policy)

        return _Own(f"`{command}`", settings, Gateway(settings), run, processes)
    function = Function(settings)
    return _Own(
        function.code.name,
        settings,
        Gateway(settings),
        lambda guest: function.run(guest.episode, guest.policy),
        settings.max_concurrent if function.is_async else processes,
        function,
    )


class _BuiltIn:
    is_apart = False
    running = slot = staticmethod(contextlib.nullcontext)

    def __init__(self, settings: AgentSettings) -> None:
        self._shorten, self._above_tokens = BUILT_IN[str(settings.use)], settings.above_tokens

    async def play(self, episode: Episode, policy: Policy) -> None:
        with contextlib.suppress(EpisodeOver):
            await tool_loop(policy, self._shorten, self._above_tokens)


class _Own:
    def __init__(
        self,
        name: str,
        settings: AgentSettings,
        gateway: Gateway,
        run: Callable[[GatewaySession], Awaitable[None]],
        at_once: int | None,
        function: Function | None = None,
    ) -> None:
        self._name, self._settings, self._gateway, self._run, self._function = name, settings, gateway, run, function
        self._slots = asyncio.Semaphore(at_once) if at_once else contextlib.nullcontext()
        self.is_apart = not (function and function.is_async)
        self._limit_s = settings.limit_s if self.is_apart else settings.timeout_s

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._gateway.running(), self._function.running() if self._function else contextlib.nullcontext():
            yield

    def slot(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._slots

    async def play(self, episode: Episode, policy: Policy) -> None:
        error = ""
        with self._gateway.admit(episode, policy) as guest:
            guest.grace_s = _GRACE_S if self.is_apart else 0.0
            try:
                async with policy.clock.running(self._limit_s):
                    await self._run(guest)
            except EpisodeOver:
                pass
            except AgentFailed as failure:
                error = str(failure)
        if guest.failure:
            raise guest.failure
        self._judge(guest, error)

    def _judge(self, guest: GatewaySession, error: str) -> None:
        """An agent that fails because of what the policy wrote has no bug: its episode is graded as it stands."""
        episode, policy, is_late = guest.episode, guest.policy, guest.policy.clock.has_run_out
        if is_late and (self._settings.use == "outside" or episode.is_unplayed):
            raise Outage(f"the agent {self._name} was not heard from in time (`agent.timeout_s`)")
        if guest.refusal:  # an agent may go on without the answer, and tell nobody
            episode.notes["agent_error"] = guest.refusal
        if policy.was_stopped:
            return
        if not (error or is_late or episode.is_unplayed):
            return policy.note_last_calls()
        if episode.is_unplayed or not (is_late or guest.was_let_down or self._settings.on_error == "grade"):
            what = "failed" if error else "returned without calling the policy,"
            cure = "If the model's replies cause this, set `agent.on_error: grade`." * bool(episode.turns)
            lines = f"The agent {self._name} {what} on {episode.origin}{':' if error else '.'}", error
            raise RunError("\n".join(filter(None, [*lines, guest.refusal or cure])))
        episode.notes["agent_error"] = "\n".join(error.splitlines()[-2:])[-1000:] or "it ran past `agent.timeout_s`"
        log.warning(
            "The agent %s has %s. Such episodes are graded as they stand, and counted in `agent/errors`.",
            *(self._name, "run past its timeout_s" if is_late else "failed after a turn"),
        )
