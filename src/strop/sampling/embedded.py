"""The embedded sampler: continuous batching on the learner's own tensors."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence

import torch

from strop.errors import InputError
from strop.models.hardware import Footprint, total_memory
from strop.models.model import Model
from strop.sampling.engine import Decode, Engine, Job
from strop.sampling.sampler import Generation, Params, SamplerSettings

# On a CPU a pass waits briefly for episodes that are in a tool call. With quick tools, batches and so their rounding
# are then the same in every run. Waiting is paid from savings, so slow tools cost at most this share of the time.
_WAIT_SHARE = 0.05
_MAX_WAIT_S = 1.0


def cache_capacity(settings: SamplerSettings, footprint: Footprint, device: torch.device) -> int:
    """In tokens."""
    budget = settings.cache_gb * 1e9 if settings.cache_gb else total_memory(device) / 4
    return int(budget / footprint.cache_per_token)


class EmbeddedSampler:
    def __init__(self, model: Model, decode: Decode, settings: SamplerSettings) -> None:
        self._model = model
        on_cpu = model.device.type == "cpu"
        capacity = cache_capacity(settings, model.footprint, model.device)
        self._engine = Engine(model, decode, capacity, settings.max_batch_tokens or (512 if on_cpu else 8192))
        self._arrived: dict[Job, asyncio.Future[None]] = {}
        self._running: dict[Job, asyncio.Future[None]] = {}
        self._driver: asyncio.Task[None] | None = None
        self._between_passes = asyncio.Lock()
        self._sessions = 0
        self._changed = asyncio.Event()
        self._savings_s = self._max_savings_s = _MAX_WAIT_S if on_cpu else 0.0

    async def generate(self, ids: Sequence[int], params: Params) -> Generation:
        job = Job(list(ids), len(ids) - 1, params=params)
        await self._finish(job, len(ids) + params.max_tokens - 1)
        assert job.ended_by
        return Generation(tuple(job.ids[len(ids) :]), tuple(job.logprobs), tuple(job.versions), job.ended_by)

    async def score(self, ids: Sequence[int], start: int = 1) -> list[float]:
        job = Job(list(ids[:-1]), start - 1, targets=ids[start:])
        if job.targets:
            await self._finish(job, len(job.ids))
        return job.logprobs

    async def update(self, weights: Model, version: int) -> None:
        if weights is not self._model:
            raise ValueError("the embedded sampler runs on the learner's own model")
        async with self._between_passes:
            self._engine.restart(list(self._running), version)

    async def release(self) -> None:
        await self.update(self._model, self._engine.version)

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        self._sessions += 1
        try:
            yield
        finally:
            self._sessions -= 1
            self._changed.set()

    async def _finish(self, job: Job, tokens: int) -> None:
        if job.wanted < 0 or (job.params and job.params.max_tokens < 1):
            raise ValueError("a request needs a context, and room for one token")
        if tokens > (capacity := self._engine.cache.capacity):
            raise InputError(f"sampler.cache_gb holds {capacity:,} tokens, and one sequence needs {tokens:,}")
        done = self._arrived[job] = asyncio.get_running_loop().create_future()
        self._changed.set()
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        await done

    async def _drive(self) -> None:
        while self._arrived or self._running:
            await self._wait_for_sessions()
            async with self._between_passes:
                for job in sorted(self._arrived, key=lambda job: job.ids):  # alike next to each other, in a fixed order
                    self._running[job] = self._arrived.pop(job)
                try:
                    await self._pass()
                except Exception as error:
                    self._engine.restart(list(self._running), self._engine.version)  # some slots were never filled
                    for done in self._running.values():
                        if not done.done():
                            done.set_exception(error)
                    self._running.clear()

    async def _pass(self) -> None:
        if jobs := [job for job, done in self._running.items() if not done.cancelled()]:
            started = time.monotonic()
            await self._model.run(self._engine.step, jobs)
            self._savings_s = min(self._savings_s + _WAIT_SHARE * (time.monotonic() - started), self._max_savings_s)
        for job, done in list(self._running.items()):
            if job.ended_by or done.cancelled():
                del self._running[job]
                job.release(self._engine.cache)
                if not done.cancelled():
                    done.set_result(None)

    async def _wait_for_sessions(self) -> None:
        started = time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(self._savings_s, 0.0)):
                while len(self._arrived) + len(self._running) < self._sessions:
                    self._changed.clear()
                    await self._changed.wait()
        self._savings_s -= time.monotonic() - started
