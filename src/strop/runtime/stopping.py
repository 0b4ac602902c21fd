"""Runs a command's coroutine so that a signal, or the loss of its output, cancels it, and it can tidy up."""

import asyncio
import contextlib
import logging
import signal
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from strop.workers.tasks import run_now

log = logging.getLogger(__name__)

T = TypeVar("T")

_INSISTENT = (signal.SIGINT, signal.SIGTERM)
"""The signals with which a person stops a run. The third ends the process at once."""
_OTHERS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
"""A closed terminal and a scheduler's warnings. They are left alone if they are ignored, as under nohup, or handled."""


class Stopped(KeyboardInterrupt):
    """A signal has cancelled the work, which has finished tidying up."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


class _Stopper:
    """Cancels one task, once. Launchers such as `timeout` send a signal twice, which must not cut tidying up short."""

    def __init__(self) -> None:
        self.task: asyncio.Task[Any] | None = None
        self.signal_number: int | None = None
        self._was_insisted_on = False

    def stop(self, number: int, frame: object = None) -> None:
        if number in _INSISTENT:
            if self._was_insisted_on:
                for insistent in _INSISTENT:
                    signal.signal(insistent, signal.SIG_DFL)
            self._was_insisted_on = True
        if self.signal_number:
            return
        self.signal_number = number
        if self.task and not self.task.done():
            self.task.get_loop().call_soon_threadsafe(log.info, "Stopping, once what has begun is safe.")
            self.task.get_loop().call_soon_threadsafe(self.task.cancel)


_running: list[_Stopper] = []


def stop_for_lost_output() -> None:
    """Stop the work that is running as SIGPIPE would, which itself cannot be handled, since sockets raise it too."""
    for stopper in _running:
        stopper.stop(signal.SIGPIPE)


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run the work in a new event loop. The first signal cancels it, and raises `Stopped` once it has ended."""
    stopper = _Stopper()

    async def main() -> T:
        stopper.task = asyncio.current_task()
        if stopper.signal_number:
            work.close()
            raise asyncio.CancelledError
        return await work

    with contextlib.ExitStack() as stack:
        _running.append(stopper)
        stack.callback(_running.remove, stopper)
        if threading.current_thread() is threading.main_thread():
            for number in (*_INSISTENT, *(other for other in _OTHERS if signal.getsignal(other) == signal.SIG_DFL)):
                stack.callback(signal.signal, number, signal.signal(number, stopper.stop))
        try:
            return run_now(main())
        except asyncio.CancelledError:
            if stopper.signal_number:
                raise Stopped(stopper.signal_number) from None
            raise
