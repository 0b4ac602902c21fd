"""Formats for which a template need know nothing of tools: calls and results sit in the assistant's own text.

`tags` is ours. The others are, byte for byte, those that published checkpoints were trained on.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from strop.chat import formats
from strop.chat.calls import Parsed, ParsedCall, Schema, parameters_of
from strop.chat.tool_call_style import with_system
from strop.episodes.episode import Message

Tools = Mapping[str, Schema]
"""Each tool's parameters, by its name."""


@dataclass(frozen=True)
class Inline:
    around_result: tuple[str, str] = ("<result>", "</result>\n")
    ends: tuple[str, ...] = ()
    """What ends a turn without being a call."""
    reminder: str = ""

    def openers(self, tools: Tools) -> list[str]:
        return [f"<{name}>" for name in tools]

    def closers(self, tools: Tools) -> list[str]:
        return [f"</{name}>" for name in tools]

    def parse(self, text: str, tools: Tools) -> Parsed:
        return formats.tags(text, tools)

    def call(self, name: str, arguments: dict[str, Any], tools: Tools) -> str:
        is_single = len(arguments) == len(tools.get(name, arguments)) == 1
        body = next(iter(arguments.values())) if is_single else arguments or ""
        return f"<{name}>{body if isinstance(body, str) else json.dumps(body, ensure_ascii=False)}</{name}>"

    def description(self, tools: Sequence[Schema]) -> str:
        lines = ["You can use these tools. A tool's result follows its call, in result tags."]
        for tool in tools:
            name, description, parameters = (tool["function"][key] for key in ("name", "description", "parameters"))
            properties = parameters.get("properties", {})
            plain = not properties or [schema.keys() for schema in properties.values()] == [{"type"}]
            body = "".join(properties) if len(properties) < 2 else "a JSON object of arguments"
            schema = "" if plain else f" Arguments: {json.dumps(parameters, ensure_ascii=False)}"
            lines.append(f"<{name}>{body}</{name}> {description}{schema}".rstrip())
        return "\n".join(lines)

    def result(self, message: Message) -> str:
        return str(message["content"]).join(self.around_result)

    def said(self, message: Message, tools: Sequence[Schema]) -> str:
        calls = (self.call(**call["function"], tools=parameters_of(tools)) for call in message.get("tool_calls", ()))
        return str(message["content"]) + "".join(calls)

    def fold(self, messages: Sequence[Message], tools: Sequence[Schema]) -> list[Message]:
        """Joins each run of calls, results and the answer into one assistant message, and describes the tools."""
        folded: list[Message] = []
        for before, message in zip([None, *messages], messages, strict=False):
            if message["role"] not in ("assistant", "tool"):
                folded.append(message)
                continue
            text = self.result(message) if message["role"] == "tool" else self.said(message, tools)
            if before and "tool" in (message["role"], before["role"]) and folded[-1]["role"] == "assistant":
                text = folded.pop()["content"] + text
            folded.append({"role": "assistant", "content": text})
        return with_system(folded, description) if tools and (description := self.description(tools)) else folded


@dataclass(frozen=True, kw_only=True)
class OneTool(Inline):
    """It has one tool, of any name, that takes one text. The prompt explains it, so nothing is added."""

    opener: str
    closer: str

    def openers(self, tools: Tools) -> list[str]:
        return [self.opener]

    def closers(self, tools: Tools) -> list[str]:
        return [self.closer]

    def description(self, tools: Sequence[Schema]) -> str:
        return ""

    def parse(self, text: str, tools: Tools) -> Parsed:
        before, closed, _ = text.partition(self.closer)
        said, opened, body = before.rpartition(self.opener)
        if opened and closed:
            return said, [self._called(opened + body + closed, body, tools)]
        if not (opened or closed) or any(end in text for end in self.ends):
            return text, []
        return said, [ParsedCall(text[len(said) :], next(iter(tools)), error=f"write {self.opener}...{self.closer}")]

    def call(self, name: str, arguments: dict[str, Any], tools: Tools) -> str:
        return f"{self.opener}{next(iter(arguments.values()), '')}{self.closer}"

    def _called(self, text: str, body: str, tools: Tools) -> ParsedCall:
        [(name, [key])] = tools.items()
        return ParsedCall(text, name, {key: body.strip()})


_BLOCK = re.compile(r"```py(?:thon)?\b(.*?)```\s*", re.S)


class CodeBlocks(OneTool):
    """Code runs only when its output is asked for. All the blocks of a turn run as one."""

    def parse(self, text: str, tools: Tools) -> Parsed:
        before, closed, _ = text.partition(self.closer)
        if not closed:
            return text, []
        if not (blocks := _BLOCK.findall(before)):
            error = f"write a {self.opener} block, and close it, before {self.closer}"
            return before, [ParsedCall(closed, next(iter(tools)), error=error)]
        return _BLOCK.sub("", before), [self._called(text, "\n".join(map(str.strip, blocks)), tools)]

    def call(self, name: str, arguments: dict[str, Any], tools: Tools) -> str:
        return f"{self.opener}\n{next(iter(arguments.values()), '')}\n```\n{self.closer}"


INLINE: dict[str, Inline] = {
    "tags": Inline(),
    "torl": CodeBlocks(("\n", "\n```\n"), opener="```python", closer="```output"),
    "search-r1": OneTool(
        ("\n\n<information>", "</information>\n\n"), ("</answer>",), opener="<search>", closer="</search>"
    ),
    "sql": OneTool(
        ("\n\n<observation>", "</observation>\n\n"),
        ("</solution>",),
        "\n<reminder>You have {} turns left to complete the task.</reminder>",
        opener="<sql>",
        closer="</sql>",
    ),
}
