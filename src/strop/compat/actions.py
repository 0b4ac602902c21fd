"""The tools `verltool`: VerlTool's `BaseTool`s, which are given a whole turn and find their own syntax in it."""

import asyncio
import contextlib
import functools
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from strop.chat.calls import Parsed, ParsedCall, Schema
from strop.chat.inline import Inline
from strop.compat.loading import loading, module_of, source_of
from strop.compat.rows import extra_info, late_imports
from strop.episodes.episode import Episode
from strop.episodes.messages import images_of
from strop.errors import InputError
from strop.sandbox.sandbox import Sandbox
from strop.settings import LocalPath, OneOrMany
from strop.tools.functions import Functions
from strop.tools.provider import Caller, Context, Provider, ToolSettings
from strop.tools.result import Observation
from strop.workers.code import SourceFile, UserCode

_IMAGES = "images of the prompt"


class ActionSettings(ToolSettings):
    files: Annotated[list[LocalPath], OneOrMany] = Field(min_length=1)
    stops: Annotated[list[Annotated[str, Field(min_length=1)]], OneOrMany] = Field(min_length=1)

    idle_keys: ClassVar[set[str]] = {"name"}


@dataclass(frozen=True, kw_only=True)
class _WholeTurn(Inline):
    stops: tuple[str, ...]

    def openers(self, tools: Mapping[str, Schema]) -> list[str]:
        return []

    def closers(self, tools: Mapping[str, Schema]) -> list[str]:
        return list(self.stops)

    def description(self, tools: Sequence[Schema]) -> str:
        return ""

    def parse(self, text: str, tools: Mapping[str, Schema]) -> Parsed:
        ends = [text.index(stop) + len(stop) for stop in self.stops if stop in text]
        return ("", [ParsedCall(text, "act", {"action": text[: min(ends)]})]) if ends else (text, [])

    def call(self, name: str, arguments: dict[str, Any], tools: Mapping[str, Schema]) -> str:
        return str(arguments.get("action", ""))


@functools.cache
def _tool_in(file: SourceFile) -> Any:
    """One for each process, as a tool server has."""
    module = module_of(file.path, file.text, "verl_tool.servers.tools")
    classes = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__]
    if not (tools := [each for each in classes if hasattr(each, "tool_type")]):
        raise InputError(f"tools: {file.path} has no subclass of VerlTool's BaseTool")
    with loading(file.path):
        return tools[-1](num_workers=1)


def _trajectory(files: Sequence[SourceFile]) -> type:
    class Trajectory:
        def __init__(self, task: dict[str, Any]) -> None:
            images = task.get(_IMAGES)
            self._tools, self._id = list(map(_tool_in, files)), uuid.uuid4().hex
            self._extra = extra_info(task) | {"is_last_step": False, "finish": False}
            if images:
                self._extra["images"] = images

        def act(self, action: str) -> Observation:
            with late_imports():
                return self._act(action)

        def _act(self, action: str) -> Observation:
            if not (tool := next((each for each in self._tools if _understands(each, action)), None)):
                return Observation(status="malformed")
            given = [self._id], [action], [dict(self._extra)]
            is_async = hasattr(tool, "aget_observations")
            [seen], [done], [valid] = (
                asyncio.run(tool.aget_observations(*given)) if is_async else tool.get_observations(*given)
            )
            seen = seen if isinstance(seen, dict) else {"obs": seen}
            status: Any = "ok" if valid or done else "malformed"
            return Observation(seen["obs"], images=seen.get("image") or (), done=done, status=status)

        def close(self) -> None:
            for tool in self._tools:
                tool.delete_env(self._id)

    return Trajectory


def _understands(tool: Any, action: str) -> bool:
    try:
        return bool(tool.parse_action(action)[1])
    except Exception:  # as in VerlTool, a parser that fails has not matched
        return False


class Actions(Functions):
    def __init__(self, settings: ActionSettings) -> None:
        files = [SourceFile(path, source_of(path)) for path in settings.files]
        for file in files:
            _tool_in(file)
        self.own_format = _WholeTurn(("", ""), stops=tuple(settings.stops))
        super().__init__(settings, UserCode("verltool", _trajectory(files)))

    def check_row(self, row: dict[str, Any]) -> None:
        extra_info(row)

    def open(self, episode: Episode, workspace: Sandbox | None) -> contextlib.AbstractAsyncContextManager[Caller]:  # type: ignore[override]
        images = [url for message in episode.messages for url in images_of(message)]
        return super().open(replace(episode, task=episode.task | {_IMAGES: images}), workspace)

    def offers(self, row: dict[str, Any], name: str) -> bool:
        return bool(row.get("use_tool", True))


def providers(settings: ActionSettings, context: Context) -> list[Provider]:
    return [Actions(settings)]


ENTRY = ActionSettings, providers
