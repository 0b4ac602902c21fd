"""Spreads turns over replicas: by what each has cached, and by how busy it is."""

import asyncio
import contextlib
import logging
import uuid
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, TypeVar

from strop.errors import Outage, RunError
from strop.sampling.pool.replica import Replica, ReplicaSession
from strop.sampling.sampler import Decode, Generate, Generation, SamplingParams, Scores

log = logging.getLogger(__name__)

T = TypeVar("T")

_STRETCH_TOKENS = 512
"""A turn is asked for in stretches of this many, so that a replica's death loses no more of it."""
_BLOCK_TOKENS = 64
_REMEMBERED_BLOCKS = 1_000_000
_SPARE_EPISODES = 16
"""A replica is full with this many more than a quarter over the mean. It lets a group stay together."""
_MAX_LOSSES = 4


@dataclass(eq=False)
class _Member:
    replica: Replica
    is_resting: bool = False
    is_lost: bool = False
    load: int = 0
    calls: set[asyncio.Future[Any]] = field(default_factory=set)


@dataclass
class _Session:
    most_sampled: int
    home: _Member | None = None
    stay: ReplicaSession | None = None
    """On its home, once it has sampled there."""


class Router:
    def __init__(self, decode: Decode, patience_s: float) -> None:
        self._decode, self._patience_s = decode, patience_s
        self._members: dict[str, _Member] = {}
        self._awake: list[_Member] = []
        self._cached_on = OrderedDict[int, _Member]()
        self._load = 0
        self._has_members = asyncio.Event()
        self._failure: RunError | None = None
        self._last_loss = ""
        self._farewells: set[asyncio.Task[None]] = set()

    def set_members(self, replicas: Sequence[Replica], resting: Collection[str], failure: RunError | None) -> None:
        """With a `failure`, no replica will ever come."""
        names = {replica.name for replica in replicas}
        for name in self._members.keys() - names:
            self._remove(self._members[name])
        for replica in replicas:
            self._members.setdefault(replica.name, _Member(replica)).is_resting = replica.name in resting
        self._failure = failure
        self._count()

    def lose(self, name: str, cause: str) -> None:
        if member := self._members.get(name):
            self._last_loss = f" The last to go was {name}: {cause}"
            self._remove(member)
            self._count()

    def _remove(self, member: _Member) -> None:
        del self._members[member.replica.name]
        member.is_lost = True
        for call in member.calls:
            call.cancel()

    def _count(self) -> None:
        everyone = list(self._members.values())
        self._awake = [member for member in everyone if not member.is_resting] or everyone
        self._has_members.set() if everyone or self._failure else self._has_members.clear()

    @contextlib.contextmanager
    def session(self, most_sampled: int) -> Iterator[Generate]:
        """An episode stays on its replica, which has its history cached, and keeps room for it."""
        with self._session(most_sampled) as session:
            yield partial(self._generate, session)

    async def generate(self, ids: Sequence[int], params: SamplingParams) -> Generation:
        with self._session(params.max_tokens) as session:
            return await self._generate(session, ids, params)

    async def score(self, ids: Sequence[int], start: int = 1, top_k: int = 0) -> Scores:
        with self._session(0) as session:
            return await self._ask(session, ids, lambda replica: replica.score(ids, start, top_k))

    @contextlib.contextmanager
    def _session(self, most_sampled: int) -> Iterator[_Session]:
        try:
            yield (session := _Session(most_sampled))
        finally:
            self._move(session, None)

    async def _generate(self, session: _Session, ids: Sequence[int], params: SamplingParams) -> Generation:
        turn = Generation((), (), (), "length")
        while turn.ended_by == "length" and (left := params.max_tokens - len(turn.ids)):
            # A replica might start its random numbers again.
            seed = (params.seed + len(turn.ids) * 0x9E3779B97F4A7C15) % 2**63
            own, context = replace(params, max_tokens=min(left, _STRETCH_TOKENS), seed=seed), [*ids, *turn.ids]
            more = await self._ask(session, context, partial(self._stretch, session, context, own))
            known, turn = len(turn.ids), turn.then(more)
            size, ended_by = self._end_of(turn.ids, known, params)
            routes = tuple(route[: len(ids) + size - 1] for route in turn.routes)
            turn = Generation(turn.ids[:size], turn.logprobs[:size], turn.versions[:size], ended_by, routes)
        return turn

    def _stretch(
        self, session: _Session, ids: Sequence[int], params: SamplingParams, replica: Replica
    ) -> Awaitable[Generation]:
        session.stay = session.stay or ReplicaSession(uuid.uuid4().hex, session.most_sampled)
        return replica.generate(ids, params, session.stay)

    def _end_of(
        self, ids: tuple[int, ...], known: int, params: SamplingParams
    ) -> tuple[int, Literal["stop_id", "stop_string", "length"]]:
        """It is decided here, since a replica sees one stretch, and a stop string may begin in the one before."""
        size = next((index + 1 for index in range(known, len(ids)) if ids[index] in params.stop_ids), len(ids))
        reach = max((len(stop.encode()) for stop in params.stop_strings), default=0)  # a token is at least one byte

        def has_stop(end: int) -> bool:
            text = self._decode(ids[max(known - reach, 0) : end])
            return any(stop in text for stop in params.stop_strings)

        if reach and size > known and has_stop(size):
            while size - 1 > known and has_stop(size - 1):
                size -= 1
            return size, "stop_id" if ids[size - 1] in params.stop_ids else "stop_string"
        return size, "stop_id" if size and ids[size - 1] in params.stop_ids else "length"

    async def _ask(self, session: _Session, ids: Sequence[int], work: Callable[[Replica], Awaitable[T]]) -> T:
        for _ in range(_MAX_LOSSES):
            await self._wait_for_a_member()
            if not (member := session.home) or member.is_lost or (member.is_resting and not self._awake[0].is_resting):
                self._move(session, member := self._choose(ids))
            member.calls.add(call := asyncio.ensure_future(work(member.replica)))
            try:
                await asyncio.wait([call])
            finally:
                member.calls.discard(call)
                call.cancel()
            try:
                if not call.cancelled():
                    return call.result()
            except Outage as outage:
                if not member.is_lost:
                    self.lose(member.replica.name, str(outage))
        raise RunError(f"One request has lost {_MAX_LOSSES} replicas in a row.{self._last_loss}")

    async def _wait_for_a_member(self) -> None:
        try:
            while not (self._members or self._failure):
                await asyncio.wait_for(self._has_members.wait(), self._patience_s)
        except TimeoutError:
            raise RunError(f"The sampler has had no replica for {self._patience_s:g} s.{self._last_loss}") from None
        if self._failure:
            raise self._failure

    def _choose(self, ids: Sequence[int]) -> _Member:
        """The replica that was sent most of these tokens before, unless it is full. Or else the least busy."""
        blocks = [0]
        for start in range(0, len(ids), _BLOCK_TOKENS):
            blocks.append(hash((blocks[-1], *ids[start : start + _BLOCK_TOKENS])))
        telling = blocks[(len(blocks) + 1) // 2 :]  # a shorter start, such as a system prompt, is soon on every replica
        full = 1.25 * self._load / len(self._awake) + _SPARE_EPISODES
        known = filter(None, map(self._cached_on.get, reversed(telling)))
        member = next((each for each in known if not (each.is_lost or each.is_resting) and each.load < full), None)
        member = member or min(self._awake, key=lambda each: each.load)
        for block in telling:
            self._cached_on[block] = member
            self._cached_on.move_to_end(block)
        while len(self._cached_on) > _REMEMBERED_BLOCKS:
            self._cached_on.popitem(last=False)
        return member

    def _move(self, session: _Session, home: _Member | None) -> None:
        for member, change in ((session.home, -1), (home, 1)):
            if member:
                member.load += change
                self._load += change
        if session.home and session.stay and not session.home.is_lost:
            self._farewells.add(task := asyncio.create_task(_end_stay(session.home.replica, session.stay)))
            task.add_done_callback(self._farewells.discard)
        session.home, session.stay = home, None


async def _end_stay(replica: Replica, stay: ReplicaSession) -> None:
    with contextlib.suppress(Outage):  # its next check notices that
        await replica.end_stay(stay)
