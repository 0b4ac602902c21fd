"""The main program of a worker process. It loads the user's code once, then serves jobs on its main thread."""

import contextlib
import importlib
import inspect
import os
import pickle
import resource
import signal
import socket
import struct
import sys
import time
from dataclasses import replace
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from strop.workers.host import Interrupted, Job, JobRunner, Outcome

HEADER = struct.Struct("!Q")
"""The length in bytes that precedes each pickled message, in both directions."""


class _JobServer:
    """Reads jobs from the channel to the owner, and answers each with its outcome."""

    def __init__(self, channel: BufferedIOBase) -> None:
        self._channel = channel
        self._busy = False
        self._loop: Any = None
        signal.signal(signal.SIGUSR1, self._interrupt)

    def serve(self) -> None:
        import_path, environment, max_memory_mb, modules = self._receive()
        sys.path[:] = import_path
        os.environ.update(environment)  # the guard's shell drops variables with names such as `db.host`
        try:
            for module in modules:
                importlib.import_module(module)
            runner = JobRunner(self._receive().load())
        except BaseException as error:
            self._send(Outcome.of_error(error))
            return
        limits = _Limits(max_memory_mb)
        self._send(Outcome("ok"))
        while True:
            job = self._receive()
            started = time.monotonic()
            outcome = self._run(runner, job)
            self._send(replace(outcome, seconds=time.monotonic() - started, held_share=limits.held_share()))

    def _run(self, runner: JobRunner, job: Job) -> Outcome:
        try:
            self._busy = True
            value = runner.start(job)
            if inspect.isawaitable(value):
                import asyncio  # late, since most workers never need it

                self._loop = self._loop or asyncio.new_event_loop()
                value = self._loop.run_until_complete(value)
            outcome = Outcome("ok", job.finish(value))
            self._busy = False
            return outcome
        except BaseException as error:
            self._busy = False
            return Outcome.of_error(error)

    def _interrupt(self, *_: Any) -> None:
        if self._busy:
            raise Interrupted

    def _receive(self) -> Any:
        header = self._channel.read(HEADER.size)
        if len(header) < HEADER.size:  # the owner has gone
            os._exit(0)
        [size] = HEADER.unpack(header)
        return pickle.loads(self._channel.read(size))

    def _send(self, outcome: Outcome) -> None:
        data = pickle.dumps(outcome)
        with contextlib.suppress(ConnectionError):
            self._channel.write(HEADER.pack(len(data)) + data)
            self._channel.flush()


class _Limits:
    """Caps what calls may add to the memory that the imports took, and measures what they keep. It needs Linux."""

    def __init__(self, max_memory_mb: int) -> None:
        self._max_bytes = max_memory_mb * 2**20
        self._at_start: tuple[int, int] | None = None
        with contextlib.suppress(OSError, ValueError):
            data_bytes, _ = self._at_start = _in_use()
            resource.setrlimit(resource.RLIMIT_DATA, (data_bytes + self._max_bytes,) * 2)

    def held_share(self) -> float:
        """Return the share of the limit on memory or on open files, whichever is larger, that calls have kept."""
        if not self._at_start:
            return 0.0
        try:
            data_bytes, files = (now - before for now, before in zip(_in_use(), self._at_start, strict=True))
        except (OSError, MemoryError):  # not even this much is left
            return 1.0
        max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return max(data_bytes / self._max_bytes, files / max_files)


def _in_use() -> tuple[int, int]:
    """Return this process's bytes of data and its number of open files."""
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    return data_pages * resource.getpagesize(), len(os.listdir("/proc/self/fd"))


def main() -> None:
    """Serve the owner, whose socket arrives as standard input."""
    # The owner learns of a crash from the socket's closing, so processes that the user's code starts must not hold it.
    # They do not inherit the duplicate.
    channel = socket.socket(fileno=os.dup(0))
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    _JobServer(channel.makefile("rwb")).serve()
