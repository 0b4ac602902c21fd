"""Writes the `tags` format, for templates that know nothing of tools: calls and results sit in the assistant's text."""

import json
from collections.abc import Sequence
from typing import Any

from strop.chat.formats import Schema, parameters_of
from strop.episodes.episode import Message


def result(message: Message) -> str:
    return f"<result>{message['content']}</result>\n"


def said(message: Message, tools: Sequence[Schema]) -> str:
    calls = (_call(**call["function"], tools=parameters_of(tools)) for call in message.get("tool_calls", ()))
    return str(message["content"]) + "".join(calls)


def fold(messages: Sequence[Message], tools: Sequence[Schema]) -> list[Message]:
    """Joins each run of calls, results and the answer into one assistant message, and describes the tools."""
    folded: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message["role"] not in ("assistant", "tool"):
            folded.append(message)
            continue
        text = result(message) if message["role"] == "tool" else said(message, tools)
        if before and "tool" in (message["role"], before["role"]) and folded[-1]["role"] == "assistant":
            text = folded.pop()["content"] + text
        folded.append({"role": "assistant", "content": text})
    if tools:
        own = [folded.pop(0)["content"]] if folded[0]["role"] == "system" else []
        folded.insert(0, {"role": "system", "content": "\n\n".join([*own, _description(tools)])})
    return folded


def _call(name: str, arguments: dict[str, Any], tools: dict[str, Schema]) -> str:
    body = next(iter(arguments.values())) if len(arguments) == len(tools.get(name, arguments)) == 1 else arguments or ""
    return f"<{name}>{body if isinstance(body, str) else json.dumps(body, ensure_ascii=False)}</{name}>"


def _description(tools: Sequence[Schema]) -> str:
    lines = ["You can use these tools. A tool's result follows its call, in result tags."]
    for tool in tools:
        name, description, parameters = (tool["function"][key] for key in ("name", "description", "parameters"))
        properties = parameters.get("properties", {})
        plain = not properties or [schema.keys() for schema in properties.values()] == [{"type"}]
        body = "".join(properties) if len(properties) < 2 else "a JSON object of arguments"
        schema = "" if plain else f" Arguments: {json.dumps(parameters, ensure_ascii=False)}"
        lines.append(f"<{name}>{body}</{name}> {description}{schema}".rstrip())
    return "\n".join(lines)
