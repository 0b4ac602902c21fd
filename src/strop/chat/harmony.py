"""Parses Harmony, in which gpt-oss writes a turn as several messages on channels: reasoning, an answer or a call."""

import re

from strop.chat.calls import Parsed, ParsedCall, ToolParameters, call_with_arguments, parse_json
from strop.chat.reasoning import ReplyParts

_MESSAGE_BOUNDARY = re.compile(r"<\|end\|>(?:<\|start\|>assistant)?")
_MESSAGE_START = "<|start|>assistant"
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([\w.-]*)")


def split(text: str) -> ReplyParts:
    """Take the `analysis` channel as the reasoning. A call stays in the rest with its header, for `parse` to read."""
    thoughts = []
    said = ""
    for index, message in enumerate(_MESSAGE_BOUNDARY.split(text)):
        header, separator, body = message.partition("<|message|>")
        if separator and _RECIPIENT.search(header):
            said += _MESSAGE_START + message
        elif "<|channel|>analysis" in header:
            thoughts.append(body)
        elif separator or index > 0 or "<|channel|>" in header:
            said += body
        else:  # the model wrote plain text, with no header at all
            said += message
    return ReplyParts("\n".join(thoughts) if thoughts else None, said)


def parse(text: str, tools: ToolParameters) -> Parsed:
    """Parse a message to `functions.NAME`, whose body is the arguments. A turn ends with its one call."""
    before_body, separator, body = text.partition("<|message|>")
    content, start, header = before_body.rpartition(_MESSAGE_START)
    recipient = _RECIPIENT.search(header)
    if not (separator and recipient):
        return text, []
    written = start + header + separator + body
    try:
        return content, [call_with_arguments(written, recipient[1], parse_json(body.strip() or "{}"))]
    except ValueError as error:
        return content, [ParsedCall(written, recipient[1], error=f"the arguments are not valid JSON: {error}")]
