"""Tools that are Python code: a function, or a class that keeps state for one episode."""

import asyncio
import contextlib
import copy
import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from strop.episodes.episode import Episode
from strop.errors import InputError, Outage, RunError
from strop.sandbox.sandbox import Sandbox
from strop.tools.provider import Caller, Provider, ToolSettings
from strop.tools.result import Observation
from strop.tools.schema import Signature, taking_json
from strop.workers.code import UserCode, is_async
from strop.workers.host import Job, Outcome
from strop.workers.tasks import uninterrupted

log = logging.getLogger(__name__)

Run = Callable[[Job], Awaitable[Outcome]]


class Functions(Provider):
    def __init__(self, settings: ToolSettings, code: UserCode) -> None:
        target = code.load()
        self._is_class = inspect.isclass(target)
        self._takes_task = self._is_class and bool(inspect.signature(target).parameters)
        if self._is_class and settings.name:
            raise InputError(f"tools: the tools of the class {code.name} have its methods' names; remove `name`")
        functions = _methods(target) if self._is_class else {settings.name or code.name: target}
        if not functions:
            raise InputError(f"tools: the class {code.name} has no public method to offer as a tool")
        self._signatures = {
            name: Signature(name, function, self._is_class and inspect.isfunction(inspect.getattr_static(target, name)))
            for name, function in functions.items()
        }
        self.schemas = {name: signature.schema for name, signature in self._signatures.items()}
        super().__init__(settings, code, all(map(is_async, functions.values())), self._is_class)

    def hidden_arguments(self, row: dict[str, Any], workspace: Sandbox | None) -> dict[str, Any]:
        """What a built-in function gets in each episode, unseen by the policy. `partial` keeps it out of the schema."""
        return {}

    def problem(self, name: str, arguments: dict[str, Any]) -> str | None:
        return self._signatures[name].problem(arguments)

    def check_row(self, row: dict[str, Any]) -> None:
        self.hidden_arguments(row, None)

    @contextlib.asynccontextmanager
    async def open(self, episode: Episode, workspace: Sandbox | None) -> AsyncIterator[Caller]:
        prepare = partial(taking_json, **self.hidden_arguments(episode.task, workspace))
        async with self._instance(episode) if self._is_class else contextlib.nullcontext(self.pool.call) as run:

            async def call(name: str, arguments: dict[str, Any]) -> Observation:
                job = Job(name if self._is_class else None, (arguments,), prepare, self._finish)
                return self._observe(await run(job))

            yield call

    @contextlib.asynccontextmanager
    async def _instance(self, episode: Episode) -> AsyncIterator[Run]:
        name = self.name
        async with self.pool.lease() as run:
            try:
                made = await run(Job("__init__", (copy.deepcopy(episode.task),) if self._takes_task else ()))
                if made.status in ("outage", "timeout"):
                    raise Outage(f"{name} did not start: {made.cause or 'it timed out'}")
                if made.status != "ok":
                    raise RunError(
                        f"The tool {name} did not start on {episode.origin}:\n{made.traceback or made.cause}"
                    )
                yield partial(_in_order, asyncio.Lock(), run)
            finally:
                closed = await uninterrupted(run(Job("close")))
                if closed.status != "ok":
                    episode.notes[f"{name}.close"] = closed.cause or closed.status
                    log.warning("%s could not be closed (%s).", name, closed.cause or closed.status)


def _methods(cls: type) -> dict[str, Callable[..., Any]]:
    names = dict.fromkeys(name for base in reversed(cls.__mro__) for name in vars(base))
    public = [name for name in names if not name.startswith("_") and name != "close"]
    return {name: getattr(cls, name) for name in public if inspect.isroutine(getattr(cls, name))}


async def _in_order(lock: asyncio.Lock, run: Run, job: Job) -> Outcome:
    """Calls on one instance run in the order in which the policy wrote them."""
    async with lock:
        return await run(job)
