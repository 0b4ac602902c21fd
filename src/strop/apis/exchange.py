"""A request for a turn and its answer, whichever API carries them."""

from dataclasses import dataclass, field
from typing import Any, Literal

from strop.episodes.episode import Message

Json = dict[str, Any]
Calls = Literal["none", "one", "any"]


@dataclass(frozen=True)
class Question:
    messages: list[Message]
    tools: list[Json] = field(default_factory=list)
    calls: Calls = "any"
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    sampling: dict[str, Any] = field(default_factory=dict)
    """Those of `temperature`, `top_p`, `top_k` and `seed` that it sets."""
    strict: frozenset[str] = frozenset()
    """The tools whose calls must fit their schema."""
    task: Json | None = None


@dataclass(frozen=True)
class Answer:
    message: Message
    said: str
    """The text with its calls, and without its reasoning."""
    context_tokens: int
    sampled_tokens: int
    cut_by: Literal["max_tokens", "max_context", "max_turns"] | None = None
    stopped_at: str | None = None
    """Which of the question's `stop` ended it."""
    extra: Json = field(default_factory=dict)
    """Fields that no API has."""


class Refusal(Exception):
    """It reaches the client in its API's own error shape."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


class Unsupported(Refusal):
    def __init__(self, option: str, why: str = "strop cannot honour it") -> None:
        super().__init__(400, f"`{option}`: {why}.", option, "unsupported_parameter")


class ContextFull(Refusal):
    def __init__(self, most_tokens: int) -> None:
        # Agents look for these words of the two providers, to know when to shorten their history.
        words = f"The prompt is too long: this model's maximum context length is {most_tokens} tokens."
        super().__init__(400, words, "messages", "context_length_exceeded")
