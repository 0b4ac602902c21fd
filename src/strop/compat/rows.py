"""The data that verl's code expects: a row's `extra_info` and `agent_name`, and an episode's `agent_data`."""

import copy
import json
import uuid
import weakref
from typing import Any, Literal

from strop.episodes.episode import Episode
from strop.episodes.image_files import opened
from strop.episodes.messages import images_of
from strop.errors import InputError, shorten

AgentLoop = Literal["tool_agent", "single_turn_agent"]
"""verl's built-in agent loops, as a row's `agent_name` names them."""

_EXTRA_FIELDS_NOTE = "verl_extra_fields"


def extra_info(row: dict[str, Any], field: str = "") -> dict[str, Any]:
    """Return a copy of the row's `extra_info`, or of one field of it. Raise an InputError if that is no mapping."""
    value = extra_info(row).get(field) if field else row.get("extra_info")
    if not value:
        return {}
    if not isinstance(value, dict):
        raise InputError(f"{field or 'extra_info'} must be a mapping, and not {shorten(repr(value), 60)}")
    return copy.deepcopy(value)


def is_multi_turn(row: dict[str, Any], default: AgentLoop) -> bool:
    """Return whether verl would run this row in `tool_agent`, the loop that has tools and an interaction."""
    agent_loop = row.get("agent_name") or default
    if agent_loop not in ("tool_agent", "single_turn_agent"):
        raise InputError(f"its agent_name is {agent_loop!r}. Write that loop as a strop `agent`, and remove the field.")
    return bool(agent_loop == "tool_agent")


def extra_fields(episode: Episode) -> dict[str, Any]:
    """Return what the episode's tools and interaction have left for the reward function."""
    stored = json.loads(episode.notes.get(_EXTRA_FIELDS_NOTE, "{}"))
    return {"tool_rewards": [], "turn_scores": [], **stored}


class AgentData:
    """Stands in for verl's `AgentData`: the state of one episode, which its tools and its interaction share."""

    def __init__(self, episode: Episode) -> None:
        self._episode = weakref.proxy(episode)
        self.request_id = uuid.uuid4().hex
        self.tools_kwargs = extra_info(episode.task, "tools_kwargs")
        self.extra_fields: dict[str, Any] = {}
        self.metrics: dict[str, Any] = {}
        self.has_started_interaction = False

    @property
    def messages(self) -> list[dict[str, Any]]:
        return list(copy.deepcopy(self._episode.messages))

    @property
    def image_data(self) -> list[Any]:
        return [opened(url) for url in image_urls(self._episode)]

    def record(self, name: str, value: Any) -> None:
        """Append to the list `extra_fields[name]`, and store all extra fields in the episode's notes."""
        self.extra_fields.setdefault(name, []).append(value)
        self._episode.notes[_EXTRA_FIELDS_NOTE] = json.dumps(self.extra_fields, default=_as_json, skipkeys=True)


def image_urls(episode: Episode) -> list[str]:
    """Return the URLs of the images in the episode's messages so far."""
    return [url for message in episode.messages for url in images_of(message)]


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


_AGENT_DATA_BY_EPISODE_ID: dict[int, AgentData] = {}


def agent_data(episode: Episode) -> AgentData:
    """Return the episode's one AgentData, which is made at the first call and freed with the episode."""
    key = id(episode)
    if key not in _AGENT_DATA_BY_EPISODE_ID:
        _AGENT_DATA_BY_EPISODE_ID[key] = AgentData(episode)
        weakref.finalize(episode, _AGENT_DATA_BY_EPISODE_ID.pop, key)
    return _AGENT_DATA_BY_EPISODE_ID[key]
