"""gpt-oss writes a turn as several messages, each on a channel: its reasoning, its answer, or a call."""

import re
from collections.abc import Mapping

from strop.chat.calls import Parsed, ParsedCall, Schema, whole_json, with_arguments
from strop.chat.reasoning import Split

_BETWEEN = re.compile(r"<\|end\|>(?:<\|start\|>assistant)?")
_CALL = "<|start|>assistant"
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([\w.-]*)")


def split(text: str) -> Split:
    """A call stays in what is said, with its header."""
    thoughts, said = [], ""
    for number, message in enumerate(_BETWEEN.split(text)):
        header, has_body, body = message.partition("<|message|>")
        if has_body and _RECIPIENT.search(header):
            said += _CALL + message
        elif "<|channel|>analysis" in header:
            thoughts.append(body)
        else:
            said += body if has_body or number or "<|channel|>" in header else message
    return Split("\n".join(thoughts) if thoughts else None, said)


def parse(text: str, tools: Mapping[str, Schema]) -> Parsed:
    header, has_body, body = text.partition("<|message|>")
    said, opener, header = header.rpartition(_CALL)
    if not (has_body and (recipient := _RECIPIENT.search(header))):
        return text, []
    written = opener + header + has_body + body
    try:
        return said, [with_arguments(written, recipient[1], whole_json(body.strip() or "{}"))]
    except ValueError as error:
        return said, [ParsedCall(written, recipient[1], error=f"the arguments are not valid JSON: {error}")]
