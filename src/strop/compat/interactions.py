"""The user `verl`: the interactions of verl 0.7."""

import contextlib
import copy
from pathlib import Path
from typing import Any, ClassVar

from strop.agents.user import User, UserSettings
from strop.compat import stock
from strop.compat.loading import class_named, entries, loading
from strop.compat.rows import Agent, agent_data, extra_info, has_many_turns
from strop.episodes.episode import Episode, Message
from strop.errors import InputError, did_you_mean
from strop.settings import LocalPath
from strop.workers.code import UserCode


class InteractionSettings(UserSettings):
    config: LocalPath
    default_agent: Agent = "tool_agent"

    idle_keys: ClassVar[set[str]] = {"in_process", "max_memory_mb"}


class Interactions(User):
    def __init__(self, settings: InteractionSettings) -> None:
        self._by_name: dict[str, Any] = {}
        self._default_agent = settings.default_agent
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
        if not (given := _kwargs(episode.task)) or not has_many_turns(episode.task, self._default_agent):
            return None
        interaction, data = self._by_name[given["name"]], agent_data(episode)
        if not data.has_met_the_user:
            data.has_met_the_user = True
            await interaction.start_interaction(data.request_id, **given)
        is_over, text, score, _ = await interaction.generate_response(data.request_id, messages, **given)
        if score is not None:
            data.note("turn_scores", score)
        if is_over:
            with contextlib.suppress(TypeError):  # verl never calls it, and its own base class takes no id
                await interaction.finalize_interaction(data.request_id)
        return None if is_over else text or " "


def _kwargs(row: dict[str, Any]) -> dict[str, Any]:
    return extra_info(row, "interaction_kwargs")


ENTRY = InteractionSettings, Interactions
