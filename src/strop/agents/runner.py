"""Runs an agent on a task and grades the result. Training, evaluation and serving share it."""

import contextlib
import copy
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from strop.agents.agent import Agent
from strop.agents.endpoint import Endpoint
from strop.agents.policy import Policy
from strop.agents.rules import Rules
from strop.agents.user import User
from strop.agents.writer import TokenWriter, Writer
from strop.chat.chat import Chat
from strop.data.tasks import Task
from strop.episodes.episode import Episode
from strop.errors import Outage
from strop.rewards.grader import Grader
from strop.sampling.sampler import Generator
from strop.tools.toolbox import Toolbox
from strop.workers.tasks import all_entered, together


class GroupRunner(Protocol):
    """A runner, here or on other machines."""

    def workers(self) -> contextlib.AbstractAsyncContextManager[None]: ...

    async def group(
        self, sampler: Generator, task: Task, samples: int, rules: Rules, done: Callable[[], Any] = bool
    ) -> list[Episode]: ...


def begun(task: Task) -> Episode:
    return Episode(copy.deepcopy(task.row), list(task.prompt), origin=task.origin)


@dataclass(frozen=True)
class Runner:
    agent: Agent
    chat: Chat
    toolbox: Toolbox
    grader: Grader
    user: User | None = None

    def workers(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Keeps the workers and services of the agent, tools, rewards and the simulated user alive."""
        return all_entered(each.running() for each in (self.agent, self.toolbox, self.grader, self.user) if each)

    async def group(
        self, sampler: Generator | Endpoint, task: Task, samples: int, rules: Rules, done: Callable[[], Any] = bool
    ) -> list[Episode]:
        """`samples` episodes of one task, each in a coroutine of its own. `done` is called as each one ends."""

        async def sample(index: int) -> Episode:
            await self.play(sampler, episode := begun(task), task, rules.reseeded(index))
            await self.grader.grade_episode(episode)
            done()
            return episode

        episodes = await together(map(sample, range(samples)))
        await self.grader.grade_group(episodes)
        return episodes

    async def play(self, sampler: Generator | Endpoint, episode: Episode, task: Task, rules: Rules) -> None:
        names = self.toolbox.chosen(task.tools)
        async with self.agent.slot(), self._writer(sampler, episode, rules) as writer:
            started = time.monotonic()
            try:
                async with self.toolbox.open(episode, names) as tools:
                    policy = Policy(episode, self.chat, writer, tools, self.toolbox.schemas(names), rules, self.user)
                    await self.agent.play(episode, policy)
            except Outage as outage:
                episode.mark_outage(str(outage))
            episode.seconds = time.monotonic() - started
        # An agent that catches every exception must not turn an outage into a score.
        down = (call.tool for call in episode.calls if call.status == "outage")
        if cause := episode.notes.get("outage") or next(down, None):
            episode.mark_outage(cause)

    @contextlib.asynccontextmanager
    async def _writer(self, sampler: Generator | Endpoint, episode: Episode, rules: Rules) -> AsyncIterator[Writer]:
        if isinstance(sampler, Endpoint):
            async with sampler.writer(episode, self.chat) as writer:
                yield writer
        else:
            with sampler.session(rules.most_sampled) as generate:
                yield TokenWriter(episode, self.chat, generate)
