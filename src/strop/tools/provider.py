"""One entry of the recipe's `tools`. It offers one tool or several, under limits that all episodes share."""

import abc
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from pydantic import PositiveInt

from strop.episodes.episode import CallStatus, Episode
from strop.sandbox.sandbox import Sandbox
from strop.shared_services import Services
from strop.tools.result import Observation, observed
from strop.tools.schema import Schema, taking_json
from strop.workers.code import UserCode
from strop.workers.host import Outcome
from strop.workers.pool import CodeSettings, Pool

Caller = Callable[[str, dict[str, Any]], Awaitable[Observation]]
"""Takes a tool's name and its arguments."""


class ToolSettings(CodeSettings):
    name: str | None = None
    max_output_chars: PositiveInt = 10_000

    keeps_end: ClassVar[bool] = False
    """Whether output that is too long is cut in the middle, since an error would be at its end."""

    @property
    def needs_workspace(self) -> bool:
        return False


@dataclass(frozen=True)
class Context:
    """What a built-in tool is made with, besides its own settings."""

    services: Services
    tool_format: str
    has_workspace: bool


class Provider(abc.ABC):
    schemas: dict[str, Schema]
    """By the tool's name."""
    uses_workspace = False
    own_format: Any = None
    """An inline format to be called in, in place of the recipe's."""

    def __init__(self, settings: ToolSettings, code: UserCode, is_async: bool, keeps_state: bool = False) -> None:
        self.settings, self.name = settings, settings.name or code.name
        imports = [taking_json.__module__, observed.__module__]
        self.pool = Pool(code, settings, is_async=is_async, keeps_state=keeps_state, main_thread=False, imports=imports)
        self._finish = partial(observed, max_chars=settings.max_output_chars, keep_end=settings.keeps_end)

    @abc.abstractmethod
    def open(self, episode: Episode, workspace: Sandbox | None) -> contextlib.AbstractAsyncContextManager[Caller]:
        """For one episode."""

    def problem(self, name: str, arguments: dict[str, Any]) -> str | None:
        """What is wrong with these arguments, in words for the policy."""
        return None

    def offers(self, row: dict[str, Any], name: str) -> bool:
        return True

    def check_row(self, row: dict[str, Any]) -> None:  # noqa: B027
        """Raises an InputError if an episode on this row could not work."""

    async def check_health(self) -> None:  # noqa: B027
        """Raises an Outage if a service that it stands on is down."""

    def running(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self.pool.running()

    def _observe(self, outcome: Outcome) -> Observation:
        if outcome.status == "ok":
            return replace(outcome.value, seconds=outcome.seconds)  # type: ignore[no-any-return]
        cause = f"no result within {self.settings.timeout_s:g} s" if outcome.status == "timeout" else outcome.cause
        status: CallStatus = "error" if outcome.status == "crashed" else outcome.status
        return self._finish(Observation(f"Error: {cause}", status=status, seconds=outcome.seconds))
