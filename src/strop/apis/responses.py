"""OpenAI's Responses. There, one assistant's message is a run of items."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PrivateAttr, field_validator

from strop.apis import body
from strop.apis.body import Arguments, Body, Event, Function, Memory, Part, Shown, Text
from strop.apis.exchange import Answer, Json, Question, Refusal, Unsupported
from strop.episodes.episode import Message


class _Said(Part):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Shown


class _Reasoning(Part):
    type: Literal["reasoning"]
    content: Text = ""


class _Call(Part):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: Arguments


class _Result(Part):
    type: Literal["function_call_output"]
    call_id: str
    output: Shown


class _Tool(Function):
    type: Literal["function"]


_Item = _Said | _Reasoning | _Call | _Result


class Responses(Body):
    input: list[Annotated[_Item, Field(discriminator="type")]] = Field(max_length=body.MAX_ITEMS)
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_Tool] = Field(default_factory=list, max_length=body.MAX_ITEMS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: Json = Field(default_factory=dict)

    hints: ClassVar = {"reasoning", "stream_options"}
    neutral: ClassVar = {
        "background": (False,),
        "include": ([], ["reasoning.encrypted_content"]),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }
    _memory: Memory = PrivateAttr()
    _history: list[Message] = PrivateAttr()

    @field_validator("input", mode="before")
    @classmethod
    def _typed(cls, items: Any) -> Any:
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        if not isinstance(items, list) or len(items) > body.MAX_ITEMS:
            return items
        return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]

    def question(self, memory: Memory) -> Question:
        if self.text.get("format") not in (None, {"type": "text"}):
            raise Unsupported("text", "the model cannot be held to a format")
        if (previous := self.previous_response_id) and previous not in memory:
            raise Refusal(400, "This episode has no such response.", "previous_response_id")
        self._memory, self._history = memory, [*memory.get(previous or "", ()), *_messages(self.input)]
        system = [body.spoken("system", self.instructions)] if self.instructions else []
        calls = body.calls_allowed(self.tool_choice, self.parallel_tool_calls)
        return self._question([*system, *self._history], self.tools, calls)

    def reply(self, answer: Answer) -> Json:
        self._memory[name := f"resp_{self._id}"] = [*self._history, answer.message]
        read, written = answer.context_tokens, answer.sampled_tokens
        return answer.extra | {
            "id": name,
            "object": "response",
            "created_at": self._created,
            "status": "incomplete" if answer.cut_by else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if answer.cut_by else None,
            "error": None,
            "output": list(self._items(answer)),
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + written,
            },
            **self.model_dump(
                include={"model", "instructions", "previous_response_id", "tools", "tool_choice", "parallel_tool_calls"}
            ),
        }

    def events(self, answer: Answer) -> Iterator[Event]:
        whole = self.reply(answer)
        begun: Json = whole | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        events: list[tuple[str, Json]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(whole["output"]):
            events += [(name, {"output_index": index} | data) for name, data in _item_events(item)]
        events.append((whole["status"], {"response": whole}))
        for number, (name, data) in enumerate(events):
            yield f"response.{name}", {"type": f"response.{name}", "sequence_number": number} | data

    def _items(self, answer: Answer) -> Iterator[Json]:
        message, status = answer.message, {"status": "incomplete" if answer.cut_by else "completed"}
        if thought := message.get("reasoning_content"):
            content = [{"type": "reasoning_text", "text": thought}]
            yield {"type": "reasoning", "id": f"rs_{self._id}", "summary": [], "content": content} | status
        if message["content"] or "tool_calls" not in message:
            content = [{"type": "output_text", "text": message["content"], "annotations": []}]
            yield {"type": "message", "id": f"msg_{self._id}", "role": "assistant", "content": content} | status
        for index, call in enumerate(message.get("tool_calls", ())):
            names = {"type": "function_call", "id": f"fc_{self._id}_{index}", "call_id": call["id"]}
            yield names | call["function"] | status


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    place = {"item_id": item["id"]}
    empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"arguments": item["arguments"], "name": item["name"]}
    for part in item.get("content", ()):
        place |= {"content_index": 0}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}


def _messages(items: list[_Item]) -> list[Message]:
    messages: list[Message] = []
    for before, item in zip([None, *items], items, strict=False):
        if isinstance(item, _Result):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif isinstance(item, _Said) and item.role != "assistant":
            messages.append(body.spoken(item.role, item.content))
        else:
            is_open = bool(messages) and messages[-1]["role"] == "assistant"
            if not is_open or (isinstance(before, _Said) and not isinstance(item, _Call)):
                messages.append(body.assistant("", None, []))
            if isinstance(item, _Call):
                messages[-1].setdefault("tool_calls", []).append(body.call(item.call_id, item.name, item.arguments))
            elif item.content:
                messages[-1]["content" if isinstance(item, _Said) else "reasoning_content"] = item.content
    return messages
