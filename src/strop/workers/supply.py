"""The worker processes of one pool: it starts them as they are needed, and replaces those that leak or die."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Sequence

from strop.errors import Outage
from strop.workers.code import UserCode
from strop.workers.process import SubprocessWorker

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 4
"""How often a worker's start, or a call, is tried while workers are being killed."""


class ProcessSupply:
    """Lends out idle worker processes.

    It adds one only while callers wait for longer than a worker takes to start, so fast code needs a single worker.
    """

    def __init__(self, code: UserCode, max_memory_mb: int, keeps_state: bool, imports: Sequence[str]) -> None:
        self._code = code
        self._max_memory_mb = max_memory_mb
        self._keeps_state = keeps_state
        self._imports = imports
        self._processes: set[SubprocessWorker] = set()
        self._idle: asyncio.Queue[SubprocessWorker | Exception] = asyncio.Queue()
        self._starting: set[asyncio.Task[None]] = set()
        self._waiting_calls = 0
        self._startup_s = 0.1

    async def take(self) -> SubprocessWorker:
        """Return an idle process that is alive."""
        while True:
            process = await self._next_idle()
            if isinstance(process, Exception):
                raise process
            if process.alive:
                return process
            log.warning("An idle worker of %s has died, and is replaced.", self._code.name)
            self._discard(process)

    async def start(self) -> SubprocessWorker:
        """Return a new process, with the code loaded."""
        for _ in range(MAX_ATTEMPTS - 1):
            with contextlib.suppress(Outage):
                return await self._start_once()
        return await self._start_once()

    def give_back(self, process: SubprocessWorker) -> None:
        """Make a process idle, unless it died, ran out of memory, or leaked half the room left after its first use."""
        if process.first_held_share is None and process.has_worked:
            process.first_held_share = process.held_share
        is_leaking = process.held_share > (1 + (process.first_held_share or 0)) / 2
        if is_leaking:
            log.warning(
                "%s keeps memory or files from one call to the next. Its workers are replaced as they fill up.",
                self._code.name,
            )
        if is_leaking or process.ran_out_of_memory or not process.alive:
            self._discard(process)
        else:
            self._idle.put_nowait(process)

    def close(self) -> None:
        """Kill every process, lent out or not."""
        for task in self._starting:
            task.cancel()
        for process in self._processes:
            process.kill()

    def _discard(self, process: SubprocessWorker) -> None:
        process.kill()
        self._processes.discard(process)

    async def _next_idle(self) -> SubprocessWorker | Exception:
        """Wait for an idle process, and start another whenever the wait has lasted as long as a start does."""
        self._waiting_calls += 1
        try:
            patience_s = self._startup_s if self._processes else 0.0
            while self._idle.empty():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(patience_s):
                        return await self._idle.get()
                patience_s = self._startup_s
                if self._idle.empty() and len(self._starting) < min(self._waiting_calls, os.cpu_count() or 1):
                    task = asyncio.create_task(self._add_idle())
                    self._starting.add(task)
                    task.add_done_callback(self._starting.discard)
            return self._idle.get_nowait()
        finally:
            self._waiting_calls -= 1

    async def _add_idle(self) -> None:
        """Start a process. If that fails, the error takes its place in the queue, so that a waiting call raises it."""
        started = time.monotonic()
        try:
            self._idle.put_nowait(await self.start())
        except Exception as error:
            self._idle.put_nowait(error)
        self._startup_s = time.monotonic() - started

    async def _start_once(self) -> SubprocessWorker:
        process = SubprocessWorker(self._keeps_state)
        self._processes.add(process)
        try:
            await process.load(self._code, self._max_memory_mb, self._imports)
        except BaseException:
            self._discard(process)
            raise
        return process
