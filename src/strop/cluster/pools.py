"""Agents, tools and rewards in workers of their own. One that is lost leaves its work to the others."""

import contextlib
import logging
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import ray

from strop.agents.rules import Rules
from strop.agents.runner import Runner
from strop.cluster.worker import RayHandle
from strop.data.tasks import Task
from strop.episodes.episode import Episode
from strop.errors import LearnerLost, Outage, RunError
from strop.rewards.grader import Grader
from strop.sampling.replica import Replica
from strop.sampling.routing import Router
from strop.sampling.sampler import Generator
from strop.tools.result import Observation
from strop.tools.toolbox import Request, Toolbox, Tools
from strop.workers.tasks import to_the_end, together

log = logging.getLogger(__name__)

PART = "pool"


class _Hosts:
    def __init__(self, role: str, workers: Sequence[RayHandle]) -> None:
        self._role, self._load = role, Counter[str]()
        self.alive = {worker.name: worker for worker in workers}

    @contextlib.asynccontextmanager
    async def least_busy(self) -> AsyncIterator[RayHandle]:
        if not self.alive:
            raise RunError(f"cluster: all workers for {self._role} have been lost.")
        worker = self.alive[min(self.alive, key=self._load.__getitem__)]
        self._load[worker.name] += 1
        try:
            yield worker
        except Outage:
            await self._drop_if_dead(worker)
            raise
        finally:
            self._load[worker.name] -= 1

    async def _drop_if_dead(self, worker: RayHandle) -> None:
        try:
            await worker.check()
        except Outage as outage:
            if self.alive.pop(worker.name, None):
                log.warning("A worker for %s was lost: %s", self._role, outage)


class Host:
    """In the worker. What it has started ends with the process."""

    def __init__(self, runner: Runner, patience_s: float) -> None:
        self._runner, self._stack = runner, contextlib.AsyncExitStack()
        self._router = Router(runner.chat.codec.decode, patience_s)
        self._open: dict[str, tuple[Episode, Tools, contextlib.AsyncExitStack]] = {}

    async def start(self, role: str) -> None:
        runner = self._runner
        starts = {"agents": runner.workers, "tools": runner.toolbox.running, "rewards": runner.grader.running}
        await self._stack.enter_async_context(starts[role]())

    async def set_members(self, replicas: Sequence[Replica], resting: set[str], failure: RunError | None) -> None:
        self._router.set_members(replicas, resting, failure)

    async def group(self, task: Task, samples: int, rules: Rules) -> tuple[list[Episode], Any]:
        """The episodes, with each segment's place in place of its ids, and all ids end to end."""
        episodes, ids = await self._runner.group(self._router, task, samples, rules), list[int]()
        for episode in episodes:
            for index, segment in enumerate(episode.segments):
                place: Any = range(len(ids), len(ids) + len(segment.ids))
                ids += segment.ids
                episode.segments[index] = replace(segment, ids=place)
        return episodes, np.array(ids, dtype=np.int32)

    async def open(self, id: str, episode: Episode, names: Sequence[str]) -> None:
        stack = contextlib.AsyncExitStack()
        self._open[id] = episode, await stack.enter_async_context(self._runner.toolbox.open(episode, names)), stack

    async def run(self, id: str, name: str, arguments: dict[str, Any]) -> Observation:
        return (await self._open[id][1].run([Request(name, arguments)]))[0]

    async def close(self, id: str) -> dict[str, str]:
        episode, _, stack = self._open.pop(id)
        await stack.aclose()
        return episode.notes

    async def grade(self, episodes: list[Episode], is_group: bool) -> list[Episode]:
        grader = self._runner.grader
        await (grader.grade_group(episodes) if is_group else grader.grade_episode(episodes[0]))
        return [replace(episode, segments=[]) for episode in episodes]


class Stored(Sequence[int]):
    """A segment's ids, which stay in the object store until a process reads them. Its length is known everywhere."""

    def __init__(self, key: Any, place: range) -> None:
        self._key, self._place = key, place

    def __len__(self) -> int:
        return len(self._place)

    def __iter__(self) -> Iterator[int]:
        try:
            yield from ray.get(self._key)[self._place.start : self._place.stop].tolist()
        except ray.exceptions.RayError as error:  # with its machine. The step can be played again from a checkpoint
            raise LearnerLost(f"An episode's tokens were lost ({type(error).__name__}).") from None

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


class HostedRunner:
    def __init__(self, workers: Sequence[RayHandle]) -> None:
        self._hosts = _Hosts("agents", workers)

    def workers(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    async def set_members(self, *members: Any) -> None:
        async def tell(worker: RayHandle) -> None:
            with contextlib.suppress(Outage):
                await worker.call(PART, "set_members", *members)

        await together(map(tell, list(self._hosts.alive.values())))

    async def group(
        self, sampler: Generator, task: Task, samples: int, rules: Rules, done: Callable[[], Any] = bool
    ) -> list[Episode]:
        """Its worker asks the replicas itself, so no token passes through this process."""
        while True:
            with contextlib.suppress(Outage):  # only the worker's own death comes out as one
                async with self._hosts.least_busy() as worker:
                    episodes, key = await worker.call_leaving(PART, "group", task, samples, rules)
                break
        for episode in episodes:
            episode.segments = [replace(each, ids=Stored(key, each.ids)) for each in episode.segments]
            done()
        return list(episodes)


class _StandIn:
    """It knows all that the local one does, and starts nothing here."""

    def __init__(self, local: Toolbox | Grader, role: str, workers: Sequence[RayHandle]) -> None:
        vars(self).update(vars(local))
        self._hosts = _Hosts(role, workers)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        yield


class HostedToolbox(_StandIn, Toolbox):
    """Calls are checked and recorded here, and run there. An episode stays with one worker."""

    @contextlib.asynccontextmanager
    async def open(self, episode: Episode, names: Sequence[str]) -> AsyncIterator[Tools]:
        providers, id = {name: self._provider_of[name] for name in names}, uuid.uuid4().hex
        async with self._hosts.least_busy() as worker:

            async def call(name: str, arguments: dict[str, Any]) -> Observation:
                try:
                    return await worker.call(PART, "run", id, name, arguments)  # type: ignore[no-any-return]
                except Outage as outage:
                    return Observation(str(outage).removeprefix(f"{name}: "), status="outage")

            await worker.call(PART, "open", id, Episode(episode.task, episode.messages, origin=episode.origin), names)
            try:
                yield Tools(episode, providers, dict.fromkeys(providers.values(), call))
            finally:
                episode.notes |= await to_the_end(worker.call(PART, "close", id))


class HostedGrader(_StandIn, Grader):
    async def grade_episode(self, episode: Episode) -> None:
        await self._grade_there([episode], False)

    async def grade_group(self, group: Sequence[Episode]) -> None:
        if any(reward.settings.per == "group" for reward in self.rewards):
            return await self._grade_there(list(group), True)
        await super().grade_group(group)

    async def _grade_there(self, episodes: list[Episode], is_group: bool) -> None:
        while True:
            with contextlib.suppress(Outage):  # only the worker's own death comes out as one
                async with self._hosts.least_busy() as worker:
                    graded = await worker.call(PART, "grade", episodes, is_group)
                break
        for episode, result in zip(episodes, graded, strict=True):
            vars(episode).update(vars(result), segments=episode.segments)
