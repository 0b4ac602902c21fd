"""Rewrites a conversation into the form that a chat template accepts, since templates differ in what they take."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from strop.episodes.episode import Message


@dataclass(frozen=True)
class ToolCallStyle:
    """What a chat template expects of past tool calls: the form of their ids, and arguments as a dict or as text."""

    ids: Literal["unchanged", "nine_characters", "by_name"] = "unchanged"
    """Mistral's template insists on nine characters. Kimi's shows the id in place of the name, so it must hold that."""
    arguments_as_text: bool = False
    has_no_content: bool = False
    """Whether a message with calls must have None as its content."""

    def apply(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages with their calls in this style, and with results that refer to the calls' new ids."""
        new_ids: dict[Any, str] = {}
        numbers = itertools.count()
        styled = []
        for message in messages:
            if "tool_calls" in message:
                calls = [self._styled_call(call, next(numbers), new_ids) for call in message["tool_calls"]]
                content = None if self.has_no_content else message["content"]
                styled.append(message | {"content": content, "tool_calls": calls})
            elif message.get("tool_call_id") in new_ids:
                styled.append(message | {"tool_call_id": new_ids[message.get("tool_call_id")]})
            else:
                styled.append(message)
        return styled

    def _styled_call(self, call: dict[str, Any], number: int, new_ids: dict[Any, str]) -> dict[str, Any]:
        """Return the conversation's call of this number in the style. If it gets a new id, add that to `new_ids`."""
        function = dict(call["function"])
        if self.arguments_as_text:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        if self.ids == "unchanged":
            return call | {"function": function}
        if self.ids == "by_name":
            new_id = f"functions.{function['name']}:{number}"
        else:
            new_id = hashlib.sha256(bytes(number)).hexdigest()[:9]
        new_ids[call.get("id")] = new_id
        return call | {"function": function, "id": new_id}


STYLES = [
    ToolCallStyle(ids, arguments_as_text, has_no_content)
    for ids in ("unchanged", "nine_characters", "by_name")
    for has_no_content in (False, True)
    for arguments_as_text in (False, True)
]
"""Every style, in the order in which they are tried on a template."""


def with_system(messages: Sequence[Message], text: str) -> list[Message]:
    """Add `text` to the end of the system prompt, or as the system prompt if there is none."""
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{"role": "system", "content": f"{first['content']}\n\n{text}"}, *rest]


def without_system(messages: Sequence[Message]) -> list[Message]:
    """Move the system prompt to the start of the first user's message, for a template that has no system role."""
    first, *rest = messages
    if first["role"] != "system" or not rest:
        return list(messages)
    return [rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}, *rest[1:]]


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Join the system messages at the start, and make any later one the user's, for a template that takes only one.

    A later one stays in its place, so that the history before it does not change.
    """
    rewritten: list[Message] = []
    follows_system = False
    for message in messages:
        is_system = message["role"] == "system"
        last = rewritten[-1] if rewritten else None
        joins_system = is_system and last and last["role"] == "system"
        joins_user = last and last["role"] == "user" and (is_system or (follows_system and message["role"] == "user"))
        if last and (joins_system or joins_user):
            rewritten[-1] = last | {"content": f"{last['content']}\n\n{message['content']}"}
        else:
            rewritten.append(message | {"role": "user"} if is_system and last else message)
        follows_system = is_system
    return rewritten


def with_several_calls_as_text(message: Message) -> Message:
    """Write a message's calls out as Llama 3 does if there are several, which its template refuses."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if len(calls) < 2:
        return message
    texts = (json.dumps({"name": call["name"], "parameters": call["arguments"]}, ensure_ascii=False) for call in calls)
    return {"role": "assistant", "content": "; ".join(texts)}


def without_stray_results(messages: Sequence[Message]) -> list[Message]:
    """Make a user's message of each tool result that follows no call, such as the error for a malformed one."""
    rewritten = []
    follows_calls = False
    for message in messages:
        is_result = message["role"] == "tool"
        follows_calls = "tool_calls" in message or (follows_calls and is_result)
        is_stray = is_result and not follows_calls
        rewritten.append({"role": "user", "content": message["content"]} if is_stray else message)
    return rewritten


def without_empty_content(message: Message) -> Message:
    """Give a message that has neither text nor calls a space, for a template that refuses an empty one."""
    return message if message["content"] or "tool_calls" in message else message | {"content": " "}


def with_thinking(message: Message) -> Message:
    """Copy the reasoning to `thinking`, where gpt-oss's template reads it.

    Beside a call that template has no place for other text, so there the content joins the reasoning.
    """
    thought = message.get("reasoning_content")
    if not thought:
        return message
    if "tool_calls" in message:
        return message | {"thinking": "\n".join(filter(None, [thought, message["content"]])), "content": ""}
    return message | {"thinking": thought}
