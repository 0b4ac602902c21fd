"""The episode runner: it runs an agent on a task and grades the result. Training, evaluation and serving share it."""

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
from strop.agents.writer import TokenWriter, TurnWriter
from strop.chat.chat import Chat
from strop.data.tasks import Task
from strop.episodes.episode import Episode
from strop.errors import Outage
from strop.rewards.grader import Grader
from strop.sampling.sampler import Generator
from strop.tools.toolbox import Toolbox
from strop.workers.tasks import all_entered, together


class GroupRunner(Protocol):
    """Rolls out and grades groups of episodes. It is a `Runner`, or stands for runners on other machines."""

    def workers(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Keep the workers and services of the agent, the tools, the rewards and the simulated user alive."""
        ...

    async def group(
        self, sampler: Generator, task: Task, samples: int, rules: Rules, done: Callable[[], Any] = bool
    ) -> list[Episode]:
        """Return `samples` graded episodes of one task. `done` is called once for each episode that has ended."""
        ...


def begun(task: Task) -> Episode:
    """Return a new episode of the task, which has its prompt and no turns yet."""
    return Episode(copy.deepcopy(task.row), list(task.prompt), origin=task.origin)


@dataclass(frozen=True)
class Runner:
    """Rolls out and grades episodes in this process, each in a coroutine of its own. It is a `GroupRunner`."""

    agent: Agent
    chat: Chat
    toolbox: Toolbox
    grader: Grader
    user: User | None = None

    def workers(self) -> contextlib.AbstractAsyncContextManager[None]:
        return all_entered(part.running() for part in (self.agent, self.toolbox, self.grader, self.user) if part)

    async def group(
        self, sampler: Generator | Endpoint, task: Task, samples: int, rules: Rules, done: Callable[[], Any] = bool
    ) -> list[Episode]:
        async def roll_out(index: int) -> Episode:
            episode = begun(task)
            await self.play(sampler, episode, task, rules.reseeded(index))
            await self.grader.grade_episode(episode)
            done()
            return episode

        episodes = await together(map(roll_out, range(samples)))
        await self.grader.grade_group(episodes)
        return episodes

    async def play(self, sampler: Generator | Endpoint, episode: Episode, task: Task, rules: Rules) -> None:
        """Have the agent play a new episode, without grading it. An outage is recorded in it, and not raised."""
        tool_names = self.toolbox.chosen(task.tools)
        async with self.agent.slot(), self._writer(sampler, episode, rules) as writer:
            started = time.monotonic()
            try:
                async with self.toolbox.open(episode, tool_names) as tools:
                    schemas = self.toolbox.schemas(tool_names)
                    await self.agent.play(episode, Policy(episode, self.chat, writer, tools, schemas, rules, self.user))
            except Outage as outage:
                episode.mark_outage(str(outage))
            episode.seconds = time.monotonic() - started
        # An agent that catches every exception must not turn an outage into a score.
        tools_down = (call.tool for call in episode.calls if call.status == "outage")
        cause = episode.notes.get("outage") or next(tools_down, None)
        if cause:
            episode.mark_outage(cause)

    @contextlib.asynccontextmanager
    async def _writer(self, sampler: Generator | Endpoint, episode: Episode, rules: Rules) -> AsyncIterator[TurnWriter]:
        if isinstance(sampler, Endpoint):
            async with sampler.writer(episode, self.chat) as writer:
                yield writer
        else:
            with sampler.session(rules.most_sampled) as generate:
                yield TokenWriter(episode, self.chat, generate)
