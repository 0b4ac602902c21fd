"""OpenAI's Chat Completions."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field, PrivateAttr

from strop.apis import body
from strop.apis.body import Arguments, Body, Event, Function, Memory, Part, Shown, Stops
from strop.apis.exchange import Answer, Json, Question
from strop.episodes.episode import Message
from strop.settings import OneOrMany


class _Called(Part):
    name: str
    arguments: Arguments = "{}"


class _Call(Part):
    id: str
    function: _Called


class _Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Shown = ""
    reasoning: str | None = Field(default=None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def plain(self) -> Message:
        if self.role == "assistant":
            calls = [body.call(each.id, each.function.name, each.function.arguments) for each in self.tool_calls or ()]
            return body.assistant(self.content, self.reasoning, calls)
        if self.role == "tool":
            return {"role": "tool", "tool_call_id": self.tool_call_id or "", "content": self.content}
        return body.spoken(self.role, self.content)


class _Tool(Part):
    type: Literal["function"]
    function: Function


class ChatCompletions(Body):
    messages: list[_Message] = Field(max_length=body.MAX_ITEMS)
    tools: list[_Tool] = Field(default_factory=list, max_length=body.MAX_ITEMS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    stop: Annotated[Stops, OneOrMany] = Field(default_factory=list)
    stream_options: Json = Field(default_factory=dict)

    hints: ClassVar = {"reasoning_effort", "verbosity", "prediction"}
    neutral: ClassVar = {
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

    def question(self, memory: Memory) -> Question:
        calls = body.calls_allowed(self.tool_choice, self.parallel_tool_calls)
        messages, functions = [each.plain() for each in self.messages], [each.function for each in self.tools]
        return self._question(messages, functions, calls, self.stop)

    def reply(self, answer: Answer) -> Json:
        message = answer.message | {"refusal": None}
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(answer), "logprobs": None}
        return self._envelope("chat.completion", [choice]) | {"usage": _usage(answer)} | answer.extra

    def partial(self, field: str, text: str) -> Event:
        delta = {field: text} | ({} if self._sent else {"role": "assistant"})
        self._sent[field] = self._sent.get(field, "") + text
        return None, self._chunk(delta)

    def events(self, answer: Answer) -> Iterator[Event]:
        message = answer.message
        if (thought := message.get("reasoning_content")) and "reasoning_content" not in self._sent:
            yield self.partial("reasoning_content", thought)
        content, sent = message["content"], self._sent.get("content", "")
        # Reasoning in the middle of a reply takes away the space at its start.
        yield self.partial("content", content.lstrip().removeprefix(sent.lstrip()) if sent else content)
        for index, call in enumerate(message.get("tool_calls", ())):
            yield None, self._chunk({"tool_calls": [{"index": index, **call}]})
        yield None, self._chunk({}, _finish_reason(answer)) | answer.extra
        if self.stream_options.get("include_usage"):
            yield None, self._chunk({}) | {"choices": [], "usage": _usage(answer)}
        yield None, "[DONE]"

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        return self._envelope("chat.completion.chunk", [{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        names = {"id": f"chatcmpl-{self._id}", "object": kind, "created": self._created, "model": self.model}
        return names | {"choices": choices}


def _finish_reason(answer: Answer) -> str:
    return "length" if answer.cut_by else "tool_calls" if "tool_calls" in answer.message else "stop"


def _usage(answer: Answer) -> Json:
    read, written = answer.context_tokens, answer.sampled_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
