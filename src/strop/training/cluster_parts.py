"""The same parts as `parts.py` makes, in workers on a cluster. This process then holds no model."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from strop.agents.runner import Runner
from strop.cluster import pools, user_code
from strop.cluster.connection import Connection, Placer
from strop.cluster.device import DEVICE, Device
from strop.cluster.replicas import SAMPLED_MODEL, ByCollective, Hosted
from strop.cluster.settings import Role
from strop.cluster.worker import THREAD, Part, RayHandle
from strop.errors import InputError, LearnerLost, Outage
from strop.learning.learner import Learner
from strop.learning.ranks import Crew, Ranks
from strop.models.model import Model
from strop.models.transfer import Meeting
from strop.runs.folder import RunFolder
from strop.sampling.pool import Fleet, Maker
from strop.sampling.replica import Replica
from strop.sampling.sampler import Sampler
from strop.sampling.servers.fleet import start_server
from strop.training import recipe_files
from strop.training.parts import Parts
from strop.training.recipe import Recipe
from strop.training.setup import Setup
from strop.workers.pool import CodeSettings
from strop.workers.tasks import run_now, together

_WORLD = Part("world")


class ClusterParts(Parts):
    def __init__(self, connection: Connection, setup: Setup) -> None:
        super().__init__(setup)
        cluster = setup.recipe.cluster
        assert cluster and setup.backend
        self._cluster, self._connection, self._scorers = cluster, connection, 0
        self._agents: pools.HostedRunner | None = None
        try:
            frozen = len(set(setup.teachers.paths.values())) + bool(setup.algorithm.kl_weight) if cluster.scorers else 0
            counts: dict[Role, int] = {
                role: getattr(cluster, role) for role in ("learners", "agents", "tools", "rewards")
            }
            connection.open(counts | {"samplers": cluster.min_samplers or cluster.samplers, "scorers": frozen})
            secrets = user_code.secrets(setup.recipe.model_dump())
            self._placer = Placer(connection, self._scratch, secrets, cluster.timeout_s)
            self._stack.callback(self._placer.close)
            run_now(together([self._place_learners(), self._place_pools()]))
        except BaseException:
            self.close()
            raise

    @property
    def peak_flops(self) -> float:
        return float(self._peak_of_one) * (
            self._cluster.learners + self._cluster.samplers * self._cluster.gpus_per_sampler
        )

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        watcher = asyncio.create_task(self._placer.watch())
        try:
            async with super().running():
                yield
        finally:
            watcher.cancel()

    async def _place_learners(self) -> None:
        cluster, settings = self._cluster, self._recipe.learner
        self._learners = await self._placer.place_together("learners", cluster.learners)
        self._crew = Crew(self._learners)

        async def join(number: int, worker: RayHandle) -> None:
            await self._equip(worker)
            meeting = Meeting(str(self._scratch / "learners"), cluster.learners, cluster.timeout_s)
            await worker.make(_WORLD.name, Device.world, DEVICE, meeting, number, settings)

        await together(map(join, range(cluster.learners), self._learners))
        card, self._peak_of_one = await self._learners[0].call(DEVICE.name, "measure", self._recipe.model.dtype)
        self._memory = replace(self._memory, card=card)
        self._memory.require_fit()

    async def _equip(self, worker: RayHandle) -> RayHandle:
        await worker.make(
            DEVICE.name, Device, self._connection.device, self._setup.vocabulary, self._recipe.seed, THREAD
        )
        return worker

    async def _place_pools(self) -> None:
        cluster, own = self._cluster, self._recipe
        shared = {
            "tools": [_with_a_share(each, cluster.tools or cluster.agents) for each in own.tools],
            "reward": [_with_a_share(each, cluster.rewards or cluster.agents) for each in own.reward],
            "user": own.user and _with_a_share(own.user, cluster.agents),
        }
        recipe = own.model_copy(update=shared).model_dump()
        copies = user_code.Copies.made(recipe, self._scratch)
        hosts: dict[str, Sequence[RayHandle]] = {"tools": [], "rewards": []}

        async def host(role: Role) -> RayHandle:
            worker = await self._placer.place(role)
            await worker.make(pools.PART, _host, recipe, copies, hosts if role == "agents" else {})
            await worker.call(pools.PART, "start", role)
            return worker

        hosts["tools"], hosts["rewards"] = await together(
            together(host(role) for _ in range(getattr(cluster, role))) for role in ("tools", "rewards")
        )
        if cluster.agents:
            self.runner = self._agents = pools.HostedRunner(
                await together(host("agents") for _ in range(cluster.agents))
            )
        else:
            self.runner = _through(self._setup.runner, hosts)

    def _learner(self, kind: type[Model], trained: Path | None) -> Learner:
        part, settings, setup = kind.__name__, self._recipe.learner, self._setup

        async def make(worker: RayHandle) -> tuple[int, int]:
            await worker.make("unsharded", Device.to_shard, DEVICE, kind, setup.model, trained, self._memory.budget)
            await worker.make(part, setup.backend, Part("unsharded"), settings, *self._learning, _WORLD)
            return await worker.call(part, "place")  # type: ignore[no-any-return]

        return Ranks(self._crew, part, run_now(together(map(make, self._learners))), settings.max_context_ranks)

    def _sampler(self, policy: Learner) -> Sampler:
        recipe, cluster = self._recipe, self._cluster
        if not recipe.plays:
            return self._pool(Fleet(dict), recipe.sampler)
        if recipe.sampler.use != "embedded":
            pool = self._servers(policy, lambda start: self._makers(partial(self._server_at, start)))
        else:
            courier = ByCollective(self._scratch, cluster.learners, cluster.release_communicators)
            fleet = Fleet(
                partial(self._makers, self._embedded_at), courier, self._verifier(policy), self._least_replicas
            )
            pool = self._pool(fleet, recipe.sampler)
        pool.listeners += [self._agents.set_members] if self._agents else []
        return pool

    def _makers(self, make_at: Any) -> dict[str, Maker]:
        """`make_at` takes a learner's number, or else None and whether its own worker may come late."""
        cluster = self._cluster
        beside = {f"learner {rank}": partial(make_at, rank) for rank in range(cluster.learners * cluster.colocates)}
        return beside | {
            f"sampler {number}": partial(make_at, None, number >= (cluster.min_samplers or cluster.samplers))
            for number in range(cluster.samplers)
        }

    @property
    def _least_replicas(self) -> int | None:
        cluster = self._cluster
        return cluster.min_samplers and cluster.min_samplers + cluster.learners * cluster.colocates

    async def _worker_at(self, rank: int | None, role: Role, may_come_late: bool = False) -> RayHandle:
        if rank is None:
            return await self._placer.place(role, waits=may_come_late)
        try:
            await self._learners[rank].check()
        except Outage as outage:
            raise LearnerLost(f"A learner was lost: {outage}") from None
        return self._learners[rank]

    async def _embedded_at(self, rank: int | None, may_come_late: bool = False) -> Replica:
        worker, setup = await self._worker_at(rank, "samplers", may_come_late), self._setup
        if rank is None:
            await self._equip(worker)
        memory = None if rank is None else self._memory.beside_the_learner
        await worker.make(SAMPLED_MODEL.name, Device.frozen, DEVICE, setup.model, self._context_tokens, memory)
        await worker.make(
            "replica", Device.replica, DEVICE, SAMPLED_MODEL, setup.chat.codec, self._recipe.sampler, rank is not None
        )
        return Hosted(worker, "replica", rank is not None, rank)

    async def _server_at(self, start: Any, rank: int | None, may_come_late: bool = False) -> Replica:
        shares_device = rank is not None and self._connection.device == "cuda"
        return await start(None, shares_device, (await self._worker_at(rank, "samplers", may_come_late), rank))  # type: ignore[no-any-return]

    async def _start_server(self, where: Any, *arguments: Any) -> Replica:
        """A server stays on loopback, and its worker relays. One with a URL needs that only for agents elsewhere."""
        if not (where or self._agents):
            return await start_server(*arguments)
        worker, rank = where or (await self._placer.place(None), None)
        await worker.make("replica", start_server, *arguments)
        sleeps = self._recipe.sampler.sleeps
        return Hosted(worker, "replica", arguments[-1] if sleeps is None else sleeps, rank)

    def _reference(self, policy: Learner) -> Sampler:
        return self._scorer(self._setup.model.path)

    def _scorer(self, path: str) -> Sampler:
        self._scorers += 1
        rank, part = (
            None if self._cluster.scorers else self._scorers % self._cluster.learners,
            f"scorer {self._scorers}",
        )

        async def make() -> Replica:
            worker = await self._worker_at(rank, "scorers")
            if rank is None:
                await self._equip(worker)
            arguments = self._unadapted(path), self._recipe.sampler, self._context_tokens, rank is not None
            await worker.make(part, Device.scorer, DEVICE, *arguments)
            return Hosted(worker, part, False, rank)

        pool = self._pool(Fleet(lambda: {part: make}), self._recipe.sampler)
        self._standalone += [pool] * (rank is None)
        return pool


