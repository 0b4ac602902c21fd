"""Templates differ in how they want to be given the same conversation."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from strop.episodes.episode import Message


@dataclass(frozen=True)
class ToolCallStyle:
    """Of calls."""

    ids: Literal["own", "nine_characters", "by_name"] = "own"
    """Mistral's insists on the second, and Kimi's shows the id in place of the name."""
    arguments_as_text: bool = False
    has_no_content: bool = False

    def of(self, messages: Sequence[Message]) -> list[Message]:
        ids: dict[Any, str] = {}
        numbers = itertools.count()

        def spelt(call: dict[str, Any]) -> dict[str, Any]:
            function, number = dict(call["function"]), next(numbers)
            if self.arguments_as_text:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            if self.ids == "own":
                return call | {"function": function}
            short = hashlib.sha256(bytes(number)).hexdigest()[:9]
            ids[call.get("id")] = f"functions.{function['name']}:{number}" if self.ids == "by_name" else short
            return call | {"function": function, "id": ids[call.get("id")]}

        def message(each: Message) -> Message:
            if "tool_calls" in each:
                content = None if self.has_no_content else each["content"]
                return each | {"content": content, "tool_calls": list(map(spelt, each["tool_calls"]))}
            return each | {"tool_call_id": ids[each.get("tool_call_id")]} if each.get("tool_call_id") in ids else each

        return list(map(message, messages))


SPELLINGS = [
    ToolCallStyle(ids, as_text, has_no_content)
    for ids in ("own", "nine_characters", "by_name")
    for has_no_content in (False, True)
    for as_text in (False, True)
]


def with_system(messages: Sequence[Message], text: str) -> list[Message]:
    """`text` is added to the system prompt."""
    own = [messages[0]["content"]] if messages[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, text])}, *messages[len(own) :]]


def without_system(messages: Sequence[Message]) -> list[Message]:
    """Its text opens the first user's message."""
    first, *rest = messages
    if first["role"] != "system" or not rest:
        return list(messages)
    return [rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}, *rest[1:]]


def without_stray_results(messages: Sequence[Message]) -> list[Message]:
    """The answer to a call that could not be read comes from the user."""
    tidy, is_awaited = [], False
    for message in messages:
        is_awaited = "tool_calls" in message or (is_awaited and message["role"] == "tool")
        is_stray = message["role"] == "tool" and not is_awaited
        tidy.append({"role": "user", "content": message["content"]} if is_stray else message)
    return tidy


def with_thinking(message: Message) -> Message:
    """gpt-oss's name for reasoning. Beside a call, it has no place for other text."""
    if not (thought := message.get("reasoning_content")):
        return message
    if "tool_calls" in message:
        return message | {"thinking": "\n".join(filter(None, [thought, message["content"]])), "content": ""}
    return message | {"thinking": thought}
