"""The tools of an MCP server, through the official SDK."""

import asyncio
import base64
import contextlib
import json
import os
import shlex
from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from strop.episodes.episode import Episode
from strop.episodes.messages import PLACEHOLDER
from strop.errors import InputError, Outage, did_you_mean, shorten
from strop.sandbox.sandbox import Sandbox
from strop.services.http import Url, bearer
from strop.settings import OneOrMany
from strop.tools.provider import Caller, Context, Provider, ToolSettings
from strop.tools.result import Observation
from strop.tools.schema import tool_schema
from strop.workers.code import UserCode
from strop.workers.host import Job
from strop.workers.tasks import run_now, uninterrupted

_START_S = 120.0
_HEALTH_S = 5.0


class McpSettings(ToolSettings):
    command: str | list[str] | None = None
    pass_env: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    url: Url | None = None
    api_key_env: str | None = None
    only: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    keep_state: bool = False

    is_service: ClassVar[bool] = True

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("mcp needs either the `command` that starts a server, or a `url`")
        self.refuse("in_process", "max_memory_mb", "name", "pass_env" if self.url else "api_key_env")
        return self


class _Connection:
    """It lives in a task of its own, since the SDK must be left by the task that entered it."""

    def __init__(self, settings: McpSettings, reconnects: bool) -> None:
        self._settings, self._reconnects = settings, reconnects
        self._place = str(settings.url or settings.command)
        self._task: asyncio.Task[None] | None = None

    async def _live(self, ready: asyncio.Future[Any]) -> None:
        try:
            async with asyncio.timeout(_START_S) as starting, self._client() as client:
                starting.reschedule(None)
                ready.set_result(client)
                await asyncio.Future()
        except Exception as error:
            if not ready.done():
                ready.set_result(Outage(f"the MCP server {self._place} does not answer: {_cause(error)}"))
        finally:
            if not ready.done():
                ready.set_result(Outage(f"the MCP server {self._place} was closed"))

    @contextlib.asynccontextmanager
    async def _client(self) -> AsyncIterator[Any]:
        import httpx2
        import mcp
        from mcp.client.streamable_http import streamable_http_client

        settings = self._settings
        async with contextlib.AsyncExitStack() as stack:
            if settings.url:
                http = httpx2.AsyncClient(headers=bearer(settings.api_key_env), timeout=None)
                server: Any = streamable_http_client(settings.url, http_client=await stack.enter_async_context(http))
            else:
                command = settings.command or []
                program, *arguments = shlex.split(command) if isinstance(command, str) else command
                environment = {name: os.environ[name] for name in settings.pass_env}
                server = mcp.StdioServerParameters(command=program, args=arguments, env=environment)
            yield await stack.enter_async_context(mcp.Client(server, cache=None))

    async def client(self) -> Any:
        if not self._task or (self._task.done() and self._reconnects):
            self._ready: asyncio.Future[Any] = asyncio.Future()
            self._task = asyncio.create_task(self._live(self._ready))
        elif self._task.done():
            raise Outage(f"the MCP server {self._place} has gone, with this episode's state")
        if isinstance(client := await asyncio.shield(self._ready), Outage):
            raise Outage(str(client))
        return client

    async def tools(self, timeout_s: float) -> list[Any]:
        client, task, tools, cursor = await self.client(), self._task, [], None
        try:
            async with asyncio.timeout(timeout_s):
                while True:
                    page = await client.list_tools(cursor=cursor)
                    tools += page.tools
                    if not (cursor := page.next_cursor):
                        return tools
        except Exception as error:
            await _end(task)
            raise Outage(f"the MCP server {self._place} does not answer: {_cause(error)}") from None

    async def call(self, name: str, arguments: dict[str, Any]) -> Observation:
        client, task = await self.client(), self._task
        try:
            async with asyncio.timeout(self._settings.timeout_s):
                result = await client.call_tool(name, arguments)
        except Exception as error:
            if task and task.done():
                raise Outage(f"the MCP server {self._place} has gone: {_cause(error)}") from None
            await self.tools(_HEALTH_S)  # only if the server is well was it this call's fault
            if isinstance(error, TimeoutError):
                return Observation(f"Error: no result within {self._settings.timeout_s:g} s", status="timeout")
            return Observation(f"Error: {_cause(error)}", status="error")
        images = [base64.b64decode(each.data) for each in result.content if each.type == "image"]
        text = "\n".join(map(_text, result.content)) or json.dumps(result.structured_content or "").strip('"')
        return Observation(text, images=images, status="error" if result.is_error else "ok")

    async def aclose(self) -> None:
        await _end(self._task)


async def _end(task: asyncio.Task[None] | None) -> None:
    if task:
        if not task.cancelling():
            task.cancel()
        await uninterrupted(asyncio.wait([task]))


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return shorten(str(error) or type(error).__name__, 1000)


def _text(part: Any) -> str:
    if part.type == "image":
        return PLACEHOLDER
    text = getattr(getattr(part, "resource", part), "text", None)
    return f"[{part.type} left out]" if text is None else str(text)


class Mcp(Provider):
    def __init__(self, settings: McpSettings, context: Context) -> None:
        super().__init__(settings, UserCode("mcp", _Connection.call), is_async=True)
        try:
            import jsonschema
            import mcp  # noqa: F401
        except ImportError as error:
            raise InputError(f"tools: mcp needs the extra `mcp`: pip install '.[mcp]' ({error})") from None
        if unset := [name for name in settings.pass_env if name not in os.environ]:
            raise InputError(f"tools: mcp is to pass on the environment variable {unset[0]}, which is not set")
        bearer(settings.api_key_env)
        self._own, self._shared = settings, _Connection(settings, reconnects=True)
        tools = {tool.name: tool for tool in run_now(self._discover())}
        for name in settings.only:
            if name not in tools:
                raise InputError(f"tools: the MCP server has no tool {name!r}. {did_you_mean(name, tools)}")
        if not (chosen := [tools[name] for name in settings.only or tools]):
            raise InputError("tools: the MCP server offers no tool")
        self.schemas = {each.name: tool_schema(each.name, each.description or "", each.input_schema) for each in chosen}
        # An empty registry keeps a schema's references from being fetched.
        from referencing import Registry

        self._validators = {
            each.name: jsonschema.Draft202012Validator(each.input_schema, registry=Registry()) for each in chosen
        }

    async def _discover(self) -> list[Any]:
        async with contextlib.aclosing(_Connection(self._own, reconnects=False)) as connection:
            return await connection.tools(_START_S)

    def problem(self, name: str, arguments: dict[str, Any]) -> str | None:
        with contextlib.suppress(Exception):  # a schema that we cannot apply is left to its server
            for error in self._validators[name].iter_errors(arguments):
                return shorten(f"{'.'.join(map(str, error.path))}: {error.message}".removeprefix(": "), 400)
        return None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with super().running(), contextlib.aclosing(self._shared):
            yield

    async def check_health(self) -> None:
        await self._shared.tools(_HEALTH_S)

    @contextlib.asynccontextmanager
    async def open(self, episode: Episode, workspace: Sandbox | None) -> AsyncIterator[Caller]:
        keeps_state = self._own.keep_state
        async with contextlib.aclosing(_Connection(self._own, reconnects=False)) as own:
            in_order = asyncio.Lock() if keeps_state else contextlib.nullcontext()

            async def call(name: str, arguments: dict[str, Any]) -> Observation:
                async with in_order:
                    job = Job(None, (own if keeps_state else self._shared, name, arguments), finish=self._finish)
                    return self._observe(await self.pool.call(job))

            yield call
