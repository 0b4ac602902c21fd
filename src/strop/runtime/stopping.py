"""Runs a command's coroutine so that SIGINT or SIGTERM cancels it, and it can tidy up."""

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


class Stopped(KeyboardInterrupt):
    """A signal has cancelled the work, which has finished tidying up."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run the work in a new event loop. The first signal cancels it and raises `Stopped`; the third kills at once."""
    received: list[int] = []
    tasks: list[asyncio.Task[Any] | None] = []

    def stop(number: int, frame: object) -> None:
        if received:  # the third ends the process at once
            for handled in (signal.SIGINT, signal.SIGTERM):
                signal.signal(handled, signal.SIG_DFL)
        received.append(number)
        # Launchers such as `timeout` send a signal twice, which must not cut the tidying up short.
        task = tasks[0] if tasks else None
        if len(received) == 1 and task and not task.done():
            task.get_loop().call_soon_threadsafe(log.info, "Stopping, once what has begun is safe.")
            task.get_loop().call_soon_threadsafe(task.cancel)

    async def main() -> T:
        tasks.append(asyncio.current_task())
        if received:
            work.close()
            raise asyncio.CancelledError
        return await work

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, stop))
        try:
            return run_now(main())
        except asyncio.CancelledError:
            if received:
                raise Stopped(received[0]) from None
            raise
