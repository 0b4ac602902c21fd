"""A request for one turn, its result and its errors, in a form that is the same whichever API carries them."""

from dataclasses import dataclass, field
from typing import Any, Literal

from strop.episodes.episode import Message

Json = dict[str, Any]
AllowedCalls = Literal["none", "one", "any"]


@dataclass(frozen=True)
class TurnRequest:
    """A request for the assistant's next turn."""

    messages: list[Message]
    tools: list[Json] = field(default_factory=list)
    """The tools that the model is shown, in the form of Chat Completions."""
    calls: AllowedCalls = "any"
    """How many tool calls the turn may make."""
    forced_call: str | None = None
    """The tool that the turn must call. If it is empty, any will do, and if it is None, the turn need call none."""
    template_args: Json = field(default_factory=dict)
    """The client's variables for the chat template, such as `enable_thinking`."""
    max_tokens: int | None = None
    """The client's limit for this turn. It can only lower the recipe's."""
    stop: tuple[str, ...] = ()
    """The client's stop strings."""
    sampling: dict[str, Any] = field(default_factory=dict)
    """Those of `temperature`, `top_p`, `top_k` and `seed` that the client has set."""
    strict: frozenset[str] = frozenset()
    """The names of the tools whose calls must fit their schema."""
    task: Json | None = None
    """Fields of a data row, which a client of `strop serve` may send for the tools and the agent to read."""


@dataclass(frozen=True)
class TurnResult:
    """The turn that was generated for a request."""

    message: Message
    """The assistant's message, with its reasoning and its calls parsed."""
    text: str
    """What the model wrote, with its calls and without its reasoning."""
    context_tokens: int
    sampled_tokens: int
    cut_by: Literal["max_tokens", "max_context", "max_turns"] | None = None
    """The limit that cut it short, if one did."""
    stopped_at: str | None = None
    """The request's stop string that ended it, if one did."""
    extra: Json = field(default_factory=dict)
    """Fields of strop's own to add to the response."""


class ApiError(Exception):
    """An HTTP error. It reaches the client in the shape that the client's API gives its errors."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code


class Unsupported(ApiError):
    """The request sets an option that strop cannot honour, and must not silently ignore."""

    def __init__(self, option: str, why: str = "strop cannot honour it") -> None:
        super().__init__(400, f"`{option}`: {why}.", option, "unsupported_parameter")


class ContextFull(ApiError):
    """The conversation leaves no room in the context for a turn."""

    def __init__(self, max_tokens: int) -> None:
        # Agents look for these words of the two providers, to know when to shorten their history.
        message = f"The prompt is too long: this model's maximum context length is {max_tokens} tokens."
        super().__init__(400, message, "messages", "context_length_exceeded")
