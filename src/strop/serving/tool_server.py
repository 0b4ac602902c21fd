"""`strop tools serve`: a toolbox behind the routes of VerlTool, Search-R1 and SandboxFusion."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Self

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from strop.chat.settings import ToolFormat
from strop.errors import Outage
from strop.sandbox.settings import SandboxSettings
from strop.serving.run_code import RunCode, run_code
from strop.serving.trajectories import Step, Trajectories
from strop.settings import OneOrMany, Settings
from strop.tools.built_in import tool_settings
from strop.tools.built_in.sandboxed import Bash, Python
from strop.tools.built_in.search import Search
from strop.tools.provider import ToolSettings
from strop.tools.toolbox import Toolbox
from strop.workers.tasks import together

_HEALTH_S = 20.0


class ToolServerSettings(Settings):
    tools: Annotated[list[Annotated[ToolSettings, tool_settings]], OneOrMany] = Field(min_length=1)
    sandbox: SandboxSettings = Field(default_factory=SandboxSettings)
    tool_format: ToolFormat = "auto"
    max_queue: PositiveInt = 256
    max_episodes: PositiveInt = 10_000
    expire_after_s: PositiveFloat = 1800.0


class _Observe(BaseModel):
    trajectory_ids: list[str] = Field(min_length=1)
    actions: list[str]
    extra_fields: list[dict[str, Any]] | None = None
    finish: list[bool] | None = None
    is_last_step: list[bool] | None = None
    call_numbers: list[NonNegativeInt] | None = None

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        if uneven := [key for key, items in self if items is not None and len(items) != len(self.trajectory_ids)]:
            raise ValueError(f"{uneven[0]} must be as long as trajectory_ids")
        return self

    def steps(self) -> list[Step]:
        no = [False] * len(self.actions)
        rows, numbers = self.extra_fields or [{} for _ in no], self.call_numbers or itertools.repeat(None)
        flags = self.finish or no, self.is_last_step or no
        return list(map(Step, self.trajectory_ids, self.actions, rows, numbers, *flags))


class _Retrieve(BaseModel):
    queries: list[str]
    topk: int | None = Field(default=None, ge=0, le=10_000)
    return_scores: bool = False


class ToolServer:
    def __init__(self, settings: ToolServerSettings) -> None:
        self._toolbox = Toolbox(settings.tools, settings.sandbox, settings.tool_format)
        self._trajectories = Trajectories(self._toolbox, settings.expire_after_s)
        self._max_queue, self._queued, self._started = settings.max_queue, 0, time.monotonic()
        self._max_episodes = min(settings.max_episodes, self._toolbox.max_episodes)
        self.names = self._toolbox.chosen(None)
        self.app = FastAPI(openapi_url=None)
        self.app.post("/get_observation")(self._get_observation)
        self.app.get("/health")(self._health)
        providers = self._toolbox.providers
        if searches := [each for each in providers if isinstance(each, Search)]:
            self._search = searches[0]
            self.app.post("/retrieve")(self._retrieve)
        if runners := [each.settings for each in providers if isinstance(each, Python | Bash)]:
            self._running, self._max_memory_mb = asyncio.Semaphore(runners[0].max_concurrent), runners[0].max_memory_mb
            self.app.post("/run_code")(self._run_code)
            self.app.get("/v1/ping")(lambda: "pong")

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._toolbox.running(), self._trajectories.running():
            yield

    @contextlib.contextmanager
    def _admitted(self, calls: int, episodes: int = 0) -> Iterator[None]:
        """All of a request or none of it, so that its caller can simply send it again."""
        if episodes > self._max_episodes:
            raise HTTPException(413, f"this server holds at most {self._max_episodes} episodes")
        is_full = calls and self._queued and self._queued + calls > self._max_queue
        if is_full or (episodes and self._trajectories.open + episodes > self._max_episodes):
            raise HTTPException(
                429, f"the server is full of {'calls' if is_full else 'episodes'}", {"Retry-After": "1"}
            )
        self._queued += calls
        try:
            yield
        finally:
            self._queued -= calls

    async def _get_observation(self, asked: _Observe, request: Request) -> JSONResponse:
        steps, started = asked.steps(), time.monotonic()
        with self._admitted(sum(not step.finish for step in steps), self._trajectories.new_among(steps)):
            replies = await asyncio.gather(*map(self._trajectories.begin, steps))
        if not asked.call_numbers and not await request.is_disconnected():
            for step in steps:
                self._trajectories.delivered(step)
        return JSONResponse(
            {
                "observations": [reply.observation for reply in replies],
                "dones": [reply.done for reply in replies],
                "valids": [reply.valid for reply in replies],
                "processing_time_ms": 1000 * (time.monotonic() - started),
            }
        )

    async def _retrieve(self, asked: _Retrieve) -> dict[str, Any]:
        top_k = asked.topk or self._search.top_k
        with self._admitted(len(asked.queries)):
            try:
                found = await together(self._search.hits(query, top_k) for query in asked.queries)
            except Outage as outage:
                raise HTTPException(503, str(outage)) from None
        return {
            "result": [
                [{"document": row, "score": score} if asked.return_scores else row for row, score in hits]
                for hits in found
            ]
        }

    async def _run_code(self, asked: RunCode) -> dict[str, Any]:
        with self._admitted(1):
            async with self._running:
                return await run_code(asked, self._toolbox.services.sandboxes, self._max_memory_mb)

    async def _health(self) -> JSONResponse:
        """It tries what the tools stand on, and does not merely say that this process is up."""
        problems = [f"the last calls of {name} were outages" for name in self._trajectories.failing_tools()]
        try:
            async with asyncio.timeout(_HEALTH_S):
                await self._toolbox.check_health()
        except (Outage, TimeoutError) as error:
            problems.append(str(error) or f"a check took more than {_HEALTH_S:g} s")
        report = {
            "status": "unhealthy" if problems else "healthy",
            "problems": problems,
            "tools": self.names,
            "concurrent_requests": self._queued,
            "max_concurrent": self._max_queue,
            "episodes": self._trajectories.open,
            "uptime_seconds": time.monotonic() - self._started,
            "schemas": self._trajectories.schemas,
        }
        return JSONResponse(report, 503 if problems else 200)
