"""`user: {use: verl}`: runs the interactions of verl 0.7 as the simulated user."""

import contextlib
import copy
from pathlib import Path
from typing import Any, ClassVar

from strop.agents.user import SimulatedUser, UserSettings
from strop.compat import stock
from strop.compat.loading import find_class, loading, read_entries
from strop.compat.rows import AgentLoop, agent_data, extra_info, is_multi_turn
from strop.episodes.episode import Episode, Message
from strop.errors import InputError, did_you_mean
from strop.settings import LocalPath
from strop.workers.code import UserCode


class InteractionSettings(UserSettings):
    """A simulated user that is played by verl's interactions. A row's `extra_info.interaction_kwargs` names its own."""

    config: LocalPath
    """verl's YAML file of `BaseInteraction`s. Their scores reach the reward's `extra_info` as `turn_scores`, and are
    not added to the reward."""
    default_agent: AgentLoop = "tool_agent"
    """The agent loop of a row that has no `agent_name`. Only rows with `tool_agent` get an interaction."""

    inapplicable_keys: ClassVar[set[str]] = {"in_process", "max_memory_mb"}


class Interactions(SimulatedUser):
    """A simulated user whose replies come from the verl interaction that each row names."""

    def __init__(self, settings: InteractionSettings) -> None:
        self._by_name: dict[str, Any] = {}
        self._default_agent = settings.default_agent
        config = Path(settings.config)
        for entry in read_entries(config, "interaction"):
            class_name = entry["class_name"]
            cls = stock.CLASSES.get(class_name) or find_class(class_name, config)
            name = entry.get("name") or class_name.rpartition(".")[2].removesuffix("Interaction").lower()
            with loading(f"{config.name}: {class_name}"):
                self._by_name[name] = cls(config=(entry.get("config") or {}) | {"name": name})
        super().__init__(settings, UserCode("verl", self._respond))

    def check_row(self, row: dict[str, Any]) -> None:
        kwargs = extra_info(row, "interaction_kwargs")
        name = str(kwargs.get("name"))
        if kwargs and name not in self._by_name:
            raise InputError(
                f"interaction_kwargs: there is no interaction {name!r}. {did_you_mean(name, self._by_name)}"
            )

    def arguments(self, episode: Episode, messages: list[Message]) -> tuple[Any, ...]:
        return episode, copy.deepcopy(messages)

    async def _respond(self, episode: Episode, messages: list[Message]) -> str | None:
        """Return the next user turn, or None to end the episode."""
        kwargs = extra_info(episode.task, "interaction_kwargs")
        if not kwargs or not is_multi_turn(episode.task, self._default_agent):
            return None
        interaction = self._by_name[kwargs["name"]]
        data = agent_data(episode)
        if not data.has_started_interaction:
            data.has_started_interaction = True
            await interaction.start_interaction(data.request_id, **kwargs)
        is_over, text, score, _ = await interaction.generate_response(data.request_id, messages, **kwargs)
        if score is not None:
            data.record("turn_scores", score)
        if is_over:
            with contextlib.suppress(TypeError):  # verl never calls it, and its own base class takes no id
                await interaction.finalize_interaction(data.request_id)
            return None
        return text or " "  # an empty reply would end the episode


ENTRY = InteractionSettings, Interactions
