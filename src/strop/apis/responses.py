"""OpenAI's Responses API, in which one assistant's message is a run of items: its reasoning, its text and its calls."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PrivateAttr, field_validator

from strop.apis import body
from strop.apis.body import Event, RequestBody, ResponseStore
from strop.apis.exchange import ApiError, Json, TurnRequest, TurnResult, Unsupported
from strop.apis.fields import MAX_ITEMS, Arguments, Part, Text, TextOrImages
from strop.apis.response_tools import CUSTOM_ARGUMENT, OfferedTool, Tool, flat_name, offered
from strop.episodes.episode import Message


class _Message(Part):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: TextOrImages


class _Reasoning(Part):
    type: Literal["reasoning"]
    content: Text = ""


class _Call(Part):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: Arguments


class _CustomCall(Part):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    @property
    def arguments(self) -> Json:
        return {CUSTOM_ARGUMENT: self.input}


class _Result(Part):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: TextOrImages


class _AdditionalTools(Part):
    type: Literal["additional_tools"]
    tools: list[Tool] = Field(max_length=MAX_ITEMS)


_Item = _Message | _Reasoning | _Call | _CustomCall | _Result | _AdditionalTools


class Responses(RequestBody):
    """A request to `/responses`. It may leave the earlier conversation to the server, with `previous_response_id`."""

    input: list[Annotated[_Item, Field(discriminator="type")]] = Field(max_length=MAX_ITEMS)
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_ITEMS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: Json = Field(default_factory=dict)

    hints: ClassVar = {"reasoning", "stream_options"}
    neutral_values: ClassVar = {
        "background": (False,),
        "include": ([], ["reasoning.encrypted_content"]),
        "top_logprobs": (0,),
        "truncation": ("disabled", "auto"),  # either way, a context that is full gets the error for that
    }
    _memory: ResponseStore = PrivateAttr()
    _history: list[Message] = PrivateAttr()
    _offered: dict[str, OfferedTool] = PrivateAttr()

    @field_validator("input", mode="before")
    @classmethod
    def _expand_short_forms(cls, items: Any) -> Any:
        """A string stands for one message of the user's, and an item without a type is a message."""
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        if not isinstance(items, list) or len(items) > MAX_ITEMS:
            return items
        return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]

    def turn_request(self, memory: ResponseStore) -> TurnRequest:
        if self.text.get("format") not in (None, {"type": "text"}):
            raise Unsupported("text", "the model cannot be held to a format")
        previous = self.previous_response_id
        if previous and previous not in memory:
            raise ApiError(400, "This episode has no such response.", "previous_response_id")
        self._memory = memory
        self._history = [*memory.get(previous or "", ()), *_messages(self.input)]
        system = [body.input_message("system", self.instructions)] if self.instructions else []
        additional = [tool for item in self.input if isinstance(item, _AdditionalTools) for tool in item.tools]
        tools = list(offered([*self.tools, *additional]))
        self._offered = {tool.function.name: tool for tool in tools}
        functions = [tool.function for tool in tools]
        return self._turn_request([*system, *self._history], functions, self.tool_choice, self.parallel_tool_calls)

    def response(self, result: TurnResult) -> Json:
        response_id = f"resp_{self._id}"
        self._memory[response_id] = [*self._history, result.message]
        return result.extra | {
            "id": response_id,
            "object": "response",
            "created_at": self._created,
            "status": "incomplete" if result.cut_by else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if result.cut_by else None,
            "error": None,
            "output": list(self._items(result)),
            "usage": {
                "input_tokens": result.context_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": result.sampled_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": result.context_tokens + result.sampled_tokens,
            },
            **self.model_dump(
                include={"model", "instructions", "previous_response_id", "tools", "tool_choice", "parallel_tool_calls"}
            ),
        }

    def events(self, result: TurnResult) -> Iterator[Event]:
        whole = self.response(result)
        start: Json = whole | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        events: list[tuple[str, Json]] = [("created", {"response": start}), ("in_progress", {"response": start})]
        for index, item in enumerate(whole["output"]):
            events += [(name, {"output_index": index} | data) for name, data in _item_events(item)]
        events.append((whole["status"], {"response": whole}))
        for number, (name, data) in enumerate(events):
            yield f"response.{name}", {"type": f"response.{name}", "sequence_number": number} | data

    def _items(self, result: TurnResult) -> Iterator[Json]:
        message = result.message
        status = {"status": "incomplete" if result.cut_by else "completed"}
        if thought := message.get("reasoning_content"):
            content = [{"type": "reasoning_text", "text": thought}]
            yield {"type": "reasoning", "id": f"rs_{self._id}", "summary": [], "content": content} | status
        if message["content"] or "tool_calls" not in message:
            content = [{"type": "output_text", "text": message["content"], "annotations": []}]
            yield {"type": "message", "id": f"msg_{self._id}", "role": "assistant", "content": content} | status
        for index, call in enumerate(message.get("tool_calls", ())):
            header = {"type": "function_call", "id": f"fc_{self._id}_{index}", "call_id": call["id"]}
            function = call["function"]
            tool = self._offered.get(function["name"])
            yield header | (tool.call_item(function["arguments"]) if tool else function) | status


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    """Yield the events that add an item empty, fill it with one delta, and finish it."""
    place = {"item_id": item["id"]}
    empty: Json = {"content": []} if "content" in item else {"input" if "input" in item else "arguments": ""}
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"arguments": item["arguments"], "name": item["name"]}
    elif item["type"] == "custom_tool_call":
        yield "custom_tool_call_input.delta", place | {"delta": item["input"]}
        yield "custom_tool_call_input.done", place | {"input": item["input"]}
    for part in item.get("content", ()):
        place |= {"content_index": 0}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}


def _messages(items: list[_Item]) -> list[Message]:
    """Return the items as chat messages, joining those of one assistant's turn."""
    messages: list[Message] = []
    for previous, item in zip([None, *items], items, strict=False):
        if isinstance(item, _AdditionalTools):
            continue
        if isinstance(item, _Result):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif isinstance(item, _Message) and item.role != "assistant":
            messages.append(body.input_message(item.role, item.content))
        else:
            follows_assistant = bool(messages) and messages[-1]["role"] == "assistant"
            # After a turn's text, only its calls can follow.
            if not follows_assistant or (isinstance(previous, _Message) and not isinstance(item, _Call | _CustomCall)):
                messages.append(body.assistant_message("", None, []))
            if isinstance(item, _Call | _CustomCall):
                call = body.tool_call(item.call_id, flat_name(item.namespace, item.name), item.arguments)
                messages[-1].setdefault("tool_calls", []).append(call)
            elif item.content:
                messages[-1]["content" if isinstance(item, _Message) else "reasoning_content"] = item.content
    return messages
