"""The embedded sampler: continuous batching on the learner's own tensors."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from strop.errors import InputError
from strop.models.fast_paths.trials import prove
from strop.models.memory.budget import MemoryBudget
from strop.models.model import Model
from strop.sampling.embedded.admission import Admission, Claim
from strop.sampling.embedded.engine import Engine
from strop.sampling.embedded.job import Job
from strop.sampling.embedded.kv_cache import SPARE_STATES
from strop.sampling.embedded.scheduler import Request
from strop.sampling.embedded.trial import SAMPLING
from strop.sampling.sampler import Decode, Generate, Generation, SamplerSettings, SamplingParams, Scores, Usage

# On a CPU a pass waits briefly for episodes that are in a tool call. With quick tools, batches and so their rounding
# are then the same in every run. Waiting is paid from savings, so slow tools cost at most this share of the time.
_WAIT_SHARE = 0.05
_MAX_WAIT_S = 1.0

SCORER_CONTEXTS = 2
"""How many the KV cache of a teacher or the reference holds."""


def cache_capacity(settings: SamplerSettings, memory: MemoryBudget) -> int:
    """In tokens. Unless the recipe sets a size, it holds one context even where the estimate says that none fits."""
    footprint = memory.footprint
    if settings.cache_gb:
        return int(settings.cache_gb * 1e9 / footprint.cache_per_token)
    spare_states = min(SPARE_STATES * footprint.state_per_sequence, memory.cache_bytes // 2)
    return max((memory.cache_bytes - spare_states) // footprint.cache_per_token, memory.context_tokens)


@dataclass(frozen=True)
class _Ticket:
    job: Job
    claim: Claim | None
    done: asyncio.Future[None]


class EmbeddedSampler:
    """The engine and its cache change only in the driver's passes and between them, never during one."""

    def __init__(self, model: Model, decode: Decode, settings: SamplerSettings) -> None:
        self._model = model
        on_cpu = model.device.type == "cpu"
        prove(model, SAMPLING)
        capacity, self._may_grow = cache_capacity(settings, model.memory), not settings.cache_gb
        self._engine = Engine(model, decode, capacity, settings.max_batch_tokens or model.memory.prefill_tokens)
        self._admission = Admission(model.footprint.state_per_sequence // model.footprint.cache_per_token)
        self._tickets: dict[Request, _Ticket] = {}
        self._arrived: list[_Ticket] = []
        self._running: list[_Ticket] = []
        self._closed: list[Claim] = []
        self._driver: asyncio.Task[None] | None = None
        self._between_passes = asyncio.Lock()
        self._is_paused = False
        self._sessions, self._numbers = 0, itertools.count()
        self._changed = asyncio.Event()
        self._savings_s = self._max_savings_s = _MAX_WAIT_S if on_cpu else 0.0

    async def generate(self, ids: Sequence[int], params: SamplingParams, claim: Claim | None = None) -> Generation:
        job = Job(list(ids), len(ids) - 1, params=params)
        await self._finish(job, claim, len(ids) + params.max_tokens - 1)
        assert job.ended_by
        sampled = tuple(job.ids[len(ids) :])
        return Generation(sampled, tuple(job.logprobs), tuple(job.versions), job.ended_by, tuple(job.routes))

    async def score(self, ids: Sequence[int], start: int = 1, top_k: int = 0) -> Scores:
        job = Job(list(ids[:-1]), start - 1, params=SamplingParams(1, top_k=top_k), targets=ids[start:])
        if job.targets:
            await self._finish(job, None, len(job.ids))
        return Scores(job.logprobs, job.top_ids, job.top_logprobs)

    async def sync_weights(self, version: int) -> None:
        """It runs on the model's own tensors, so it only drops the KV cache that the old weights computed."""
        await self.pause()
        self._restart(version)
        self._go_on()

    async def release(self, until_update: bool = False) -> Usage:
        await self.pause()
        self._restart(self._engine.version)
        if not until_update:
            self._go_on()
        return self.usage()

    def usage(self) -> Usage:
        """Since it was last asked."""
        usage, self._engine.usage = self._engine.usage, Usage()
        return usage

    @contextlib.contextmanager
    def session(self, most_sampled: int) -> Iterator[Generate]:
        claim = Claim(most_sampled, next(self._numbers))
        self._sessions += 1
        try:
            yield partial(self.generate, claim=claim)
        finally:
            self._sessions -= 1
            self._closed.append(claim)
            self._wake()

    async def _finish(self, job: Job, claim: Claim | None, tokens: int) -> None:
        if job.wanted < 0 or job.params.max_tokens < 1:
            raise ValueError("a request needs a context, and room for one token")
        if tokens > (capacity := self._engine.cache.capacity):
            raise InputError(f"sampler.cache_gb holds {capacity:,} tokens, and one sequence needs {tokens:,}")
        job.number = claim.number if claim else next(self._numbers)
        ticket = self._tickets[job] = _Ticket(job, claim, asyncio.get_running_loop().create_future())
        self._arrived.append(ticket)
        self._wake()
        try:
            await ticket.done
        finally:
            del self._tickets[job]

    async def pause(self) -> None:
        if not self._is_paused:
            await self._between_passes.acquire()
            self._is_paused = True

    def _go_on(self) -> None:
        self._is_paused = False
        self._between_passes.release()

    def _wake(self) -> None:
        self._changed.set()
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())

    def _restart(self, version: int) -> None:
        self._engine.restart([*(each.job for each in self._running), *self._admission.paused], version)

    async def _drive(self) -> None:
        while self._arrived or self._running or self._closed:
            await self._wait_for_sessions()
            async with self._between_passes:
                try:
                    self._take_in()
                    await self._pass()
                except Exception as error:
                    self._restart(self._engine.version)  # some slots were never filled
                    for ticket in self._tickets.values():
                        if not ticket.done.done():
                            ticket.done.set_exception(error)
                    self._running.clear()

    def _take_in(self) -> None:
        admission, cache = self._admission, self._engine.cache
        while self._closed:
            admission.close(self._closed.pop(), cache)
        # Alike next to each other, and in an order that does not depend on which tool was quicker.
        arrived, self._arrived = sorted(self._arrived, key=lambda each: (each.job.ids, each.job.params.seed)), []
        for ticket in arrived:
            if not ticket.done.done() and (not ticket.claim or admission.ask(ticket.claim, ticket.job, cache)):
                self._running.append(ticket)
        self._running += [self._tickets[job] for job in admission.admit(cache) if job in self._tickets]

    async def _pass(self) -> None:
        if jobs := [each.job for each in self._running if not each.done.done()]:
            started = time.monotonic()
            if self._admission.waiting and self._may_grow and self._engine.can_borrow:
                await self._model.run(self._engine.borrow)
            jobs.sort(key=lambda job: job.number)
            await self._model.run(self._engine.step, jobs, self._admission.paused)
            self._savings_s = min(self._savings_s + _WAIT_SHARE * (time.monotonic() - started), self._max_savings_s)
        tickets, self._running = self._running, []
        for ticket in tickets:
            if not ticket.job.ended_by and not ticket.done.done():
                self._running.append(ticket)
                continue
            if ticket.claim:
                self._admission.end_turn(ticket.claim, ticket.job, self._engine.cache)
            else:
                ticket.job.release(self._engine.cache)
            if not ticket.done.done():
                ticket.done.set_result(None)

    async def _wait_for_sessions(self) -> None:
        started = time.monotonic()
        await asyncio.sleep(0)  # lets the episodes whose turns just ended take up their results
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(self._savings_s, 0.0)):
                while (self._arrived or self._running) and len(self._tickets) < self._sessions:
                    self._changed.clear()
                    await self._changed.wait()
        self._savings_s = max(self._savings_s - (time.monotonic() - started), 0.0)


def scoring_sampler(model: Model, settings: SamplerSettings) -> EmbeddedSampler:
    """For a teacher or the reference."""
    cache_gb = SCORER_CONTEXTS * model.memory.context_tokens * model.footprint.cache_per_token / 1e9
    return EmbeddedSampler(model, lambda ids: "", settings.model_copy(update={"cache_gb": cache_gb}))
