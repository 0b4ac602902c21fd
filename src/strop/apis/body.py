"""What the APIs' request bodies have in common. An option is honoured, is known to change nothing, or is refused."""

import abc
import json
import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic
import pydantic_core
from pydantic import Field, PositiveInt, PrivateAttr

from strop.apis.exchange import Answer, Calls, Json, Question, Refusal, Unsupported
from strop.episodes.episode import Message
from strop.episodes.messages import Content, image_part, joined, text_part
from strop.errors import shorten

MAX_ITEMS = 10_000

M = TypeVar("M", bound=pydantic.BaseModel)
Event = tuple[str | None, Json | str]
"""A server-sent event's name and data."""
Memory = dict[str, list[Message]]
"""Earlier conversations, by the id of the reply that ended them."""

_LABELS = {"metadata", "user", "safety_identifier", "service_tier", "store", "cache_control"}
_CACHING = {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}


class Part(pydantic.BaseModel):
    """Clients send back what they got with fields of their own, which say nothing to the model."""


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "input_text", "output_text", "reasoning_text") or not isinstance(part.get("text"), str):
            raise ValueError(
                f"only text, and images from the user and tools, are supported, not {shorten(repr(kind or part), 60)}"
            )
    return "\n".join(part["text"] for part in content)


def _content(content: Any) -> Any:
    """Text, and images as any of the APIs has them."""
    urls = [_image_url(part) for part in content] if isinstance(content, list) else []
    if not any(urls):
        return _text(content)
    return joined(
        [image_part(url) if url else text_part(_text([part])) for part, url in zip(content, urls, strict=True)]
    )


def _image_url(part: Any) -> str | None:
    match part:
        case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return f"data:{kind};base64,{data}"
        case {"image_url": {"url": str(url)} | str(url)} if url.startswith("data:"):
            return url
        case {"type": "image" | "image_url" | "input_image"}:
            raise ValueError("an image must be sent in base64: strop fetches none")
    return None


def _arguments(text: str) -> str:
    if not isinstance(pydantic_core.from_json(text.strip() or "{}", allow_inf_nan=False), dict):
        raise ValueError("a call's arguments must be a JSON object")
    return text.strip() or "{}"


Text = Annotated[str, pydantic.BeforeValidator(_text)]
Shown = Annotated[Content, pydantic.BeforeValidator(_content)]
Arguments = Annotated[str, pydantic.AfterValidator(_arguments)]
Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=1000)]], Field(max_length=32)]


class Function(Part):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None
    parameters: Json | None = Field(default=None, validation_alias=pydantic.AliasChoices("parameters", "input_schema"))
    strict: bool | None = None

    @pydantic.field_validator("parameters")
    @classmethod
    def _has_properties(cls, parameters: Json | None) -> Json | None:
        properties = (parameters or {}).get("properties", {})
        if not isinstance(properties, dict) or not all(isinstance(each, dict) for each in properties.values()):
            raise ValueError("`properties` must give each argument a schema")
        return parameters

    def described(self) -> Json:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


class Body(pydantic.BaseModel):
    model: str = "strop"
    stream: bool = False
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=0, lt=2**31)
    seed: int | None = None
    max_tokens: PositiveInt | None = Field(
        default=None, validation_alias=pydantic.AliasChoices("max_completion_tokens", "max_output_tokens", "max_tokens")
    )
    task: Json | None = None

    hints: ClassVar[set[str]]
    """Wishes about effort and style, which promise nothing."""
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Options that we lack, with the values at which they do nothing."""
    _id: str = PrivateAttr(default_factory=lambda: secrets.token_hex(12))
    _created: int = PrivateAttr(default_factory=lambda: int(time.time()))

    @classmethod
    def read(cls, value: Json, ignored: Collection[str]) -> Self:
        idle = {*ignored, *cls.hints, *_LABELS, *_CACHING}
        kept = {
            key: each
            for key, each in value.items()
            if each is not None and key not in idle and each not in cls.neutral.get(key, ())
        }
        if unknown := kept.keys() - cls.model_fields.keys() - {"max_completion_tokens", "max_output_tokens"}:
            raise Unsupported(shorten(min(unknown), 60))
        return validated(cls, kept)

    @abc.abstractmethod
    def question(self, memory: Memory) -> Question: ...

    @abc.abstractmethod
    def reply(self, answer: Answer) -> Json: ...

    @abc.abstractmethod
    def events(self, answer: Answer) -> Iterator[Event]: ...

    def partial(self, field: str, text: str) -> Event | None:
        """A piece of an answer that is still being written, if the API can carry it ahead of `events`."""
        return None

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = "invalid_request_error" if refusal.status < 500 else "server_error"
        return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}

    def _question(
        self, messages: list[Message], functions: Sequence[Function], calls: Calls, stop: Sequence[str] = ()
    ) -> Question:
        if not messages:
            raise Refusal(400, "The conversation has no message.", "messages")
        if any(each["role"] not in ("user", "tool") and not isinstance(each["content"], str) for each in messages):
            raise Refusal(400, "Only the user and tools can show images.", "messages")
        if len({each.name for each in functions}) < len(functions):
            raise Refusal(400, "Two tools have the same name.", "tools")
        return Question(
            _linked(messages),
            [each.described() for each in functions],
            calls,
            self.max_tokens,
            tuple(stop),
            self.model_dump(include={"temperature", "top_p", "top_k", "seed"}, exclude_none=True),
            frozenset(each.name for each in functions if each.strict),
            self.task,
        )


def validated(cls: type[M], value: Any) -> M:
    try:
        return cls.model_validate(value)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = shorten(".".join(map(str, first["loc"])), 100)
        raise Refusal(400, f"`{place}`: {shorten(first['msg'].removeprefix('Value error, '))}", place) from None


def calls_allowed(choice: Any, in_parallel: bool) -> Calls:
    if choice not in ("auto", "none"):
        raise Unsupported("tool_choice", "the model cannot be made to call a tool, so it must be auto or none")
    return "none" if choice == "none" else "any" if in_parallel else "one"


def assistant(text: Content, reasoning: str | None, calls: Sequence[Json]) -> Message:
    more = {"reasoning_content": reasoning, "tool_calls": list(calls)}
    return {"role": "assistant", "content": text} | {key: value for key, value in more.items() if value}


def call(id: str, name: str, arguments: str | Json) -> Json:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": text}}


def spoken(role: Literal["system", "developer", "user"], text: Content) -> Message:
    return {"role": "user" if role == "user" else "system", "content": text}


def _linked(messages: list[Message]) -> list[Message]:
    """Results get their tool's name, and the order of their calls, since most templates show no ids."""
    calls: dict[str, tuple[int, str]] = {}
    linked: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        own = list(run)
        if not are_results:
            made = [each for message in own for each in message.get("tool_calls", ())]
            calls |= {each["id"]: (place, each["function"]["name"]) for place, each in enumerate(made)}
            linked += own
        elif stray := [each["tool_call_id"] for each in own if each["tool_call_id"] not in calls]:
            raise Refusal(400, f"No call before its result has the id {shorten(stray[0], 60)!r}.", "messages")
        else:
            own.sort(key=lambda each: calls[each["tool_call_id"]])
            linked += [each | {"name": calls[each["tool_call_id"]][1]} for each in own]
    return linked
