"""The tools `verl`: those of a tool configuration file, and function tools."""

import asyncio
import contextlib
import copy
import importlib
import inspect
import json
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, Self

from pydantic import PositiveInt, model_validator

from strop.compat import stock
from strop.compat.loading import class_named, entries, loading, module_of, source_of
from strop.compat.reward import note_step
from strop.episodes.episode import Episode
from strop.episodes.image_files import opened
from strop.episodes.messages import images_of
from strop.errors import InputError
from strop.services.sandbox.sandbox import Sandbox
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
    default_agent: Literal["tool_agent", "single_turn_agent"] = "tool_agent"
    max_output_chars: PositiveInt = 10_000
    keep: Literal["start", "ends", "end"] = "ends"

    idle_keys: ClassVar[set[str]] = {"in_process", "max_memory_mb", "name"}

    @model_validator(mode="after")
    def _has_a_file(self) -> Self:
        if not (self.config or self.functions):
            raise ValueError("verl needs a `config` file of tools, or a file of `functions`")
        return self


def uses_tools(row: dict[str, Any], default_agent: str) -> bool:
    if (agent := row.get("agent_name") or default_agent) not in ("tool_agent", "single_turn_agent"):
        raise InputError(f"its agent_name is {agent!r}. Write that loop as a strop `agent`, and remove the field.")
    return bool(agent == "tool_agent")


class VerlTools(Provider):
    """One entry of a configuration. A stock tool runs as the provider of ours that it is mapped to."""

    def __init__(self, settings: VerlToolSettings, schemas: list[dict[str, Any]], runs: Execute | stock.Mapped) -> None:
        self._own, self._runs = settings, runs
        self.schemas = {schema["function"]["name"]: schema for schema in schemas}
        super().__init__(settings, UserCode(next(iter(self.schemas), "verl"), _awaited), is_async=True)

    def offers(self, row: dict[str, Any], name: str) -> bool:
        selected = (row.get("extra_info") or {}).get("tool_selection")
        return uses_tools(row, self._own.default_agent) and (not selected or name in selected)

    def running(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._runs.provider.running() if isinstance(self._runs, stock.Mapped) else super().running()

    @contextlib.asynccontextmanager
    async def open(self, episode: Episode, workspace: Sandbox | None) -> AsyncIterator[Caller]:
        if isinstance(runs := self._runs, stock.Mapped):
            async with runs.provider.open(episode, workspace) as inner:

                async def mapped(name: str, arguments: dict[str, Any]) -> Observation:
                    return self._cut(await runs.call(inner, name, arguments))

                yield mapped
            return
        given = copy.deepcopy((episode.task.get("extra_info") or {}).get("tools_kwargs") or {})
        data = _AgentData(episode, uuid.uuid4().hex, given, {})

        async def call(name: str, arguments: dict[str, Any]) -> Observation:
            job = Job(None, (partial(runs, arguments, given.get(name) or {}, data),), finish=_observation)
            result = self._observe(await self.pool.call(job))
            note_step(episode, "tool_rewards", result.reward)  # verl hands these to the reward, and adds none
            return self._cut(replace(result, reward=None))

        yield call

    def _cut(self, result: Observation) -> Observation:
        text, most = result.text, self._own.max_output_chars
        if len(text) <= most:
            return result
        start, end = {"start": (most, 0), "ends": (most // 2, most // 2), "end": (0, most)}[self._own.keep]
        parts = [text[:start]] * bool(start) + ["(truncated)"] + [text[len(text) - end :]] * bool(end)
        return replace(result, text="...".join(parts), truncated=True)


@dataclass
class _AgentData:
    episode: Episode
    request_id: str
    tools_kwargs: dict[str, Any]
    extra_fields: dict[str, Any]

    @property
    def messages(self) -> list[dict[str, Any]]:
        return copy.deepcopy(self.episode.messages)

    @property
    def image_data(self) -> list[Any]:
        return [opened(url) for message in self.episode.messages for url in images_of(message)]


async def _awaited(work: Callable[[], Awaitable[Any]]) -> Any:
    return await work()


def _observation(returned: Any) -> Observation:
    response, reward, *_ = *(returned if isinstance(returned, tuple) else (returned,)), None
    if not hasattr(response, "text"):
        response = SimpleNamespace(text=json.dumps(response) if isinstance(response, dict) else response)
    if getattr(response, "video", None):
        raise InputError("a tool cannot return a video")
    return observed(Observation(response.text, images=getattr(response, "image", None) or (), reward=reward), 10**7)


async def _by_instance(tool: Any, arguments: dict[str, Any], given: dict[str, Any], data: _AgentData) -> Any:
    """As in verl, an instance lasts for one call."""
    created = await tool.create(create_kwargs=given.get("create_kwargs", {}))
    instance = created[0] if isinstance(created, tuple) else created
    try:
        return await tool.execute(instance, arguments, agent_data=data)
    finally:
        await tool.release(instance)


async def _by_function(function: Any, arguments: dict[str, Any], given: dict[str, Any], data: _AgentData) -> Any:
    is_async = inspect.iscoroutinefunction(function)
    return await (function(**arguments) if is_async else asyncio.to_thread(function, **arguments))


def _plain(schema: Any) -> dict[str, Any]:
    plain: dict[str, Any] = {"type": "function"} | schema.model_dump(exclude_unset=True, exclude_none=True)
    plain["function"].setdefault("description", "")
    plain["function"].setdefault("parameters", {"type": "object", "properties": {}})
    return plain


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
        with loading(path):
            registry = importlib.import_module("verl.tools.function_tool").FUNCTION_TOOL_REGISTRY
            own = vars(module_of(path, source_of(path))).values()
            tools = [tool for tool in registry.values() if any(tool.fn is each for each in own)]
        if not tools:
            raise InputError(f"tools: {path} has no function with `@function_tool`")
        found += [VerlTools(settings, [_plain(each.tool_schema)], partial(_by_function, each.fn)) for each in tools]
    return found


ENTRY = VerlToolSettings, providers