def _with_a_share(settings: CodeSettings, workers: int) -> CodeSettings:
    """A limit that the recipe sets holds over all workers. A default holds for each."""
    limits: dict[str, float] = {}
    if workers and settings.max_calls_per_s:
        limits["max_calls_per_s"] = settings.max_calls_per_s / workers
    if workers and "max_concurrent" in settings.changed():
        if settings.max_concurrent < workers:
            raise InputError(f"cluster: {workers} workers cannot share a `max_concurrent` of {settings.max_concurrent}")
        limits["max_concurrent"] = settings.max_concurrent // workers
    return settings.model_copy(update=limits)


def _host(recipe: dict[str, Any], copies: user_code.Copies, hosts: dict[str, Sequence[RayHandle]]) -> pools.Host:
    own = recipe_files.validate(Recipe, copies.applied(recipe))
    return pools.Host(_through(Setup(own, RunFolder(Path(own.output))).runner, hosts), own.sampler.timeout_s)


def _through(runner: Runner, hosts: dict[str, Sequence[RayHandle]]) -> Runner:
    toolbox = pools.HostedToolbox(runner.toolbox, "tools", hosts["tools"]) if hosts.get("tools") else runner.toolbox
    grader = pools.HostedGrader(runner.grader, "rewards", hosts["rewards"]) if hosts.get("rewards") else runner.grader
    return replace(runner, toolbox=toolbox, grader=grader)
