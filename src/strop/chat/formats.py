"""The ways in which models write tool calls. A parser never raises: what it cannot read is a call with an error."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from strop.settings import listed

Schema = dict[str, Any]
"""A tool, as the OpenAI API describes one."""

_MAX_NESTING = 32


@dataclass(frozen=True)
class ParsedCall:
    text: str
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


Parsed = tuple[str, list[ParsedCall]]
"""The text outside of calls, and the calls."""
Parser = Callable[[str, Mapping[str, Schema]], Parsed]
"""Takes a reply without its reasoning, and each tool's parameters by its name."""


def parameters_of(tools: Sequence[Schema]) -> dict[str, Schema]:
    return {tool["function"]["name"]: tool["function"]["parameters"].get("properties", {}) for tool in tools}


def hermes(text: str, tools: Mapping[str, Schema]) -> Parsed:
    def read(start: int) -> tuple[ParsedCall, int]:
        try:
            value, end = _json_at(text, start + len("<tool_call>"))  # JSON first: a string may hold the closing tag
        except ValueError as error:
            return _broken_tool_call(text, start, f"the call is not valid JSON: {error}")
        if not (closing := re.compile(r"\s*</tool_call>").match(text, end)):
            return _broken_tool_call(text, start, "one JSON object and then </tool_call> must follow <tool_call>")
        return _from_object(text[start : closing.end()], value, "arguments"), closing.end()

    return _tool_call_blocks(text, read)


_FUNCTION = re.compile(r"<tool_call>\s*<function=([^<>\n]*)>")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]*)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.S)
_FUNCTION_END = re.compile(r"\s*</function>\s*</tool_call>")


def qwen3_coder(text: str, tools: Mapping[str, Schema]) -> Parsed:
    usage = "write <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>"

    def read(start: int) -> tuple[ParsedCall, int]:
        if not (function := _FUNCTION.match(text, start)):
            return _broken_tool_call(text, start, usage)
        name, arguments, end = function[1].strip(), {}, function.end()
        while parameter := _PARAMETER.match(text, end):
            key, end = parameter[1].strip(), parameter.end()
            arguments[key] = _typed(parameter[2], tools.get(name, {}).get(key, {}))
        if not (closing := _FUNCTION_END.match(text, end)):
            return _broken_tool_call(text, start, usage)
        return ParsedCall(text[start : closing.end()], name, arguments), closing.end()

    return _tool_call_blocks(text, read)


def llama3(text: str, tools: Mapping[str, Schema]) -> Parsed:
    """The whole reply is the call, so JSON counts as one only if it looks like an attempt."""
    body = text.strip().removeprefix("<|python_tag|>").lstrip()
    names_a_call = body.startswith("{") and re.search(r'"(parameters|arguments)"\s*:', body)
    names_a_tool = any(re.match(rf'\{{\s*"name"\s*:\s*"{re.escape(name)}"', body) for name in tools)
    if not (names_a_call or names_a_tool or text.lstrip().startswith("<|python_tag|>")):
        return text, []
    try:
        value, end = _json_at(body, 0)
    except ValueError as error:
        return "", [ParsedCall(body, error=f"the call is not valid JSON: {error}")]
    if body[end:].strip():
        return "", [ParsedCall(body, error="write one call, and nothing after it")]
    return "", [
        _from_object(body, value, "arguments" if isinstance(value, dict) and "arguments" in value else "parameters")
    ]


def tags(text: str, tools: Mapping[str, Schema]) -> Parsed:
    """Sampling stops at a closing tag, so there is at most one call, and only the rest of a token can follow it."""
    names = "|".join(map(re.escape, tools))
    closing = re.search(f"</({names})>", text)
    start = text.find(f"<{closing[1]}>", 0, closing.start()) if closing else -1
    if closing is None or start < 0:
        if not (tag := closing or re.search(f"<({names})>", text)):
            return text, []
        return text[: tag.start()], [ParsedCall(text[tag.start() :], tag[1], error=f"write <{tag[1]}>...</{tag[1]}>")]
    name, written = closing[1], text[start : closing.end()]
    body = text[start + len(name) + 2 : closing.start()]
    if len(tools[name]) == 1 and body.strip():
        [(key, schema)] = tools[name].items()
        return text[:start], [ParsedCall(written, name, {key: _typed(body, schema)})]
    try:
        arguments = _json(body) if body.strip() else {}
    except ValueError as error:
        return text[:start], [ParsedCall(written, name, error=f"the arguments are not valid JSON: {error}")]
    return text[:start], [_from_object(written, {"name": name, "arguments": arguments}, "arguments")]


def from_api(name: str, arguments: str | dict[str, Any]) -> ParsedCall:
    """A call that an API has parsed, though not its arguments."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    written = f'<tool_call>\n{{"name": {json.dumps(name)}, "arguments": {text}}}\n</tool_call>'
    try:
        return _from_object(written, {"name": name, "arguments": _json(text.strip() or "{}")}, "arguments")
    except ValueError as error:
        return ParsedCall(written, name, error=f"the arguments are not valid JSON: {error}")


PARSERS: dict[str, Parser] = {"hermes": hermes, "qwen3_coder": qwen3_coder, "llama3": llama3, "tags": tags}


def _tool_call_blocks(text: str, read: Callable[[int], tuple[ParsedCall, int]]) -> Parsed:
    said, calls, end = "", [], 0
    while (start := text.find("<tool_call>", end)) >= 0:
        said += text[end:start]
        call, end = read(start)
        calls.append(call)
    return (said + text[end:]).strip() if calls else text, calls


def _broken_tool_call(text: str, start: int, error: str) -> tuple[ParsedCall, int]:
    boundary = re.compile("</tool_call>|(?=<tool_call>)").search(text, start + 1)
    end = boundary.end() if boundary else len(text)
    return ParsedCall(text[start:end], error=error), end


def _from_object(text: str, value: Any, key: str) -> ParsedCall:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        return ParsedCall(text, error=f'a call is a JSON object with "name" and "{key}"')
    if stray := value.keys() - {"name", "type", "id", key}:
        return ParsedCall(text, name, error=f'the arguments go in "{key}", not in "{min(stray)[:40]}"')
    if not isinstance(arguments := value.get(key, {}), dict):
        return ParsedCall(text, name, error="the arguments must be a JSON object")
    return ParsedCall(text, name, arguments)


def _typed(text: str, schema: Schema) -> Any:
    """Bare text is a string if the parameter takes one, and else JSON. The tool's signature has the last word."""
    options = [each for each in listed(schema.get("anyOf", schema)) if isinstance(each, dict)]
    types = [name for option in options for name in listed(option.get("type"))]
    if "string" in types and not ("null" in types and text in ("null", "None")):
        return text
    try:
        return _json({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except ValueError:
        return text


def _json(text: str) -> Any:
    value, end = _json_at(text, 0)
    if text[end:].strip():
        raise ValueError("text follows the value")
    return value


def _json_at(text: str, start: int) -> tuple[Any, int]:
    start = len(text) - len(text[start:].lstrip())
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
        if _nests_past(value, _MAX_NESTING):
            raise RecursionError
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # refuses NaN and half a surrogate pair
    except json.JSONDecodeError as error:
        raise ValueError(error.msg) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError:
        raise ValueError("it holds a number or a character that JSON does not allow") from None
    return value, end


def _nests_past(value: Any, limit: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return not limit or any(
        _nests_past(each, limit - 1) for each in (value.values() if isinstance(value, dict) else value)
    )
