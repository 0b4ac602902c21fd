"""A simulated user: a function, or a model, that writes the next user turn."""

import contextlib
import copy
from collections.abc import AsyncIterator
from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveFloat

from strop.data.values import required
from strop.episodes.episode import Episode, Message
from strop.episodes.messages import text_of
from strop.errors import Outage, RunError, shorten
from strop.plugins import WithPlugins
from strop.services.completions import ApiSettings, RemoteModel
from strop.services.http import Http
from strop.settings import ByUse
from strop.workers.code import UserCode, find, is_async
from strop.workers.host import Job
from strop.workers.pool import CodeSettings, Pool

_END = "[END]"
_ROLE = f"""You play a person who is talking to an assistant. Write only that person's next message. When the person \
has what they came for, or would give up, write just {_END}."""


class UserSettings(CodeSettings):
    pass


class ModelUserSettings(ApiSettings, UserSettings):
    instructions: str | None = None
    instructions_field: str | None = None
    temperature: NonNegativeFloat = 1.0
    timeout_s: PositiveFloat = 120.0

    is_service: ClassVar[bool] = True
    idle_keys: ClassVar[set[str]] = {"in_process", "max_memory_mb"}


class _Model:
    def __init__(self, settings: ModelUserSettings, http: Http) -> None:
        self._settings, self._model = settings, RemoteModel(settings, http, settings.timeout_s)

    def brief(self, task: dict[str, Any]) -> str:
        field = self._settings.instructions_field
        own = field and str(required(task, field, "user.instructions_field"))
        return "\n\n".join(filter(None, [_ROLE, self._settings.instructions, own]))

    async def __call__(self, task: dict[str, Any], messages: list[Message]) -> str | None:
        """It sees what a person would: no system prompt, reasoning, call or result."""
        seen = [{"role": "user", "content": "How can I help you?"}]
        for message in messages:
            role = {"user": "assistant", "assistant": "user"}.get(message["role"])
            if role and "tool_calls" not in message:
                seen.append({"role": role, "content": text_of(message).strip() or "(silence)"})
        if not (text := await self._model.reply([{"role": "system", "content": self.brief(task)}, *seen])):
            raise Outage("the model wrote nothing")
        return None if _END in text else text


class User:
    def __init__(self, settings: UserSettings, code: UserCode | None = None) -> None:
        self._http = Http()
        self._model = _Model(settings, self._http) if isinstance(settings, ModelUserSettings) else None
        self._code = code or (UserCode("model", self._model) if self._model else find(settings.use, "user", BUILT_IN))
        self._pool = Pool(
            self._code,
            settings,
            is_async=is_async(self._code.load()),
            keeps_state=False,
            main_thread=False,
            imports=[__name__],
        )

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.aclosing(self._http), self._pool.running():
            yield

    def check_row(self, row: dict[str, Any]) -> None:
        if self._model:
            self._model.brief(row)

    def arguments(self, episode: Episode, messages: list[Message]) -> tuple[Any, ...]:
        return copy.deepcopy((episode.task, messages))

    async def reply(self, episode: Episode, messages: list[Message]) -> list[Message]:
        outcome = await self._pool.call(Job(None, self.arguments(episode, messages), finish=_text))
        if outcome.status in ("outage", "timeout"):  # the policy cannot be blamed for either
            episode.mark_outage(cause := f"the user {self._code.name}: {outcome.cause or 'it timed out'}")
            raise Outage(cause)
        if outcome.status != "ok":
            problem = outcome.traceback or outcome.cause
            raise RunError(f"The user {self._code.name} failed on {episode.origin}:\n{problem}")
        return [{"role": "user", "content": outcome.value}] if outcome.value else []


BUILT_IN = WithPlugins("users", {"model": (ModelUserSettings, User)})
user_settings = ByUse(UserSettings, BUILT_IN)


def user_for(settings: UserSettings) -> User:
    make: type[User] = BUILT_IN[settings.use][1] if isinstance(settings.use, str) and settings.use in BUILT_IN else User
    return make(settings)


def _text(value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"it returned {shorten(repr(value))}, and not text or None")
    return value and value.encode(errors="replace").decode()
