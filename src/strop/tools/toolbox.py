"""The recipe's tools, and one episode's use of them."""

import asyncio
import contextlib
import copy
import inspect
import logging
import math
import re
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import PositiveInt

from strop.episodes.episode import Call, CallStatus, Episode
from strop.errors import InputError, Outage, RunError, did_you_mean, shorten
from strop.tools.calculator import calculator
from strop.tools.result import ToolResult, as_result
from strop.tools.schema import Signature, taking_json
from strop.workers.code import find, is_async
from strop.workers.host import Job, Outcome
from strop.workers.pool import Caller, CodeSettings, Pool
from strop.workers.tasks import to_the_end, together

log = logging.getLogger(__name__)

BUILT_IN: dict[str, Callable[..., Any]] = {"calculator": calculator}


class ToolSettings(CodeSettings):
    max_output_chars: PositiveInt = 10_000


class Provider:
    """One entry of the recipe's `tools`: a function, or a class whose public methods are tools."""

    def __init__(self, settings: ToolSettings) -> None:
        self.settings = settings
        self.code = find(settings.use, "tools", BUILT_IN)
        target = self.code.load()
        self.keeps_state = inspect.isclass(target)
        self.takes_task = self.keeps_state and bool(inspect.signature(target).parameters)
        functions = _methods(target) if self.keeps_state else {self.code.name: target}
        if not functions:
            raise InputError(f"tools: the class {self.code.name} has no public method to offer as a tool")
        self.signatures = {
            name: Signature(
                name, function, self.keeps_state and inspect.isfunction(inspect.getattr_static(target, name))
            )
            for name, function in functions.items()
        }
        all_async = all(map(is_async, functions.values()))
        self.pool = Pool(
            self.code,
            settings,
            is_async=all_async,
            keeps_state=self.keeps_state,
            main_thread=False,
            imports=[taking_json.__module__, as_result.__module__],
        )


def _methods(cls: type) -> dict[str, Callable[..., Any]]:
    names = dict.fromkeys(name for base in reversed(cls.__mro__) for name in vars(base))
    public = [name for name in names if not name.startswith("_") and name != "close"]
    return {name: getattr(cls, name) for name in public if inspect.isroutine(getattr(cls, name))}


@dataclass(frozen=True)
class Request:
    """A call as the policy wrote it. `error` says why it could not be parsed."""

    name: str
    arguments: dict[str, Any]
    error: str | None = None


class Toolbox:
    def __init__(self, settings: Sequence[ToolSettings]) -> None:
        self.providers = [Provider(each) for each in settings]
        self._provider_of: dict[str, Provider] = {}
        for provider in self.providers:
            for name in provider.signatures:
                if not re.fullmatch(r"\w+", name):
                    raise InputError(f"tools: {name!r} cannot be a tool's name; use a function defined with `def`")
                if self._provider_of.setdefault(name, provider) is not provider:
                    raise InputError(f"tools: two tools are called {name!r}; rename one")

    def chosen(self, names: Sequence[str] | None) -> list[str]:
        """The tools that a row asks for, in the recipe's order. A class's name stands for all of its methods."""
        known = {*self._provider_of, *(provider.code.name for provider in self.providers)}
        for name in names or ():
            if name not in known:
                raise InputError(f"the recipe has no tool {name!r}. {did_you_mean(name, known)}")
        return [
            name
            for name, provider in self._provider_of.items()
            if names is None or name in names or provider.code.name in names
        ]

    def schemas(self, names: Sequence[str]) -> list[dict[str, Any]]:
        return [self._provider_of[name].signatures[name].schema for name in names]

    @contextlib.asynccontextmanager
    async def open(self, episode: Episode, names: Sequence[str]) -> AsyncIterator["Tools"]:
        """The named tools for one episode. Its instances are closed however the episode ends."""
        providers = {name: self._provider_of[name] for name in names}
        async with contextlib.AsyncExitStack() as stack:
            callers: dict[Provider, Caller] = {}
            # Always in the recipe's order, so that episodes waiting for instances cannot block each other for good.
            for provider in dict.fromkeys(providers.values()):
                if provider.keeps_state:
                    callers[provider] = await stack.enter_async_context(_instance(provider, episode))
                else:
                    callers[provider] = provider.pool.call
            yield Tools(episode, providers, callers)


@contextlib.asynccontextmanager
async def _instance(provider: Provider, episode: Episode) -> AsyncIterator[Caller]:
    name = provider.code.name
    async with provider.pool.lease() as call:
        try:
            made = await call(Job("__init__", (copy.deepcopy(episode.task),) if provider.takes_task else ()))
            if made.status in ("outage", "timeout"):
                raise Outage(f"{name} did not start: {made.cause or 'it timed out'}")
            if made.status != "ok":
                raise RunError(f"The tool {name} did not start on {episode.origin}:\n{made.traceback or made.cause}")
            yield partial(_in_order, asyncio.Lock(), call)
        finally:
            closed = await to_the_end(call(Job("close")))
            if closed.status != "ok":
                episode.notes[f"{name}.close"] = closed.cause or closed.status
                log.warning("%s could not be closed (%s).", name, closed.cause or closed.status)


async def _in_order(lock: asyncio.Lock, call: Caller, job: Job) -> Outcome:
    """Calls on one instance run in the order in which the policy wrote them."""
    async with lock:
        return await call(job)


class Tools:
    def __init__(self, episode: Episode, providers: dict[str, Provider], callers: dict[Provider, Caller]) -> None:
        self._episode, self._providers, self._callers = episode, providers, callers

    async def run(self, requests: Sequence[Request]) -> list[ToolResult]:
        """Runs one turn's calls in parallel and records them. The policy's mistakes come back as results."""
        finished = await together(map(self._run, requests))
        self._episode.calls += [call for call, _ in finished]
        for call, result in finished:
            if call.status == "outage":
                raise Outage(f"{call.tool}: {result.text}")
            if result.reward is not None:
                if not math.isfinite(result.reward):
                    raise RunError(f"The tool {call.tool} gave a reward that is no number on {self._episode.origin}.")
                parts, part = self._episode.reward_parts, f"tool/{call.tool}"
                parts[part] = parts.get(part, 0.0) + result.reward
                if turns := len(self._episode.turns):
                    self._episode.reward_turn(turns - 1, result.reward)
        return [result for _, result in finished]

    async def _run(self, request: Request) -> tuple[Call, ToolResult]:
        if problem := request.error or self._problem(request):
            return Call(shorten(request.name, 64), "malformed"), ToolResult(f"Error: {problem}")
        provider = self._providers[request.name]
        settings = provider.settings
        finish = partial(as_result, max_chars=settings.max_output_chars)
        job = Job(request.name if provider.keeps_state else None, (request.arguments,), taking_json, finish)
        outcome = await self._callers[provider](job)
        cause = f"no result within {settings.timeout_s:g} s" if outcome.status == "timeout" else outcome.cause
        result, truncated = outcome.value if outcome.status == "ok" else finish(f"Error: {cause}")
        status: CallStatus = "error" if outcome.status == "crashed" else outcome.status
        return Call(request.name, status, outcome.seconds, truncated), result

    def _problem(self, request: Request) -> str | None:
        if request.name not in self._providers:
            return f"there is no tool {shorten(request.name, 64)!r}. Tools: {', '.join(self._providers) or 'none'}."
        problem = self._providers[request.name].signatures[request.name].problem(request.arguments)
        return problem and f"wrong arguments for {request.name}. {problem}"
