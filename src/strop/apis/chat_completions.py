"""OpenAI's Chat Completions API."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field, PrivateAttr

from strop.apis import body
from strop.apis.body import Event, RequestBody, ResponseStore
from strop.apis.exchange import Json, TurnRequest, TurnResult
from strop.apis.fields import MAX_ITEMS, Arguments, Function, Part, StopStrings, TextOrImages
from strop.episodes.episode import Message
from strop.settings import OneOrMany


class _CalledFunction(Part):
    name: str
    arguments: Arguments = "{}"


class _Call(Part):
    id: str
    function: _CalledFunction


class _Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: TextOrImages = ""
    reasoning: str | None = Field(default=None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def as_message(self) -> Message:
        if self.role == "assistant":
            calls = [
                body.tool_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ()
            ]
            return body.assistant_message(self.content, self.reasoning, calls)
        if self.role == "tool":
            return {"role": "tool", "tool_call_id": self.tool_call_id or "", "content": self.content}
        return body.input_message(self.role, self.content)


class _Tool(Part):
    type: Literal["function"]
    function: Function


class ChatCompletions(RequestBody):
    """A request to `/chat/completions`. It is the one API that can stream a turn while that is being sampled."""

    messages: list[_Message] = Field(max_length=MAX_ITEMS)
    tools: list[_Tool] = Field(default_factory=list, max_length=MAX_ITEMS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    stop: Annotated[StopStrings, OneOrMany] = Field(default_factory=list)
    stream_options: Json = Field(default_factory=dict)

    hints: ClassVar = {"reasoning_effort", "verbosity", "prediction"}
    neutral_values: ClassVar = {
        "n": (1,),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "logit_bias": ({},),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "modalities": (["text"],),
        "response_format": ({"type": "text"},),
    }
    _sent: dict[str, str] = PrivateAttr(default_factory=dict)
    """The text that has been streamed so far, by its field."""

    def turn_request(self, memory: ResponseStore) -> TurnRequest:
        messages = [message.as_message() for message in self.messages]
        functions = [tool.function for tool in self.tools]
        return self._turn_request(messages, functions, self.tool_choice, self.parallel_tool_calls, self.stop)

    def response(self, result: TurnResult) -> Json:
        message = result.message | {"refusal": None}
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(result), "logprobs": None}
        return self._envelope("chat.completion", [choice]) | {"usage": _usage(result)} | result.extra

    def partial_event(self, field: str, text: str) -> Event:
        delta = {field: text}
        if not self._sent:
            delta["role"] = "assistant"
        self._sent[field] = self._sent.get(field, "") + text
        return None, self._chunk(delta)

    def events(self, result: TurnResult) -> Iterator[Event]:
        message = result.message
        if message.get("reasoning_content") and "reasoning_content" not in self._sent:
            yield self.partial_event("reasoning_content", message["reasoning_content"])
        unsent = message["content"]
        if sent := self._sent.get("content"):
            # Reasoning in the middle of a reply takes away the space at its start.
            unsent = unsent.lstrip().removeprefix(sent.lstrip())
        yield self.partial_event("content", unsent)
        for index, call in enumerate(message.get("tool_calls", ())):
            yield None, self._chunk({"tool_calls": [{"index": index, **call}]})
        yield None, self._chunk({}, _finish_reason(result)) | result.extra
        if self.stream_options.get("include_usage"):
            yield None, self._chunk({}) | {"choices": [], "usage": _usage(result)}
        yield None, "[DONE]"

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        return self._envelope("chat.completion.chunk", [{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        header = {"id": f"chatcmpl-{self._id}", "object": kind, "created": self._created, "model": self.model}
        return header | {"choices": choices}


def _finish_reason(result: TurnResult) -> str:
    if result.cut_by:
        return "length"
    return "tool_calls" if "tool_calls" in result.message else "stop"


def _usage(result: TurnResult) -> Json:
    return {
        "prompt_tokens": result.context_tokens,
        "completion_tokens": result.sampled_tokens,
        "total_tokens": result.context_tokens + result.sampled_tokens,
    }
