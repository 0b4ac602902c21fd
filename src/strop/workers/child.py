"""The main program of a worker process. It loads the user's code once, then serves jobs on its main thread."""

import contextlib
import importlib
import inspect
import os
import pickle
import resource
import signal
import struct
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from strop.workers.host import Host, Interrupted, Job, Outcome

HEADER = struct.Struct("!Q")


class _Server:
    def __init__(self, channel: BinaryIO) -> None:
        self._channel = channel
        self._busy = False
        self._loop: Any = None
        signal.signal(signal.SIGUSR1, self._interrupt)

    def serve(self) -> None:
        sys.path[:], max_memory_mb, modules = self._receive()
        try:
            for module in modules:
                importlib.import_module(module)
            host = Host(self._receive().load())
        except BaseException as error:
            return self._send(Outcome.of_error(error))
        _limit_memory(max_memory_mb)
        self._send(Outcome("ok"))
        while True:
            job = self._receive()
            started = time.monotonic()
            self._send(replace(self._run(host, job), seconds=time.monotonic() - started))

    def _run(self, host: Host, job: Job) -> Outcome:
        try:
            self._busy = True
            value = host.start(job)
            if inspect.isawaitable(value):
                import asyncio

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
        if len(header) < HEADER.size:
            os._exit(0)
        return pickle.loads(self._channel.read(*HEADER.unpack(header)))

    def _send(self, outcome: Outcome) -> None:
        data = pickle.dumps(outcome)
        with contextlib.suppress(ConnectionError):
            self._channel.write(HEADER.pack(len(data)) + data)
            self._channel.flush()


def _limit_memory(megabytes: int) -> None:
    """Caps what calls may add to the memory that the imports took. Only Linux enforces it."""
    with contextlib.suppress(OSError, ValueError):
        in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + megabytes * 2**20,) * 2)


def _die_with_owner(lifeline: int, channel: int) -> None:
    """Forks a guardian that kills our process group when the owner's end of the lifeline closes.

    A thread would not do: code that is stuck in C while holding the interpreter lock would never let it run.
    """
    if os.fork() == 0:
        os.close(channel)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)
    # The owner learns of a crash from the channel's closing, so processes that the user's code starts must not hold it.
    os.set_inheritable(channel, False)


def main() -> None:
    import socket

    channel, lifeline = map(int, sys.argv[1:])
    _die_with_owner(lifeline, channel)
    _Server(socket.socket(fileno=channel).makefile("rwb")).serve()  # type: ignore[arg-type]
