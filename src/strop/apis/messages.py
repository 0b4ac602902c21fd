"""Anthropic's Messages. There, tools' results are blocks of a user's message."""

import json
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from strop.apis import body
from strop.apis.body import Body, Event, Function, Memory, Part, Shown, Stops, Text
from strop.apis.exchange import Answer, Json, Question, Refusal
from strop.episodes.episode import Message

_ERRORS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_DELTAS = {"thinking": "thinking_delta", "text": "text_delta", "tool_use": "input_json_delta"}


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
    content: Shown = ""


class _Result(_Content):
    type: Literal["tool_result"]
    tool_use_id: str
    is_error: bool | None = None

    def plain(self) -> Message:
        message = {"role": "tool", "tool_call_id": self.tool_use_id, "content": self.content}
        return message | ({"is_error": True} if self.is_error else {})


class _Message(Part):
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        list[Annotated[_Text | _Image | _Thinking | _Call | _Result, Field(discriminator="type")]],
        BeforeValidator(lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value),
    ]

    def plain(self) -> list[Message]:
        texts = [each.text for each in self.content if isinstance(each, _Text)]
        thoughts = [each.thinking for each in self.content if isinstance(each, _Thinking)]
        calls = [body.call(each.id, each.name, each.input) for each in self.content if isinstance(each, _Call)]
        results = [each.plain() for each in self.content if isinstance(each, _Result)]
        has_images = any(isinstance(each, _Image) for each in self.content)
        if results or has_images if self.role == "assistant" else calls or thoughts:
            raise Refusal(400, f"A message of the {self.role} has a block that belongs to another role.", "messages")
        if self.role == "assistant":
            return [body.assistant("".join(texts), "\n".join(thoughts), calls)]
        shown = [each.model_dump() for each in self.content if isinstance(each, _Text | _Image)]
        content = body.validated(_Content, {"content": shown}).content
        return results + ([body.spoken(self.role, content)] if shown or not results else [])


class _Tool(Function):
    type: Literal["custom"] | None = None


class Messages(Body):
    messages: list[_Message] = Field(max_length=body.MAX_ITEMS)
    system: Text = ""
    tools: list[_Tool] = Field(default_factory=list, max_length=body.MAX_ITEMS)
    tool_choice: Json = Field(default_factory=dict)
    stop_sequences: Stops = Field(default_factory=list)

    hints: ClassVar = {"thinking", "speed", "inference_geo"}
    neutral: ClassVar = {"output_config": ({}, *({"effort": each} for each in ("low", "medium", "high", "max")))}

    def question(self, memory: Memory) -> Question:
        system, choice = [body.spoken("system", self.system)] if self.system else [], self.tool_choice
        calls = body.calls_allowed(choice.get("type", "auto"), not choice.get("disable_parallel_tool_use"))
        messages = [message for each in self.messages for message in each.plain()]
        if messages and messages[-1]["role"] == "assistant":
            raise Refusal(400, "A reply cannot be prefilled: the conversation must end with a user's message.")
        return self._question([*system, *messages], self.tools, calls, self.stop_sequences)

    def reply(self, answer: Answer) -> Json:
        ended = "tool_use" if "tool_calls" in answer.message else "stop_sequence" if answer.stopped_at else "end_turn"
        return answer.extra | {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": list(_blocks(answer.message)),
            "stop_reason": "max_tokens" if answer.cut_by else ended,
            "stop_sequence": answer.stopped_at,
            "usage": {"input_tokens": answer.context_tokens, "output_tokens": answer.sampled_tokens},
        }

    def events(self, answer: Answer) -> Iterator[Event]:
        whole = self.reply(answer)
        end = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
        begun: Json = whole | dict.fromkeys(end) | {"content": [], "usage": whole["usage"] | {"output_tokens": 0}}
        events: list[tuple[str, Json]] = [("message_start", {"message": begun})]
        for index, block in enumerate(whole["content"]):
            kind, is_call = block["type"], block["type"] == "tool_use"
            empty: Json = {"input": {}} if is_call else {kind: ""}
            more = {"partial_json": json.dumps(block["input"])} if is_call else {kind: block[kind]}
            delta = {"type": _DELTAS[kind]} | more
            events += [
                ("content_block_start", {"index": index, "content_block": block | empty}),
                ("content_block_delta", {"index": index, "delta": delta}),
                ("content_block_stop", {"index": index}),
            ]
        events += [("message_delta", {"delta": end, "usage": whole["usage"]}), ("message_stop", {})]
        return ((name, {"type": name} | data) for name, data in events)

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = _ERRORS.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": str(refusal)}}


def _blocks(message: Message) -> Iterator[Json]:
    if thought := message.get("reasoning_content"):
        yield {"type": "thinking", "thinking": thought, "signature": ""}
    if message["content"] or "tool_calls" not in message:
        yield {"type": "text", "text": message["content"]}
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        yield {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}
