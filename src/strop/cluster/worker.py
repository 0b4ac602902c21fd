"""The one kind of Ray actor: a process that makes named parts and calls their methods. And our handle on it."""

import asyncio
import contextlib
import inspect
import os
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray

from strop.errors import InputError, Outage, RunError
from strop.models.hardware import THREAD_NAME

_SILENT_S = 120.0


@dataclass(frozen=True)
class Part:
    """As an argument, it stands for the worker's part of that name."""

    name: str


THREAD = Part("thread")
"""All of a worker's synchronous work goes through this one, in the order in which it came."""


@dataclass(frozen=True)
class _Raised:
    """A failure that we explain in words travels as it is, and not in Ray's wrapper."""

    error: Exception


class Worker:
    def __init__(self) -> None:
        self._parts: dict[str, Any] = {THREAD.name: ThreadPoolExecutor(1, THREAD_NAME)}

    async def settle(self, scratch: Path, folder: str, imports: list[str], environment: dict[str, str]) -> str | None:
        """Returns what is wrong with this machine, if anything."""
        os.environ |= environment
        sys.path += [each for each in imports if each not in sys.path]
        with contextlib.suppress(OSError):
            os.chdir(folder)
        return None if scratch.is_dir() else f"{socket.gethostname()} does not see {scratch.parent}"

    async def make(self, name: str, factory: Callable[..., Any], arguments: tuple[Any, ...]) -> _Raised | None:
        if isinstance(made := await self._run(factory, arguments), _Raised):
            return made
        self._parts[name] = made
        return None

    async def call(self, name: str, method: str, arguments: tuple[Any, ...]) -> Any:
        return await self._run(getattr(self._parts[name], method), arguments)

    async def call_for_two(self, name: str, method: str, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
        result = await self.call(name, method, arguments)
        return (result, None) if isinstance(result, _Raised) else result

    async def ping(self) -> None:
        pass

    async def _run(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        work = partial(function, *(self._parts[each.name] if isinstance(each, Part) else each for each in arguments))
        try:
            if inspect.iscoroutinefunction(function):
                return await work()
            return await asyncio.get_running_loop().run_in_executor(self._parts[THREAD.name], work)
        except (InputError, RunError, Outage, OSError) as error:
            return _Raised(error)


@dataclass(frozen=True, eq=False)
class RayHandle:
    name: str
    actor: Any

    async def make(self, part: str, factory: Callable[..., Any], *arguments: Any) -> None:
        await self.result(self.actor.make.remote(part, factory, arguments))

    async def call(self, part: str, method: str, *arguments: Any) -> Any:
        return await self.result(self.actor.call.remote(part, method, arguments))

    async def call_leaving(self, part: str, method: str, *arguments: Any) -> tuple[Any, Any]:
        """For a method that returns a pair. The second stays in the object store, and we get its key."""
        first, second = self.actor.call_for_two.options(num_returns=2).remote(part, method, arguments)
        return await self.result(first), second

    async def check(self) -> None:
        try:
            await asyncio.wait_for(self.result(self.actor.ping.remote()), _SILENT_S)
        except TimeoutError:
            self.kill()  # which ends every call that waits for it
            raise Outage(f"{self.name} has been silent for {_SILENT_S:g} s") from None

    def kill(self) -> None:
        ray.kill(self.actor)

    async def result(self, key: Any) -> Any:
        try:
            result = await key
        except ray.exceptions.RayTaskError:  # a bug, with its traceback
            raise
        except ray.exceptions.RayError as error:
            cause = "its machine is low on memory" if "low on memory" in str(error) else type(error).__name__
            raise Outage(f"{self.name} has died ({cause})") from None
        if isinstance(result, _Raised):
            raise result.error
        return result
