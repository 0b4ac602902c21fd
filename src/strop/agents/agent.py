"""Makes the agent that a recipe names, and decides what becomes of an episode in which that agent fails."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Protocol

from strop.agents.command import run_command
from strop.agents.function import AgentFunction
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
"""How long a process has to end by itself once its episode is over, which spares a worker its restart."""


class Agent(Protocol):
    """The control flow of an episode: it decides which messages the policy sees, and when tools run."""

    runs_in_another_process: bool
    """Whether it runs in another process, where the recipe's tools and simulated user are out of its reach."""

    def running(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Keep its gateway and workers alive."""
        ...

    def slot(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Enforce `agent.max_concurrent`. An episode enters this before it takes tools or a place in the sampler."""
        ...

    async def play(self, episode: Episode, policy: Policy) -> None:
        """Play one episode to its end. An Outage is that episode's alone, and a RunError stops the run."""
        ...


def find_agent(settings: AgentSettings, answer_field: str = "answer", reports_reward: bool = False) -> Agent:
    """Return the agent that the settings name.

    `answer_field` is kept from a command. `reports_reward` says that the agent gives each episode's reward.
    """
    if settings.is_built_in:
        return _BuiltInAgent(settings)
    if settings.use == "outside":
        gateway = OutsideGateway(settings, reports_reward)
        return _CustomAgent("outside", settings, gateway, gateway.offer, settings.max_concurrent)
    if settings.command:
        return _command_agent(settings.command, settings, answer_field)
    return _function_agent(settings, reports_reward)


def _command_agent(command: str, settings: AgentSettings, answer_field: str) -> Agent:
    folder = settings.folder or "."
    if not os.path.isdir(folder):
        raise InputError(f"agent.folder: there is no folder {folder}")

    async def run(session: GatewaySession) -> None:
        await run_command(command, folder, answer_field, session.episode, session.policy)

    return _CustomAgent(f"`{command}`", settings, Gateway(settings), run, settings.max_concurrent or _MAX_PROCESSES)


def _function_agent(settings: AgentSettings, reports_reward: bool) -> Agent:
    function = AgentFunction(settings, reports_reward)
    max_concurrent = settings.max_concurrent
    if not max_concurrent and not function.is_async:
        max_concurrent = _MAX_PROCESSES

    async def run(session: GatewaySession) -> None:
        await function.run(session.episode, session.policy)

    return _CustomAgent(function.code.name, settings, Gateway(settings), run, max_concurrent, function)


class _BuiltInAgent:
    """The tool loop, with or without a way to shorten its history. It needs no gateway."""

    runs_in_another_process = False
    running = slot = staticmethod(contextlib.nullcontext)

    def __init__(self, settings: AgentSettings) -> None:
        self._shorten = BUILT_IN[str(settings.use)]
        self._above_tokens = settings.above_tokens

    async def play(self, episode: Episode, policy: Policy) -> None:
        with contextlib.suppress(EpisodeOver):
            await tool_loop(policy, self._shorten, self._above_tokens)


class _CustomAgent:
    """The user's agent, be it a function, a command or an outside process, with its gateway and its time limit."""

    def __init__(
        self,
        name: str,
        settings: AgentSettings,
        gateway: Gateway,
        run: Callable[[GatewaySession], Awaitable[None]],
        max_concurrent: int | None,
        function: AgentFunction | None = None,
    ) -> None:
        self._name = name
        self._settings = settings
        self._gateway = gateway
        self._run = run
        self._function = function
        self._slots = asyncio.Semaphore(max_concurrent) if max_concurrent else contextlib.nullcontext()
        self.runs_in_another_process = not (function and function.is_async)
        self._timeout_s = settings.process_timeout_s if self.runs_in_another_process else settings.timeout_s

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._gateway.running(), self._function.running() if self._function else contextlib.nullcontext():
            yield

    def slot(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._slots

    async def play(self, episode: Episode, policy: Policy) -> None:
        error = ""
        with self._gateway.session(episode, policy) as session:
            session.grace_s = _GRACE_S if self.runs_in_another_process else 0.0
            try:
                async with policy.timer.running(self._timeout_s):
                    await self._run(session)
            except EpisodeOver:
                pass
            except AgentFailed as failure:
                error = str(failure)
        if session.failure:
            raise session.failure
        self._conclude(session, error)

    def _conclude(self, session: GatewaySession, error: str) -> None:
        """Raise an Outage or a RunError, or else leave the episode to be graded as it stands.

        An agent that fails because of what the policy wrote has no bug, and must not stop the run.
        """
        episode, policy = session.episode, session.policy
        timed_out = policy.timer.has_expired
        if timed_out and (self._settings.use == "outside" or episode.is_unplayed):
            raise Outage(f"the agent {self._name} was not heard from in time (`agent.timeout_s`)")
        if session.last_refusal:  # an agent may go on without the answer, and tell nobody
            episode.notes["agent_error"] = session.last_refusal
        if policy.was_stopped:
            return
        if not (error or timed_out or episode.is_unplayed):
            policy.record_pending_calls()
            return
        is_gradable = timed_out or session.policy_is_at_fault or self._settings.on_error == "grade"
        if episode.is_unplayed or not is_gradable:
            raise RunError(self._failure_message(session, error))
        last_lines = "\n".join(error.splitlines()[-2:])
        episode.notes["agent_error"] = last_lines[-1000:] or "it ran past `agent.timeout_s`"
        log.warning(
            "The agent %s has %s. Such episodes are graded as they stand, and counted in `agent/errors`.",
            self._name,
            "run past its timeout_s" if timed_out else "failed after a turn",
        )

    def _failure_message(self, session: GatewaySession, error: str) -> str:
        origin = session.episode.origin
        if error:
            lines = [f"The agent {self._name} failed on {origin}:", error]
        else:
            lines = [f"The agent {self._name} returned without calling the policy, on {origin}."]
        if session.last_refusal:
            lines.append(session.last_refusal)
        elif session.episode.turns:
            lines.append("If the model's replies cause this, set `agent.on_error: grade`.")
        return "\n".join(lines)
