"""Finds the tool call in a VerlTool "action", which is the whole text of a turn, and the wrapper for its result."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from strop.chat import formats
from strop.chat.calls import Schema, parameters_of
from strop.chat.inline import INLINE
from strop.tools.toolbox import Request

_FENCE_LANGUAGES = {"python": "python|py", "bash": "bash|sh|shell|terminal"}
"""For each tool that takes code blocks, a regular expression for the languages that mark them."""
_INLINE_FORMATS = {"search": "search-r1", "sql": "sql"}
"""The tools whose results are wrapped as in one of strop's tool formats."""


@dataclass(frozen=True)
class Action:
    """A tool call, and how VerlTool would present its result."""

    request: Request
    around: tuple[str, str] = ("", "")
    """The text before and after the result."""
    reminder: str = ""
    """A text that follows the result, with `{}` for the number of turns that are left."""

    def wrapped(self, text: str, turns_left: object) -> str:
        """Return the call's result as the observation that the client appends to the turn."""
        before, after = self.around
        return before + text + self.reminder.format(turns_left) + after


def parse(text: str, schemas: Sequence[Schema], is_notebook: bool) -> Action | None:
    """Return the call in a turn: a final `<tool_call>`, or else `<NAME>...</NAME>`, or else code blocks.

    `is_notebook` says that Python keeps its state. VerlTool then marks a result with `output`, and else with `result`.
    """
    tools = parameters_of(schemas)
    if text.rstrip().endswith("</tool_call>"):
        _, calls = formats.hermes(text, tools)
        if calls:
            return Action(Request(calls[-1].name, calls[-1].arguments, calls[-1].error))
    result_mark = "output" if is_notebook else "result"
    return _tagged_call(text, tools, result_mark) or _code_blocks(text, tools, result_mark)


def is_final(text: str) -> bool:
    """Return whether a turn ends its episode in any inline tool format, as one with `</answer>` does."""
    return any(end in text for inline in INLINE.values() for end in inline.ends)


def _tagged_call(text: str, tools: Mapping[str, Schema], result_mark: str) -> Action | None:
    """Return the call of the tool whose tag closes last. All blocks of Python run, and of other tools only the last."""
    for name in sorted(tools, key=lambda name: -text.rfind(f"</{name}>")):
        bodies = _between(text, f"<{name}>", f"</{name}>")
        if not bodies:
            continue
        body = "\n".join(bodies) if name == "python" else bodies[-1]
        _, [call] = formats.tags(f"<{name}>{body}</{name}>", {name: tools[name]})
        request = Request(call.name, call.arguments, call.error)
        if name in _INLINE_FORMATS:
            inline = INLINE[_INLINE_FORMATS[name]]
            return Action(request, inline.around_result, inline.reminder)
        tag = result_mark if name == "python" else "result"
        return Action(request, (f"\n<{tag}>\n", f"\n</{tag}>\n"))
    return None


def _code_blocks(text: str, tools: Mapping[str, Schema], result_mark: str) -> Action | None:
    """Return one call that runs all of the turn's Markdown code blocks in a tool's language."""
    for name in _FENCE_LANGUAGES.keys() & tools.keys():
        blocks = re.findall(rf"```(?:{_FENCE_LANGUAGES[name]})\b(.*?)```", text, re.S)
        if blocks and len(tools[name]) == 1:
            [parameter] = tools[name]
            request = Request(name, {parameter: "\n".join(map(str.strip, blocks))})
            has_opened_output = text.rstrip().endswith("```output")
            opening = "\n" if has_opened_output else f"\n```{result_mark}\n"
            return Action(request, (opening, "\n```\n"))
    return None


def _between(text: str, opener: str, closer: str) -> list[str]:
    return [part.rpartition(opener)[2].strip() for part in text.split(closer)[:-1] if opener in part]
