"""The tools of a server that speaks `/get_observation`: `strop tools serve`, or VerlTool's."""

import asyncio
import contextlib
import json
import re
import uuid
from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveFloat, PositiveInt

from strop.episodes.episode import CallStatus, Episode
from strop.errors import InputError, Outage
from strop.sandbox.sandbox import Sandbox
from strop.services.http import Answer, Http, Refused, Url, bearer
from strop.settings import OneOrMany
from strop.tools.provider import Caller, Context, Provider, ToolSettings
from strop.tools.result import Observation
from strop.tools.schema import Schema, tool_schema
from strop.workers.code import UserCode
from strop.workers.host import Job
from strop.workers.local import Local
from strop.workers.tasks import run_now, uninterrupted

_FAREWELL_S = 2.0
_PYTHON = ("python", "code", "Run Python code, and return what it prints.")
_SEARCH = ("search", "query", "Search for passages.")
_VERL_TOOL = {
    **dict.fromkeys(("python_code", "ipython_code", "python_oj", "sandbox_fusion"), _PYTHON),
    **dict.fromkeys(("search_retrieval", "google_search", "bing_search"), _SEARCH),
    "bash_terminal": ("bash", "command", "Run a bash command, and return its output."),
    "sql": ("sql", "query", "Run one SQLite query on the task's database."),
}
"""Its server lists only the types of its tools. For each: the tag that it looks for, an argument and a description."""
_WRAPPED = re.compile(
    r"\s*<(result|output|o|information|observation)>\n?(.*?)\n?(?:<reminder>[^<]*</reminder>)?</\1>\s*", re.S
)


class RemoteSettings(ToolSettings):
    url: Url
    api_key_env: str | None = None
    timeout_s: PositiveFloat = 120.0
    max_concurrent: PositiveInt = 256

    is_service: ClassVar[bool] = True
    idle_keys: ClassVar[set[str]] = {"in_process", "max_memory_mb"}


class _Health(Answer):
    tools: list[str]
    schemas: list[Schema] | None = None
    """Only strop's server has them."""


class _Seen(Answer):
    obs: str
    image: Annotated[list[Annotated[str, Field(pattern="^data:")]], OneOrMany] = Field(default_factory=list)
    reward: float | None = None
    status: CallStatus | None = None
    truncated: bool = False
    notes: dict[str, str] = Field(default_factory=dict)
    error: str | None = None
    invalid_reason: str | None = None


class _Step(Answer):
    observations: tuple[_Seen | str]
    dones: tuple[bool]
    valids: tuple[bool]


class _Trajectory:
    """One episode on the server. Calls are numbered, so that strop's server knows a repeat, and a loss of its own."""

    def __init__(self, remote: "Remote", row: dict[str, Any]) -> None:
        self._remote, self._row, self._id = remote, row, uuid.uuid4().hex
        self.calls = 0

    async def call(self, name: str, arguments: dict[str, Any]) -> Observation:
        if self._remote.is_strop:
            seen, done, _ = await self._step(
                f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
            )
            text = seen.error or seen.obs
            return Observation(
                text,
                images=seen.image,
                reward=seen.reward,
                done=done,
                status=seen.status or "ok",
                truncated=seen.truncated,
            )
        seen, done, valid = await self._step(f"<{name}>{next(iter(arguments.values()))}</{name}>")
        if seen.error:  # its tool raised
            raise Outage(f"{self._remote.url}: {seen.error}")
        text = wrapped[2] if (wrapped := _WRAPPED.fullmatch(seen.obs)) else seen.obs or seen.invalid_reason or ""
        return Observation(text, images=seen.image, reward=seen.reward, done=done, status="ok" if valid else "error")

    async def finish(self) -> dict[str, str]:
        seen, _, _ = await self._step("", finish=[True], is_last_step=[True])
        if seen.status == "outage":
            raise Outage(f"{self._remote.url}: {seen.error}")
        return seen.notes

    async def _step(self, action: str, **flags: list[bool]) -> tuple[_Seen, bool, bool]:
        remote, row = self._remote, self._row
        fields = ({} if self.calls else row) if remote.is_strop else row.get("extra_info", row)
        body = {
            "trajectory_ids": [self._id],
            "actions": [action],
            "extra_fields": [fields],
            "call_numbers": [self.calls],
        }
        self.calls += 1
        url = f"{remote.url}/get_observation"
        answer = await remote.http.ask(
            url,
            body | flags,
            timeout_s=remote.settings.timeout_s,
            headers=remote.headers,
            repeatable=remote.is_strop,
            # Episodes that wait for room on the server must not keep out those that are about to make some.
            slot=contextlib.nullcontext if flags else remote.pool.slot,
        )
        step = _Step.of(url, answer)
        [seen], [done], [valid] = step.observations, step.dones, step.valids
        return _Seen(obs=seen) if isinstance(seen, str) else seen, done, valid


