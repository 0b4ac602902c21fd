"""VerlTool sends a turn's whole text. This finds the call in it, and the wrapper that its result should come in."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from strop.chat import formats
from strop.chat.calls import Schema, parameters_of
from strop.chat.inline import INLINE
from strop.tools.toolbox import Request

_FENCES = {"python": "python|py", "bash": "bash|sh|shell|terminal"}


@dataclass(frozen=True)
class Action:
    request: Request
    around: tuple[str, str] = ("", "")
    reminder: str = ""

    def wrapped(self, text: str, turns_left: object) -> str:
        return (text + self.reminder.format(turns_left)).join(self.around)


def parse(text: str, schemas: Sequence[Schema], is_notebook: bool) -> Action | None:
    """VerlTool's stateful Python says `output` where its stateless one says `result`."""
    tools = parameters_of(schemas)
    if text.rstrip().endswith("</tool_call>") and (calls := formats.hermes(text, tools)[1]):
        return Action(Request(calls[-1].name, calls[-1].arguments, calls[-1].error))
    word = "output" if is_notebook else "result"
    for name in sorted(tools, key=lambda name: -text.rfind(f"</{name}>")):
        if not (bodies := _between(text, f"<{name}>", f"</{name}>")):
            continue
        body = "\n".join(bodies) if name == "python" else bodies[-1]
        [call] = formats.tags(f"<{name}>{body}</{name}>", {name: tools[name]})[1]
        request = Request(call.name, call.arguments, call.error)
        if inline := INLINE.get({"search": "search-r1", "sql": "sql"}.get(name, "")):
            return Action(request, inline.around_result, inline.reminder)
        tag = word if name == "python" else "result"
        return Action(request, (f"\n<{tag}>\n", f"\n</{tag}>\n"))
    for name in _FENCES.keys() & tools.keys():
        blocks = re.findall(rf"```(?:{_FENCES[name]})\b(.*?)```", text, re.S)
        if blocks and len(keys := list(tools[name])) == 1:
            request = Request(name, {keys[0]: "\n".join(map(str.strip, blocks))})
            return Action(request, ("\n" if text.rstrip().endswith("```output") else f"\n```{word}\n", "\n```\n"))
    return None


def is_final(text: str) -> bool:
    return any(end in text for inline in INLINE.values() for end in inline.ends)


def _between(text: str, opener: str, closer: str) -> list[str]:
    return [part.rpartition(opener)[2].strip() for part in text.split(closer)[:-1] if opener in part]
