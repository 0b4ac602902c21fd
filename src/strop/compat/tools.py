"""The tools `verl`: those of a tool configuration file, and function tools."""

import asyncio
import contextlib
import functools
import importlib
import inspect
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, Self

from pydantic import PositiveInt, model_validator

from strop.compat import stock
from strop.compat.loading import class_named, entries, loading, module_of, source_of
from strop.compat.rows import Agent, AgentData, agent_data, extra_info, has_many_turns, late_imports
from strop.episodes.episode import Episode
from strop.errors import InputError
from strop.sandbox.sandbox import Sandbox
from strop.settings import LocalPath
from strop.tools.provider import Caller, Context, Provider, ToolSettings
from strop.tools.result import Observation, observed
from strop.workers.code import UserCode
from strop.workers.host import Job

Execute = Callable[[dict[str, Any], dict[str, Any], Any], Awaitable[Any]]
"""Takes a call's arguments, the row's `tools_kwargs` for the tool, and verl's `agent_data`."""


class VerlToolSettings(ToolSettings):
    config: LocalPath | None = None
    functions: LocalPath | None = None
    default_agent: Agent = "tool_agent"
    max_output_chars: PositiveInt = 10_000
    keep: Literal["start", "ends", "end"] = "ends"

    idle_keys: ClassVar[set[str]] = {"in_process", "max_memory_mb", "name"}

    @model_validator(mode="after")
    def _has_a_file(self) -> Self:
        if not (self.config or self.functions):
            raise ValueError("verl needs a `config` file of tools, or a file of `functions`")
        return self


class VerlTools(Provider):
    """One entry of a configuration. A stock tool runs as the provider of ours that it is mapped to."""

    def __init__(self, settings: VerlToolSettings, schemas: list[dict[str, Any]], runs: Execute | stock.Mapped) -> None:
        self._own, self._runs = settings, runs
        self.schemas = {schema["function"]["name"]: schema for schema in schemas}
        super().__init__(settings, UserCode(next(iter(self.schemas), "verl"), _awaited), is_async=True)

    def offers(self, row: dict[str, Any], name: str) -> bool:
        selected = extra_info(row).get("tool_selection")
        return has_many_turns(row, self._own.default_agent) and (not selected or name in selected)

    def check_row(self, row: dict[str, Any]) -> None:
        extra_info(row, "tools_kwargs")

    def running(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._runs.provider.running() if isinstance(self._runs, stock.Mapped) else super().running()

    @contextlib.asynccontextmanager
    async def open(self, episode: Episode, workspace: Sandbox | None) -> AsyncIterator[Caller]:
        data, runs = agent_data(episode), self._runs
        ours: Any = (
            runs.provider.open(episode, workspace) if isinstance(runs, stock.Mapped) else contextlib.nullcontext()
        )
        async with ours as inner:

            async def call(name: str, arguments: dict[str, Any]) -> Observation:
                if isinstance(runs, stock.Mapped):
                    result = await runs.call(inner, name, arguments)
                else:
                    work = partial(runs, arguments, data.tools_kwargs.get(name) or {}, data)
                    result = self._observe(await self.pool.call(Job(None, (work,), finish=_observation)))
                data.note("tool_rewards", result.reward or 0.0)  # verl hands these to the reward, and adds none
                return self._cut(replace(result, reward=None))

            yield call

    def _cut(self, result: Observation) -> Observation:
        text, most = result.text, self._own.max_output_chars
        if len(text) <= most:
            return result
        start, end = {"start": (most, 0), "ends": (most // 2, most // 2), "end": (0, most)}[self._own.keep]
        parts = [text[:start]] * bool(start) + ["(truncated)"] + [text[len(text) - end :]] * bool(end)
        return replace(result, text="...".join(parts), truncated=True)


async def _awaited(work: Callable[[], Awaitable[Any]]) -> Any:
    with late_imports():
        return await work()


def _observation(returned: Any) -> Observation:
    response, reward, *_ = *(returned if isinstance(returned, tuple) else (returned,)), None
    if not hasattr(response, "text"):
        text = json.dumps(response, ensure_ascii=False) if isinstance(response, dict) else str(response)
        response = SimpleNamespace(text=text)
    if getattr(response, "video", None):
        raise InputError("a tool cannot return a video")
    return observed(Observation(response.text, images=getattr(response, "image", None) or (), reward=reward), 10**7)


async def _by_instance(tool: Any, arguments: dict[str, Any], given: dict[str, Any], data: AgentData) -> Any:
    """As in verl, an instance lasts for one call."""
    created = await tool.create(create_kwargs=given.get("create_kwargs", {}))
    instance = created[0] if isinstance(created, tuple) else created
    try:
        return await tool.execute(instance, arguments, agent_data=data)
    finally:
        await tool.release(instance)


async def _by_function(function: Any, arguments: dict[str, Any], given: dict[str, Any], data: AgentData) -> Any:
    is_async = inspect.iscoroutinefunction(function)
    return await (function(**arguments) if is_async else asyncio.to_thread(function, **arguments))


def _plain(schema: Any) -> dict[str, Any]:
    plain: dict[str, Any] = {"type": "function"} | schema.model_dump(exclude_unset=True, exclude_none=True)
    plain["function"].setdefault("description", "")
    plain["function"].setdefault("parameters", {"type": "object", "properties": {}})
    return plain


@functools.cache
def _function_tools(path: str, text: str) -> list[Any]:
    with loading(path):
        registry = importlib.import_module("verl.tools.function_tool").FUNCTION_TOOL_REGISTRY
        before = dict(registry)
        module_of(path, text)
    if not (tools := [tool for name, tool in registry.items() if before.get(name) is not tool]):
        raise InputError(f"tools: {path} has no function with `@function_tool`")
    return tools


def providers(settings: VerlToolSettings, context: Context) -> list[Provider]:
    found: list[Provider] = []
    for entry in entries(config := Path(settings.config), "tools") if settings.config else ():
        if mapped := stock.mapped(entry, config, context):
            found += [VerlTools(settings, each.schemas, each) for each in mapped]
            continue
        cls = stock.CLASSES.get(entry["class_name"]) or class_named(entry["class_name"], config)
        with loading(f"{config.name}: {entry['class_name']}"):
            kind, schema = (
                importlib.import_module("verl.tools.schemas").OpenAIFunctionToolSchema,
                entry.get("tool_schema"),
            )
            tool = cls(config=entry.get("config") or {}, tool_schema=schema and kind.model_validate(schema))
            found.append(VerlTools(settings, [_plain(tool.tool_schema)], partial(_by_instance, tool)))
    if path := settings.functions:
        tools = _function_tools(path, source_of(path))
        found += [VerlTools(settings, [_plain(each.tool_schema)], partial(_by_function, each.fn)) for each in tools]
    return found


ENTRY = VerlToolSettings, providers
