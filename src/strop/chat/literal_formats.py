"""Parsers for the formats whose arguments are neither JSON nor markup: Python's calls, and Gemma 4's objects."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from strop.chat.calls import Parsed, ParsedCall, ToolParameters, call_with_arguments, parse_each_call, parse_json

_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_PYTHON_TOKEN = re.compile(rf"{_STRING}|[()\[\]{{}},\n]", re.S)
_PYTHON_CALL = re.compile(r"\s*([\w.-]+)\s*\((.*)\)\s*", re.S)
_KEYWORD = re.compile(r"\s*([\w.-]+)\s*=(.*)", re.S)
_JSON_NAMES = {"true": "True", "false": "False", "null": "None"}


def python_calls(opener: str, closer: str, text: str, tools: ToolParameters) -> Parsed:
    """Parse `NAME(KEY=VALUE, ...)` between two markers. OLMo 3 has a call on each line, and LFM2.5 a list of them."""
    content, opened, rest = text.partition(opener)
    if not opened:
        return text, []
    body, closed, after = rest.rpartition(closer)
    try:
        if not closed:
            raise ValueError(f"{closer} must follow the calls")
        blocks = [block.strip() for block in re.split(rf"{re.escape(closer)}\s*{re.escape(opener)}", body)]
        lists = [block[1:-1] if block.startswith("[") and block.endswith("]") else block for block in blocks]
        calls = [_python_call(piece) for listed in lists for piece in _pieces(listed, ",\n")]
        if not calls:
            raise ValueError("there is no call")
    except ValueError as error:
        return content.strip(), [ParsedCall(opened + rest, error=f"{error}. Write NAME(KEY=VALUE, ...)")]
    return (content + after).strip(), calls


def _python_call(text: str) -> ParsedCall:
    call = _PYTHON_CALL.fullmatch(text)
    if not call:
        raise ValueError("this is not a call")
    arguments = {}
    for piece in _pieces(call[2], ","):
        keyword = _KEYWORD.fullmatch(piece)
        if not keyword:
            raise ValueError("each argument needs its name")
        arguments[keyword[1]] = _python_value(keyword[2].strip())
    return ParsedCall(text.strip(), call[1], arguments)


def _pieces(text: str, separators: str) -> Iterator[str]:
    """Split the text at the separators that are outside all strings and brackets."""
    depth = start = 0
    for token in _PYTHON_TOKEN.finditer(text):
        if token[0] in ("(", "[", "{"):
            depth += 1
        elif token[0] in (")", "]", "}"):
            depth -= 1
        elif token[0] in separators and not depth:
            if text[start : token.start()].strip():
                yield text[start : token.start()]
            start = token.end()
    if text[start:].strip():
        yield text[start:]


def _python_value(text: str) -> Any:
    """Read a literal. Templates mix JSON's spellings with Python's, and some leave line breaks in strings."""
    try:
        return parse_json(text)
    except ValueError:
        pass
    source = re.sub(
        rf"{_STRING}|\b(?:true|false|null)\b",
        lambda token: _JSON_NAMES.get(token[0]) or token[0].replace("\n", "\\n"),
        text,
        flags=re.S,
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            return parse_json(json.dumps(ast.literal_eval(source)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError("a value must be a number, a string in quotes, a list or a dict") from None


GEMMA_OPENER, GEMMA_CLOSER = "<|tool_call>", "<tool_call|>"
_GEMMA_CALL = re.compile(r"\s*call:([\w.-]+)\s*(\{.*\})\s*", re.S)
_GEMMA_TOKEN = re.compile(r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])\s*([\w$.-]+)(?=\s*:)|"(?:[^"\\]|\\.)*"|\bNone\b', re.S)


def gemma4(text: str, tools: ToolParameters) -> Parsed:
    """Parse `<|tool_call>call:NAME{KEY:VALUE}<tool_call|>`, in which a string stands between two `<|"|>`."""

    def as_json(token: re.Match[str]) -> str:
        string = token[1] if token[1] is not None else token[2]
        if string is not None:
            return json.dumps(string)
        return "null" if token[0] == "None" else token[0]

    def read(start: int) -> tuple[ParsedCall, int]:
        body, closed, _ = text[start + len(GEMMA_OPENER) :].partition(GEMMA_CLOSER)
        written = GEMMA_OPENER + body + closed
        call = _GEMMA_CALL.fullmatch(body)
        try:
            if not (call and closed):
                raise ValueError("it is not complete")
            parsed = call_with_arguments(written, call[1], parse_json(_GEMMA_TOKEN.sub(as_json, call[2])))
        except ValueError as error:
            parsed = ParsedCall(written, error=f"write call:NAME{{KEY:VALUE}}, with strings in their quotes ({error})")
        return parsed, start + len(written)

    return parse_each_call(text, read, GEMMA_OPENER)
