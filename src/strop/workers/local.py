"""Runs the user's code in the trainer's own process: async code, and code marked `in_process`."""

import asyncio
import inspect
import queue
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from strop.workers.host import Job, JobRunner, Outcome


class InProcessWorker:
    """A worker in this process. It runs jobs on the event loop, or with `own_thread` on a thread that it keeps.

    Synchronous code cannot be stopped here: after a timeout, the call goes on in the background.
    """

    held_share = 0.0
    """It has no limits of its own."""

    def __init__(self, target: Any, own_thread: bool) -> None:
        self._runner = JobRunner(target)
        self._jobs: queue.SimpleQueue[tuple[Job, Future[Any]] | None] | None = None
        if own_thread:
            # Not an executor: the interpreter would wait at exit for a call that never returns.
            self._jobs = queue.SimpleQueue()
            threading.Thread(target=self._serve, daemon=True).start()

    async def run(self, job: Job, timeout_s: float | None) -> Outcome:
        """Run one job. A failure or a timeout is an outcome, not an exception."""
        started = time.monotonic()
        deadline = asyncio.timeout(timeout_s)
        try:
            async with deadline:
                value = await self._start(job)
                if inspect.isawaitable(value):
                    value = await value
            outcome = Outcome("ok", job.finish(value))
        except (Exception, SystemExit) as error:
            outcome = Outcome("timeout") if deadline.expired() else Outcome.of_error(error)
        return replace(outcome, seconds=time.monotonic() - started)

    async def _start(self, job: Job) -> Any:
        if self._jobs is None:
            return self._runner.start(job)
        future: Future[Any] = Future()
        self._jobs.put((job, future))
        return await asyncio.wrap_future(future)

    def _serve(self) -> None:
        while self._jobs and (queued := self._jobs.get()):
            job, future = queued
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._runner.start(job))
                except BaseException as error:
                    future.set_exception(error)

    def close(self) -> None:
        """Let the thread end once its jobs are done."""
        if self._jobs:
            self._jobs.put(None)
