"""The built-in rewards that need no gold answer: the shaping terms `format`, `length`, `tool_use`, and `reported`."""

import json
import re
from functools import partial
from typing import Any, Self

from pydantic import NonNegativeInt, PositiveInt, field_validator, model_validator

from strop.episodes.episode import Episode
from strop.errors import InputError
from strop.rewards.reward import BuiltInReward, Context, RewardSettings

REPORTED_NOTE = "reported_reward"
"""The episode's note that holds, as JSON, the reward that an outside agent has sent."""


class _Term(BuiltInReward):
    """A reward that does not judge the answer. Trivial ones are async, which runs them without a worker."""

    judges_answers = False


class FormatSettings(RewardSettings):
    """The reward `format`: 0 if each turn's text matches its regular expression, and otherwise -1.

    That text includes the turn's reasoning and its end token. In the expressions, `.` also matches a line break.
    """

    last_turn: str | None = None
    """A regular expression that must be found in the last turn's text."""
    other_turns: str | None = None
    """A regular expression that must be found in the text of every other turn, a summary's too."""
    required: bool = False
    """Whether an episode that fails gets this reward alone, with no other reward counting for it."""

    @field_validator("last_turn", "other_turns")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            return pattern and re.compile(pattern).pattern
        except re.error as error:
            raise ValueError(f"it is not a regular expression: {error}") from None

    @model_validator(mode="after")
    def _has_a_pattern(self) -> Self:
        if not (self.last_turn or self.other_turns):
            raise ValueError("format needs a regular expression as `last_turn` or `other_turns`")
        return self


class Format(_Term):
    """Scores -1 if a turn lacks its regular expression, and otherwise 0."""

    def __init__(self, settings: FormatSettings, context: Context) -> None:
        self.is_required = settings.required
        super().__init__(settings, context, partial(_format, settings.last_turn, settings.other_turns))

    def arguments(self, episode: Episode) -> tuple[Any, ...]:
        return ([turn.text for turn in episode.turns] or [""],)


def _format(last_turn: str | None, other_turns: str | None, turns: list[str]) -> float:
    patterns = [other_turns] * (len(turns) - 1) + [last_turn]
    matches = all(re.search(pattern or "", text, re.S) for pattern, text in zip(patterns, turns, strict=True))
    return 0.0 if matches else -1.0


class LengthSettings(RewardSettings):
    """The reward `length`: a penalty on an episode's sampled tokens, which falls linearly from 0 to -1."""

    free_tokens: NonNegativeInt = 0
    """How many sampled tokens cost nothing."""
    max_tokens: PositiveInt
    """The number of sampled tokens at which the score reaches -1, where it stays."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.free_tokens >= self.max_tokens:
            raise ValueError("`free_tokens` must be below `max_tokens`")
        return self


class Length(_Term):
    """A length penalty: 0 up to `free_tokens`, and -1 from `max_tokens` on."""

    def __init__(self, settings: LengthSettings, context: Context) -> None:
        async def length(tokens: int) -> float:
            excess = max(tokens - settings.free_tokens, 0)
            return max(-excess / (settings.max_tokens - settings.free_tokens), -1)

        super().__init__(settings, context, length)

    def arguments(self, episode: Episode) -> tuple[Any, ...]:
        return (episode.sampled_tokens,)


class ToolUse(_Term):
    """Scores 1 if at least one tool call ran without an error."""

    def __init__(self, settings: RewardSettings, context: Context) -> None:
        async def tool_use(statuses: list[str]) -> float:
            return "ok" in statuses

        super().__init__(settings, context, tool_use)

    def arguments(self, episode: Episode) -> tuple[Any, ...]:
        return ([call.status for call in episode.calls],)


class Reported(_Term):
    """Gives the reward that the agent returned or sent. It is read from the episode's notes, as rescoring needs."""

    def __init__(self, settings: RewardSettings, context: Context) -> None:
        async def reported(text: str | None, was_cut_short: bool) -> Any:
            if text is None and was_cut_short:  # a limit ends an agent function before it can return
                return {"score": 0.0, "unreported": 1.0}
            if text is None:
                raise InputError("the agent reported none for this episode")
            return json.loads(text)

        super().__init__(settings, context, reported)

    def arguments(self, episode: Episode) -> tuple[Any, ...]:
        was_cut_short = episode.stop_reason != "finished" or "agent_error" in episode.notes
        return episode.notes.get(REPORTED_NOTE), was_cut_short
