"""What verl keeps with a row, and with an episode as it is played."""

import contextlib
import copy
import json
import uuid
import weakref
from collections.abc import Iterator
from typing import Any, Literal

from strop.episodes.episode import Episode
from strop.episodes.image_files import opened
from strop.episodes.messages import images_of
from strop.errors import InputError, Outage, shorten

Agent = Literal["tool_agent", "single_turn_agent"]
_NOTE = "verl_extra_fields"


def extra_info(row: dict[str, Any], name: str = "") -> dict[str, Any]:
    """A copy of it, or of one of its fields."""
    value = (extra_info(row).get(name) if name else row.get("extra_info")) or {}
    if not isinstance(value, dict):
        raise InputError(f"{name or 'extra_info'} must be a mapping, and not {shorten(repr(value), 60)}")
    return copy.deepcopy(value)


def has_many_turns(row: dict[str, Any], default: Agent) -> bool:
    if (agent := row.get("agent_name") or default) not in ("tool_agent", "single_turn_agent"):
        raise InputError(f"its agent_name is {agent!r}. Write that loop as a strop `agent`, and remove the field.")
    return bool(agent == "tool_agent")


def extra_fields(episode: Episode) -> dict[str, Any]:
    """What its tools and its interaction have left for the reward."""
    return {"tool_rewards": [], "turn_scores": [], **json.loads(episode.notes.get(_NOTE, "{}"))}


class AgentData:
    """One for each episode, which all of its tools and its interaction share."""

    def __init__(self, episode: Episode) -> None:
        self._episode, self.request_id = weakref.proxy(episode), uuid.uuid4().hex
        self.tools_kwargs = extra_info(episode.task, "tools_kwargs")
        self.extra_fields: dict[str, Any] = {}
        self.metrics: dict[str, Any] = {}
        self.has_met_the_user = False

    @property
    def messages(self) -> list[dict[str, Any]]:
        return list(copy.deepcopy(self._episode.messages))

    @property
    def image_data(self) -> list[Any]:
        return [opened(url) for message in self._episode.messages for url in images_of(message)]

    def note(self, name: str, value: Any) -> None:
        """Adds to a list, and puts all extra fields on the record."""
        self.extra_fields.setdefault(name, []).append(value)
        self._episode.notes[_NOTE] = json.dumps(self.extra_fields, default=_as_json, skipkeys=True)


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


_OF_EPISODES: dict[int, AgentData] = {}


def agent_data(episode: Episode) -> AgentData:
    if (key := id(episode)) not in _OF_EPISODES:
        _OF_EPISODES[key] = AgentData(episode)
        weakref.finalize(episode, _OF_EPISODES.pop, key)
    return _OF_EPISODES[key]


@contextlib.contextmanager
def late_imports() -> Iterator[None]:
    """Their failure is not the policy's, and must not pass for a tool's answer."""
    try:
        yield
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in ("verl", "verl_tool"):
            raise
        raise Outage(f"{error}. verl's names are there only while a file loads, so import it at the top.") from None
