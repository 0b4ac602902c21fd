"""A sampler made of replicas that come and go. None gets a request before it has shown that it has the weights."""

import asyncio
import contextlib
import logging
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from strop.errors import InputError, LearnerLost, Outage, RunError
from strop.sampling.pool.replica import Replica
from strop.sampling.pool.router import Router
from strop.sampling.sampler import Decode, Usage
from strop.weight_sync.sync import WeightSync
from strop.workers.tasks import together, uninterrupted

log = logging.getLogger(__name__)

CHECK_EVERY_S = 2.0
_MAX_RETRY_S = 30.0

Maker = Callable[[], Awaitable[Replica]]
Listener = Callable[[Sequence[Replica], set[str], RunError | None], Awaitable[None]]


@dataclass(frozen=True)
class ReplicaSet:
    makers: Callable[[], Mapping[str, Maker]]
    """How to get each replica that is wanted now. One that is lost is made again."""
    at_least: int | None = None
    """To start with. By default all."""
    listeners: Sequence[Listener] = ()
    """Routers in other processes, which are told of every change."""
    has_own_devices: bool = False
    """Whether it can work while the learner does."""


class Pool(Router):
    def __init__(self, fleet: ReplicaSet, weight_sync: WeightSync | None, decode: Decode, patience_s: float) -> None:
        """Without a `weight_sync`, the replicas' weights never change."""
        super().__init__(decode, patience_s)
        self._fleet, self._weight_sync = fleet, weight_sync
        self.has_own_devices = fleet.has_own_devices
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._newcomers: dict[str, Replica] = {}
        self._admitted: dict[str, Replica] = {}
        self._causes: dict[str, str] = {}
        self._lock = asyncio.Lock()
        self._version: int | None = None
        """That of the learner's weights. None while the learner is changing them."""

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            if not self._weight_sync:
                await self.sync_weights(0)
            yield
        finally:
            tasks = [*filter(None, [self._watcher]), *self._keepers.values()]
            for task in tasks:
                task.cancel()
            await uninterrupted(asyncio.gather(*tasks, return_exceptions=True))

    async def sync_weights(self, version: int) -> None:
        async with self._lock:
            if self._weight_sync:
                await self._weight_sync.prepare(version)
            self._version = version
            if not self._watcher:
                return await self._start()
            await self._bring_up([*self._admitted.values(), *self._newcomers.values()])

    async def release(self, until_update: bool = False) -> Usage:
        async def of(replica: Replica) -> Usage:
            try:
                return await replica.release(until_update and replica.shares_device)
            except Outage as outage:
                self.lose(replica.name, str(outage))
                return Usage()

        async with self._lock:
            if until_update:
                self._version = None
                await self._publish()
            usages = await together(map(of, list(self._admitted.values()))) or [Usage()]
        seconds = statistics.fmean(each.seconds for each in usages)
        flops, recomputed = sum(each.flops for each in usages), sum(each.recomputed_tokens for each in usages)
        return Usage(seconds, flops, recomputed, len(self._admitted))

    def lose(self, name: str, cause: str) -> None:
        super().lose(name, cause)
        if self._admitted.pop(name, None) or self._newcomers.pop(name, None):
            self._causes[name] = cause

    async def _start(self) -> None:
        """What goes wrong now is an error, where later it is a warning."""
        starts = {name: asyncio.Future[None]() for name in self._fleet.makers()}
        self._follow(starts)
        needed = min(self._fleet.at_least or len(starts), len(starts))
        try:
            while sum(each.done() for each in starts.values()) < needed:
                await asyncio.wait([each for each in starts.values() if not each.done()], return_when="FIRST_COMPLETED")
            for start in filter(asyncio.Future.done, starts.values()):
                start.result()
        finally:
            for start in starts.values():
                start.cancel() or start.exception()
        await self._bring_up(list(self._newcomers.values()), is_strict=True)
        if self._causes:
            raise RunError("\n".join(f"The sampler {name}: {cause}" for name, cause in self._causes.items()))
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY_S)
            try:
                self._follow({})
                async with self._lock:
                    if self._newcomers and self._version is not None:
                        await self._bring_up(list(self._newcomers.values()))
                    await self._publish()  # a listener may have dropped a replica that is well
            except LearnerLost as error:
                return await self._publish(error)
            except (InputError, RunError) as error:
                log.warning("%s", error)

    def _follow(self, starts: Mapping[str, asyncio.Future[None]]) -> None:
        makers = self._fleet.makers()
        for name, keeper in list(self._keepers.items()):
            if keeper.done():
                del self._keepers[name]
            elif name not in makers and not keeper.cancelling():
                keeper.cancel()
        for name in makers.keys() - self._keepers.keys():
            self._keepers[name] = asyncio.create_task(self._keep(makers[name], starts.get(name)))

    async def _keep(self, make: Maker, start: asyncio.Future[None] | None) -> None:
        """Keeps one replica in the pool, for as long as it is wanted."""
        wait_s = CHECK_EVERY_S
        while True:
            try:
                async with contextlib.aclosing(await make()) as replica:
                    if start and not start.done():
                        start.set_result(None)
                    await self._tend(replica)
            except Exception as error:
                if start and not start.done():
                    return start.set_exception(error)
                if isinstance(error, LearnerLost):
                    return await self._publish(error)
                log.warning("A replica of the sampler does not start, and will be tried again. %s", error)
                wait_s = min(2 * wait_s, _MAX_RETRY_S)
            await asyncio.sleep(wait_s)

    async def _tend(self, replica: Replica) -> None:
        self._newcomers[name := replica.name] = replica
        try:
            while name in self._admitted or name in self._newcomers:
                await asyncio.sleep(CHECK_EVERY_S)
                await replica.check()
        except Outage as outage:
            self.lose(name, str(outage))
        finally:
            self.lose(name, "it has left")
            await self._publish()
        log.warning("The sampler's replica %s was lost, and its turns go on elsewhere: %s", name, self._causes[name])

    async def _bring_up(self, replicas: Sequence[Replica], is_strict: bool = False) -> None:
        assert self._version is not None
        weight_sync = self._weight_sync
        lost = await weight_sync.deliver(replicas, self._version) if weight_sync else {}
        for name, cause in lost.items():
            self.lose(name, cause)

        async def admit(replica: Replica) -> None:
            async def score(ids: Sequence[int]) -> list[float]:
                return (await replica.score(ids)).logprobs

            try:
                problem = await weight_sync.verify(score) if weight_sync else None
            except Outage as outage:
                return self.lose(replica.name, str(outage))
            except (InputError, RunError) as error:
                if replica.name in self._admitted:
                    raise
                problem = f"cannot be checked: {error}"
            if problem and (is_strict or replica.name in self._admitted):
                raise RunError(f"The sampler {replica.name} {problem}")
            if problem:
                self.lose(replica.name, f"it {problem}")
            elif self._newcomers.pop(replica.name, None):
                self._admitted[replica.name] = replica
                if self._watcher:
                    log.info("The replica %s has joined the sampler.", replica.name)

        await together(admit(each) for each in replicas if each.name in self._admitted.keys() | self._newcomers.keys())
        await self._publish()

    async def _publish(self, failure: RunError | None = None) -> None:
        replicas, failure = list(self._admitted.values()), failure or self._failure
        resting = {replica.name for replica in replicas if replica.shares_device and self._version is None}
        self.set_members(replicas, resting, failure)
        await together(listener(replicas, resting, failure) for listener in self._fleet.listeners)
