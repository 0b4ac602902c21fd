"""Helpers for running coroutines so that none is left half done."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """Run the awaitables concurrently, and return their results in order.

    If one fails, the others are cancelled and awaited, and its exception is raised as it is, not in an ExceptionGroup.
    A caller that is cancelled gets CancelledError, even if some of the work fails while it tidies up.
    """
    # Not asyncio.TaskGroup: it ignores a second cancellation, so nothing could end work that hangs while tidying up.
    # In Python 3.11 it also leaves the caller marked as cancelled after a failure, which breaks an enclosing timeout.
    tasks = [asyncio.ensure_future(item) for item in work]
    if not tasks:
        return []
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        return [task.result() for task in tasks if task in done]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@contextlib.asynccontextmanager
async def enter_concurrently(contexts: Iterable[contextlib.AbstractAsyncContextManager[Any]]) -> AsyncIterator[None]:
    """Enter several context managers concurrently, since each may take seconds, and exit them all afterwards."""
    async with contextlib.AsyncExitStack() as stack:
        await together(map(stack.enter_async_context, contexts))
        yield


def run_now(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine from synchronous code, also where an event loop is already running, as in a notebook."""
    if not in_event_loop():
        return asyncio.run(work)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()


async def uninterrupted(work: Awaitable[T]) -> T:
    """Finish the work even if the caller is cancelled meanwhile. The cancellation takes effect afterwards."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        await task


@contextlib.asynccontextmanager
async def closed_in_a_thread(context: contextlib.AbstractContextManager[T]) -> AsyncIterator[T]:
    """Enter a context manager whose exit is slow, and run that exit in a thread unless the block raises.

    On the event loop, slow work would use up the time limits of calls that are under way.
    """
    with contextlib.ExitStack() as stack:
        yield stack.enter_context(context)
        await uninterrupted(asyncio.to_thread(stack.pop_all().close))


def in_event_loop() -> bool:
    """Return whether an event loop is running in this thread."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
