"""The worker pool of one tool, reward or agent, and the recipe keys that limit its calls."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from strop.settings import Code, Settings, refuse_unused
from strop.workers.code import UserCode
from strop.workers.host import Job, Outcome
from strop.workers.local import InProcessWorker
from strop.workers.process import SubprocessWorker

_MIN_INSTANCES = 64
_MIN_SETUP_TIMEOUT_S = 30.0

Caller = Callable[[Job], Awaitable[Outcome]]
"""Runs a job on a worker that has been leased."""

_Worker = SubprocessWorker | InProcessWorker


class CodeSettings(Settings):
    """The keys that every tool, reward and simulated user takes: which code to run, and the limits on its calls."""

    short_form: ClassVar[str] = "use"

    use: Code
    """The code to run: a built-in name, `file.py:name`, `package.module:name`, or in Python the object itself."""
    timeout_s: PositiveFloat = 30.0
    """The time limit of one call, in seconds. It counts from when the call starts to run, not while it is queued."""
    max_concurrent: PositiveInt = 32
    """How many calls may run at once, over all episodes. On a cluster, a value that you set is divided among the
    workers, while the default holds for each worker."""
    max_calls_per_s: PositiveFloat | None = None
    """How many calls may start in a second, over all episodes. On a cluster it is divided among the workers."""
    max_memory_mb: int = Field(default=4096, ge=32)
    """How much memory a worker process may allocate after its imports, in MB. Only Linux enforces it."""
    in_process: bool = False
    """Run the code in the trainer's own process, for breakpoints and for state that cannot be pickled. It then cannot
    be killed at its time limit."""

    is_service: ClassVar[bool] = False
    """Whether a timeout or a crash is an outage rather than the policy's doing. If such code is async, it must enforce
    `timeout_s` by itself."""
    inapplicable_keys: ClassVar[set[str]] = set()
    """The inherited keys that have no effect on a subclass's code. Setting one is an error."""

    @model_validator(mode="after")
    def _refuse_inherited_keys(self) -> Self:
        self.refuse(*self.inapplicable_keys)
        return self

    def refuse(self, *keys: str) -> None:
        """Raise an InputError if the recipe sets any of these keys, which would have no effect on this code."""
        refuse_unused(self.changed().intersection(keys), f"on this {self.use}")


class WorkerPool:
    """Runs one piece of the user's code, under limits on time, concurrency and rate that all episodes share.

    Synchronous code runs in worker processes. The pool adds one only while calls wait for longer than a worker takes
    to start, so fast code needs a single worker. Async code, and code with `in_process`, runs in this process.
    """

    def __init__(
        self,
        code: UserCode,
        settings: CodeSettings,
        *,
        is_async: bool,
        keeps_state: bool,
        main_thread: bool,
        imports: Sequence[str],
    ) -> None:
        """`keeps_state` is for a class, of which each episode has an instance. With `main_thread`, synchronous code in
        this process runs on the event loop's thread. A worker process imports `imports` before its first job.
        """
        self._code = code
        self._settings = settings
        self._keeps_state = keeps_state
        self._imports = imports
        self._is_in_process = is_async or settings.in_process
        self._needs_thread = not is_async and not main_thread
        self.max_instances: int | None = None
        """How many leases can be held at once, where each takes a process of its own."""
        if keeps_state and not self._is_in_process:
            self.max_instances = max(_MIN_INSTANCES, settings.max_concurrent)
        self._instances = asyncio.Semaphore(self.max_instances) if self.max_instances else contextlib.nullcontext()
        self._calls = asyncio.Semaphore(settings.max_concurrent)
        self._next_call_time = 0.0
        self._processes: list[SubprocessWorker] = []
        self._idle: asyncio.Queue[SubprocessWorker | Exception] = asyncio.Queue()
        self._starting: set[asyncio.Task[None]] = set()
        self._waiting_calls = 0
        self._startup_s = 0.1

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start the first worker, which shows that the code can be pickled and loaded. Kill all workers on exit."""
        try:
            async with self._worker():
                pass
            yield
        finally:
            for task in self._starting:
                task.cancel()
            for process in self._processes:
                process.kill()

    async def call(self, job: Job) -> Outcome:
        """Run one job on any free worker."""
        async with self._calls, self._worker() as worker:
            return await self._run(worker, job)

    @contextlib.asynccontextmanager
    async def lease(self) -> AsyncIterator[Caller]:
        """Reserve one worker for several jobs, so that an instance of a class can live on it."""
        async with self._instances, self._worker() as worker:
            yield partial(self._call_on, worker)

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Apply the limits on concurrency and rate to a call that needs no worker."""
        async with self._calls:
            await self.pace()
            yield

    async def pace(self) -> None:
        """Wait until the rate limit allows another call."""
        if rate := self._settings.max_calls_per_s:
            while (wait_s := self._next_call_time - time.monotonic()) > 0:
                await asyncio.sleep(wait_s)
            self._next_call_time = time.monotonic() + 1 / rate

    async def _call_on(self, worker: _Worker, job: Job) -> Outcome:
        if job.method in ("__init__", "close"):
            # Setting up and tidying up are not the policy's calls: a tight limit on those should not break these.
            return await worker.run(job, max(self._settings.timeout_s, _MIN_SETUP_TIMEOUT_S))
        async with self._calls:
            return await self._run(worker, job)

    async def _run(self, worker: _Worker, job: Job) -> Outcome:
        await self.pace()
        settings = self._settings
        if settings.is_service and isinstance(worker, InProcessWorker):
            return await worker.run(job, None)
        outcome = await worker.run(job, settings.timeout_s)
        if settings.is_service and outcome.status in ("timeout", "memory", "crashed"):
            cause = outcome.cause or f"no result within {settings.timeout_s:g} s"
            return replace(outcome, status="outage", cause=cause)
        return outcome

    @contextlib.asynccontextmanager
    async def _worker(self) -> AsyncIterator[_Worker]:
        if self._is_in_process:
            with contextlib.closing(InProcessWorker(self._code.load(), self._needs_thread)) as worker:
                yield worker
            return
        process = await self._take_process()
        try:
            yield process
        finally:
            if process.alive:
                self._idle.put_nowait(process)
            else:
                self._processes.remove(process)

    async def _take_process(self) -> SubprocessWorker:
        """Wait for an idle process, and start another whenever the wait has lasted as long as a start does."""
        self._waiting_calls += 1
        try:
            patience_s = self._startup_s if self._processes else 0.0
            while self._idle.empty():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(patience_s):
                        return _or_raise(await self._idle.get())
                patience_s = self._startup_s
                if self._idle.empty() and len(self._starting) < min(self._waiting_calls, os.cpu_count() or 1):
                    task = asyncio.create_task(self._add_process())
                    self._starting.add(task)
                    task.add_done_callback(self._starting.discard)
            return _or_raise(self._idle.get_nowait())
        finally:
            self._waiting_calls -= 1

    async def _add_process(self) -> None:
        """Start a process. If that fails, the error takes its place in the queue, so that a waiting call raises it."""
        started = time.monotonic()
        try:
            process = SubprocessWorker(self._keeps_state)
            self._processes.append(process)
            await process.load(self._code, self._settings.max_memory_mb, self._imports)
            self._idle.put_nowait(process)
        except Exception as error:
            self._idle.put_nowait(error)
        self._startup_s = time.monotonic() - started


def _or_raise(item: SubprocessWorker | Exception) -> SubprocessWorker:
    if isinstance(item, Exception):
        raise item
    return item
