"""The user `verl`: the interactions of verl 0.7."""

import contextlib
import copy
import uuid
import weakref
from pathlib import Path
from typing import Any, ClassVar

from strop.agents.user import User, UserSettings
from strop.compat import stock
from strop.compat.loading import class_named, entries, loading
from strop.compat.reward import note_step
from strop.episodes.episode import Episode, Message
from strop.errors import InputError, did_you_mean
from strop.settings import LocalPath
from strop.workers.code import UserCode


class InteractionSettings(UserSettings):
    config: LocalPath

    idle_keys: ClassVar[set[str]] = {"in_process", "max_memory_mb"}


class Interactions(User):
    def __init__(self, settings: InteractionSettings) -> None:
        self._by_name: dict[str, Any] = {}
        self._started: dict[int, str] = {}
        for entry in entries(config := Path(settings.config), "interaction"):
            cls = stock.CLASSES.get(dotted := entry["class_name"]) or class_named(dotted, config)
            name = entry.get("name") or dotted.rpartition(".")[2].removesuffix("Interaction").lower()
            with loading(f"{config.name}: {dotted}"):
                self._by_name[name] = cls(config=(entry.get("config") or {}) | {"name": name})
        super().__init__(settings, UserCode("verl", self._respond))

    def check_row(self, row: dict[str, Any]) -> None:
        if (given := _kwargs(row)) and (name := str(given.get("name"))) not in self._by_name:
            raise InputError(
                f"interaction_kwargs: there is no interaction {name!r}. {did_you_mean(name, self._by_name)}"
            )

    def arguments(self, episode: Episode, messages: list[Message]) -> tuple[Any, ...]:
        return episode, copy.deepcopy(messages)

    async def _respond(self, episode: Episode, messages: list[Message]) -> str | None:
        if not (given := copy.deepcopy(_kwargs(episode.task))):
            return None
        interaction = self._by_name[given["name"]]
        if (key := id(episode)) not in self._started:
            self._started[key] = uuid.uuid4().hex
            weakref.finalize(episode, self._started.pop, key)
            await interaction.start_interaction(self._started[key], **given)
        is_over, text, score, _ = await interaction.generate_response(self._started[key], messages, **given)
        note_step(episode, "turn_scores", score)
        if is_over:
            with contextlib.suppress(TypeError):  # verl never calls it, and its own base class takes no id
                await interaction.finalize_interaction(self._started[key])
        return None if is_over else text or " "


def _kwargs(row: dict[str, Any]) -> dict[str, Any]:
    return (row.get("extra_info") or {}).get("interaction_kwargs") or {}


ENTRY = InteractionSettings, Interactions