class Remote(Provider):
    def __init__(self, settings: RemoteSettings, context: Context) -> None:
        super().__init__(settings, UserCode("remote", _Trajectory.call), is_async=True)
        self.url, self.headers = settings.url.removesuffix("/get_observation"), bearer(settings.api_key_env)
        self.http = context.services.http
        health = run_now(self._discover())
        self.is_strop = health.schemas is not None
        if self.is_strop and settings.name:
            raise InputError("tools: strop's tool server names its tools itself; remove `name`")
        schemas = health.schemas or _of_verl_tool(health.tools, settings.name)
        self.schemas = {schema["function"]["name"]: schema for schema in schemas}

    async def _discover(self) -> _Health:
        async with contextlib.aclosing(Http()) as http:
            try:
                return await self._health(http)
            except Refused as refused:
                if refused.status not in (401, 403):
                    raise
                raise InputError(f"tools: {refused}. `api_key_env` names the variable that holds its token.") from None

    async def _health(self, http: Http) -> _Health:
        url = f"{self.url}/health"
        return _Health.of(url, await http.ask(url, timeout_s=self.settings.timeout_s, headers=self.headers))

    async def check_health(self) -> None:
        await self._health(self.http)

    def problem(self, name: str, arguments: dict[str, Any]) -> str | None:
        [*keys] = self.schemas[name]["function"]["parameters"].get("properties", ())
        return None if self.is_strop or [*arguments] == keys else f"It takes just {keys[0]}."

    @contextlib.asynccontextmanager
    async def open(self, episode: Episode, workspace: Sandbox | None) -> AsyncIterator[Caller]:
        trajectory, in_order = _Trajectory(self, episode.task), asyncio.Lock()

        async def call(name: str, arguments: dict[str, Any]) -> Observation:
            async with in_order:
                outcome = await Local(trajectory.call, False).run(
                    Job(None, (name, arguments), finish=self._finish), None
                )
            return self._observe(outcome)

        try:
            yield call
        except BaseException:
            if trajectory.calls:  # if this fails too, the state expires by itself
                with contextlib.suppress(Outage, TimeoutError):
                    await uninterrupted(asyncio.wait_for(trajectory.finish(), _FAREWELL_S))
            raise
        if trajectory.calls:
            episode.notes |= await trajectory.finish()


def _of_verl_tool(types: list[str], name: str | None) -> list[Schema]:
    types = [each for each in types if each != "finish"]
    unknown = [each for each in types if each not in _VERL_TOOL]
    if len(unknown) != bool(name) or not types:
        raise InputError(
            f"tools: the VerlTool server has {', '.join(types) or 'no tools'}. `name` gives the tag of just one whose "
            f"type is not among {', '.join(_VERL_TOOL)}."
        )
    described = [_VERL_TOOL.get(each, (str(name), "text", "")) for each in types]
    return [
        tool_schema(tag, description, {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]})
        for tag, key, description in described
    ]
