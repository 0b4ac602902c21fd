"""Sampler replicas in workers, and the weights that go to embedded ones by a collective."""

import asyncio
import contextlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strop.cluster.worker import Part, RayHandle
from strop.errors import Outage
from strop.learning.ranks import Ranks
from strop.models.model import Model
from strop.models.transfer import Channel, Manifest, Meeting
from strop.sampling.embedded import EmbeddedSampler
from strop.sampling.replica import Stay
from strop.sampling.sampler import Generation, Params, Scores, Usage
from strop.sampling.stays import Stays
from strop.workers.tasks import together

SAMPLED_MODEL = Part("sampled model")
_ATTEMPTS = 3
_MEETING_S = 120.0


class Embedded:
    """The embedded sampler as a replica, in its worker."""

    def __init__(self, model: Model, sampler: EmbeddedSampler, shares_device: bool, idle_s: float) -> None:
        self._model, self._sampler, self._shares_device = model, sampler, shares_device
        self._channel, self._stays = Channel(model.device), Stays(sampler, idle_s)
        self.score, self.pause = sampler.score, sampler.pause

    async def generate(self, ids: Sequence[int], params: Params, stay: Stay | None = None) -> Generation:
        return await (self._stays.generate(ids, params, stay) if stay else self._sampler.generate(ids, params))

    async def end_stay(self, stay: Stay) -> None:
        self._stays.end(stay)

    async def release(self, until_update: bool) -> Usage:
        return await self._sampler.release(until_update) if self._shares_device else self._sampler.usage()

    def receive(self, manifest: Manifest, meeting: Meeting, number: int) -> str | None:
        """Returns why the meeting failed, if it did."""
        try:
            self._channel.receive(manifest, meeting, number, self._model.named_parameters())
        except RuntimeError as error:
            return str(error)
        return None

    def hang_up(self) -> None:
        self._channel.close()

    async def resume(self, version: int) -> None:
        await self._sampler.update(self._model, version)

    async def check(self) -> None:
        pass

    async def aclose(self) -> None:
        pass


@dataclass
class Hosted:
    """A replica in a worker, as a pool sees it."""

    worker: RayHandle
    part: str
    shares_device: bool
    rank: int | None = None
    """The learner whose worker it is in, if it has none of its own."""

    def __post_init__(self) -> None:
        self.name = self.worker.name

    async def call(self, method: str, *arguments: Any) -> Any:
        return await self.worker.call(self.part, method, *arguments)

    async def generate(self, ids: Sequence[int], params: Params, stay: Stay | None = None) -> Generation:
        return await self.call("generate", ids, params, stay)  # type: ignore[no-any-return]

    async def end_stay(self, stay: Stay) -> None:
        await self.call("end_stay", stay)

    async def score(self, ids: Sequence[int], start: int = 1, top_k: int = 0) -> Scores:
        return await self.call("score", ids, start, top_k)  # type: ignore[no-any-return]

    async def release(self, until_update: bool = False) -> Usage:
        return await self.call("release", until_update)  # type: ignore[no-any-return]

    async def update(self, folder: Path, version: int) -> None:
        await self.call("update", folder, version)

    async def check(self) -> None:
        await self.worker.check()
        await self.call("check")

    async def aclose(self) -> None:
        with contextlib.suppress(Outage, TimeoutError):
            await asyncio.wait_for(self.call("aclose"), 10)
        if self.rank is None:
            self.worker.kill()


class ByCollective:
    def __init__(self, scratch: Path, ranks: int, hangs_up: bool) -> None:
        self._scratch, self._ranks, self._hangs_up = scratch, ranks, hangs_up
        self._meetings: dict[tuple[str, ...], Meeting] = {}

    async def prepare(self, weights: Ranks, version: int) -> None:
        self._manifest: Manifest = (await weights.call("manifest"))[0]

    async def deliver(self, replicas: Sequence[Hosted], weights: Ranks, version: int) -> dict[str, str]:
        lost: dict[str, str] = {}

        async def ask(replica: Hosted, method: str, *arguments: Any) -> Any:
            try:
                return None if replica.name in lost else await replica.call(method, *arguments)
            except Outage as outage:
                return lost.setdefault(replica.name, str(outage))

        beside = {each.rank for each in replicas} - {None}
        for _ in range(_ATTEMPTS):  # one replica's death breaks the broadcast for all
            await together(ask(each, "pause") for each in replicas)
            apart = [each for each in replicas if each.rank is None and each.name not in lost]
            meeting = self._meeting_of(apart)
            orders = [(meeting, bool(beside), SAMPLED_MODEL if rank in beside else None) for rank in range(self._ranks)]
            receiving = (ask(each, "receive", self._manifest, meeting, number) for number, each in enumerate(apart, 1))
            sent, *received = await together([weights.call_each("send", orders), *receiving])
            if not (problem := next(filter(None, [*sent, *received]), None)):
                break
            self._meetings.clear()
        else:
            lost |= {each.name: f"the weights do not reach it: {problem}" for each in apart}
        if self._hangs_up:
            await together([weights.call("hang_up"), *(ask(each, "hang_up") for each in apart)])
            self._meetings.clear()
        await together(ask(each, "resume", version) for each in replicas)
        return lost

    def _meeting_of(self, replicas: Sequence[Hosted]) -> Meeting | None:
        if (names := tuple(each.name for each in replicas)) and names not in self._meetings:
            self._meetings = {names: Meeting(str(self._scratch / uuid.uuid4().hex), len(names) + 1, _MEETING_S)}
        return self._meetings.get(names)
