"""Waiting for coroutines so that none is left half done."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, except that after a failure the others are cancelled, and have tidied up on return."""
    tasks = [asyncio.ensure_future(item) for item in work]
    if not tasks:
        return []
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        results = [task.result() for task in tasks if task in done]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return results


@contextlib.asynccontextmanager
async def all_entered(contexts: Iterable[contextlib.AbstractAsyncContextManager[Any]]) -> AsyncIterator[None]:
    """Enters them at the same time, since each may take seconds."""
    async with contextlib.AsyncExitStack() as stack:
        await together(map(stack.enter_async_context, contexts))
        yield


def run_now(work: Coroutine[Any, Any, T]) -> T:
    """From synchronous code, also where an event loop is running, as in a notebook."""
    if not in_event_loop():
        return asyncio.run(work)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()


async def uninterrupted(work: Awaitable[T]) -> T:
    """Finishes the work even if the caller is cancelled meanwhile. The cancellation takes effect afterwards."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        await task


@contextlib.asynccontextmanager
async def closed_in_a_thread(context: contextlib.AbstractContextManager[T]) -> AsyncIterator[T]:
    """Slow work must stay off the event loop, where it would use up the time limits of calls that are under way."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context(context)
        await uninterrupted(asyncio.to_thread(stack.pop_all().close))


def in_event_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
