"""Anthropic's Messages API, in which a message is a list of blocks, and tool results are blocks of a user's message."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from strop.apis import body
from strop.apis.body import Event, RequestBody, ResponseStore
from strop.apis.exchange import ApiError, Json, TurnRequest, TurnResult, Unsupported
from strop.apis.fields import MAX_ITEMS, Function, Part, StopStrings, Text, TextOrImages
from strop.episodes.episode import Message

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\s*")
_DELTA_TYPES = {"thinking": "thinking_delta", "text": "text_delta", "tool_use": "input_json_delta"}


class _Text(Part):
    type: Literal["text"]
    text: str


class _Image(Part):
    type: Literal["image"]
    source: Json


class _Thinking(Part):
    type: Literal["thinking"]
    thinking: str


class _Call(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _Content(Part):
    content: TextOrImages = ""


class _Result(_Content):
    type: Literal["tool_result"]
    tool_use_id: str
    is_error: bool | None = None
    loaded_tools: list[str] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _read_tool_references(cls, block: Any) -> Any:
        """A search for tools answers with references to those that it has found."""
        if not (isinstance(block, dict) and isinstance(block.get("content"), list)):
            return block
        names, parts = [], []
        for part in block["content"]:
            if isinstance(part, dict) and part.get("type") == "tool_reference":
                names.append(part.get("tool_name"))
                part = {"type": "text", "text": f"The tool {names[-1]} is now loaded."}
            parts.append(part)
        return block | {"content": parts, "loaded_tools": names}

    def as_message(self) -> Message:
        message = {"role": "tool", "tool_call_id": self.tool_use_id, "content": self.content}
        return message | ({"is_error": True} if self.is_error else {})


class _Message(Part):
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        list[Annotated[_Text | _Image | _Thinking | _Call | _Result, Field(discriminator="type")]],
        BeforeValidator(lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value),
    ]

    def as_messages(self) -> list[Message]:
        """Return it in OpenAI's form, where each tool result is a message of its own."""
        texts = [block.text for block in self.content if isinstance(block, _Text)]
        thoughts = [block.thinking for block in self.content if isinstance(block, _Thinking)]
        calls = [
            body.tool_call(block.id, block.name, block.input) for block in self.content if isinstance(block, _Call)
        ]
        results = [block.as_message() for block in self.content if isinstance(block, _Result)]
        has_images = any(isinstance(block, _Image) for block in self.content)
        has_foreign_blocks = (results or has_images) if self.role == "assistant" else (calls or thoughts)
        if has_foreign_blocks:
            raise ApiError(400, f"A message of the {self.role} has a block that belongs to another role.", "messages")
        if self.role == "assistant":
            return [body.assistant_message("".join(texts), "\n".join(thoughts), calls)]
        parts = [block.model_dump() for block in self.content if isinstance(block, _Text | _Image)]
        if results and not parts:
            return results
        content = body.validated(_Content, {"content": parts}).content
        return [*results, body.input_message(self.role, content)]


class _Tool(Function):
    type: Literal["custom"] | None = None
    defer_loading: bool = False
    """Whether the model is shown it only once a result has referred to it."""


class Messages(RequestBody):
    """A request to `/messages`."""

    messages: list[_Message] = Field(max_length=MAX_ITEMS)
    system: Text = ""
    tools: list[_Tool] = Field(default_factory=list, max_length=MAX_ITEMS)
    tool_choice: Json = Field(default_factory=dict)
    stop_sequences: StopStrings = Field(default_factory=list)
    output_config: Json = Field(default_factory=dict)

    hints: ClassVar = {"thinking", "speed", "inference_geo", "context_management"}

    @field_validator("system", mode="before")
    @classmethod
    def _drop_billing_line(cls, system: Any) -> Any:
        """Claude Code begins with a line for Anthropic's accounts, which changes with the request and no model sees."""
        if isinstance(system, str):
            return _BILLING_LINE.sub("", system)
        if isinstance(system, list):
            return [part for part in system if not (isinstance(part, dict) and _is_billing_line(part.get("text")))]
        return system

    def turn_request(self, memory: ResponseStore) -> TurnRequest:
        system = [body.input_message("system", self.system)] if self.system else []
        choice = {"type": "auto"} | self.tool_choice
        in_parallel = not choice.get("disable_parallel_tool_use")
        if self.output_config.keys() - {"effort"}:
            raise Unsupported("output_config", "the model cannot be held to a format or a budget")
        blocks = [block for sent in self.messages for block in sent.content]
        loaded = {name for block in blocks if isinstance(block, _Result) for name in block.loaded_tools}
        tools = [tool for tool in self.tools if not tool.defer_loading or tool.name in loaded]
        messages = [message for sent in self.messages for message in sent.as_messages()]
        if messages and messages[-1]["role"] == "assistant":
            raise ApiError(400, "A reply cannot be prefilled: the conversation must end with a user's message.")
        return self._turn_request([*system, *messages], tools, choice, in_parallel, self.stop_sequences)

    def response(self, result: TurnResult) -> Json:
        return result.extra | {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": list(_blocks(result.message)),
            "stop_reason": _stop_reason(result),
            "stop_sequence": result.stopped_at,
            "usage": {"input_tokens": result.context_tokens, "output_tokens": result.sampled_tokens},
        }

    def events(self, result: TurnResult) -> Iterator[Event]:
        whole = self.response(result)
        end = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
        start: Json = whole | dict.fromkeys(end) | {"content": [], "usage": whole["usage"] | {"output_tokens": 0}}
        events: list[tuple[str, Json]] = [("message_start", {"message": start})]
        for index, block in enumerate(whole["content"]):
            events += _block_events(index, block)
        events += [("message_delta", {"delta": end, "usage": whole["usage"]}), ("message_stop", {})]
        return ((name, {"type": name} | data) for name, data in events)

    @staticmethod
    def error(refusal: ApiError) -> Json:
        kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": str(refusal)}}


def _is_billing_line(text: Any) -> bool:
    return isinstance(text, str) and bool(_BILLING_LINE.fullmatch(text))


def _stop_reason(result: TurnResult) -> str:
    if result.cut_by:
        return "max_tokens"
    if "tool_calls" in result.message:
        return "tool_use"
    return "stop_sequence" if result.stopped_at else "end_turn"


def _block_events(index: int, block: Json) -> list[tuple[str, Json]]:
    """Return the events that start a block empty, fill it with one delta, and stop it."""
    kind = block["type"]
    if kind == "tool_use":
        empty: Json = block | {"input": {}}
        delta = {"partial_json": json.dumps(block["input"])}
    else:
        empty = block | {kind: ""}
        delta = {kind: block[kind]}
    return [
        ("content_block_start", {"index": index, "content_block": empty}),
        ("content_block_delta", {"index": index, "delta": {"type": _DELTA_TYPES[kind]} | delta}),
        ("content_block_stop", {"index": index}),
    ]


def _blocks(message: Message) -> Iterator[Json]:
    if thought := message.get("reasoning_content"):
        yield {"type": "thinking", "thinking": thought, "signature": ""}
    if message["content"] or "tool_calls" not in message:
        yield {"type": "text", "text": message["content"]}
    for call in message.get("tool_calls", ()):
        arguments = json.loads(call["function"]["arguments"])
        yield {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments}
