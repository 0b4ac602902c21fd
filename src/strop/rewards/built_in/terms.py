"""Terms to add to a reward for the answer: `format`, `length`, `tool_use`, and what an agent has `reported`."""

import json
import re
from functools import partial
from typing import Any, Self

from pydantic import NonNegativeInt, PositiveInt, field_validator, model_validator

from strop.episodes.episode import Episode
from strop.errors import InputError
from strop.rewards.reward import BuiltIn, Context, RewardSettings

REPORTED_NOTE = "reported_reward"


class _Term(BuiltIn):
    judges_answers = False


class FormatSettings(RewardSettings):
    last_turn: str | None = None
    other_turns: str | None = None
    required: bool = False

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
    def __init__(self, settings: FormatSettings, context: Context) -> None:
        self.is_required = settings.required
        super().__init__(settings, context, partial(_format, settings.last_turn, settings.other_turns))

    def arguments(self, episode: Episode) -> tuple[Any, ...]:
        return ([turn.text for turn in episode.turns] or [""],)


def _format(last_turn: str | None, other_turns: str | None, turns: list[str]) -> float:
    patterns = [other_turns] * (len(turns) - 1) + [last_turn]
    return all(re.search(pattern or "", text, re.S) for pattern, text in zip(patterns, turns, strict=True)) - 1.0


class LengthSettings(RewardSettings):
    free_tokens: NonNegativeInt = 0
    max_tokens: PositiveInt

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.free_tokens >= self.max_tokens:
            raise ValueError("`free_tokens` must be below `max_tokens`")
        return self


class Length(_Term):
    def __init__(self, settings: LengthSettings, context: Context) -> None:
        async def length(tokens: int) -> float:
            return max(min(settings.free_tokens - tokens, 0) / (settings.max_tokens - settings.free_tokens), -1)

        super().__init__(settings, context, length)

    def arguments(self, episode: Episode) -> tuple[Any, ...]:
        return (episode.sampled_tokens,)


class ToolUse(_Term):
    def __init__(self, settings: RewardSettings, context: Context) -> None:
        async def tool_use(statuses: list[str]) -> float:
            return "ok" in statuses

        super().__init__(settings, context, tool_use)

    def arguments(self, episode: Episode) -> tuple[Any, ...]:
        return ([call.status for call in episode.calls],)


class Reported(_Term):
    """It is kept on the record, so that it can be weighed again."""

    def __init__(self, settings: RewardSettings, context: Context) -> None:
        async def reported(text: str | None) -> Any:
            if text is None:
                raise InputError("no outside agent reported one for this episode")
            return json.loads(text)

        super().__init__(settings, context, reported)

    def arguments(self, episode: Episode) -> tuple[Any, ...]:
        return (episode.notes.get(REPORTED_NOTE),)
