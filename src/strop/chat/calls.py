"""A tool call as it was read, and what all formats need to read one."""

import json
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


def from_api(name: str, arguments: str | dict[str, Any]) -> ParsedCall:
    """A call that an API has parsed, though not its arguments."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    written = f'<tool_call>\n{{"name": {json.dumps(name)}, "arguments": {text}}}\n</tool_call>'
    try:
        return with_arguments(written, name, whole_json(text.strip() or "{}"))
    except ValueError as error:
        return ParsedCall(written, name, error=f"the arguments are not valid JSON: {error}")


def with_arguments(text: str, name: str, arguments: Any) -> ParsedCall:
    return from_object(text, {"name": name, "arguments": arguments}, "arguments")


def from_object(text: str, value: Any, key: str) -> ParsedCall:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        return ParsedCall(text, error=f'a call is a JSON object with "name" and "{key}"')
    if stray := value.keys() - {"name", "type", "id", key}:
        return ParsedCall(text, name, error=f'the arguments go in "{key}", not in "{min(stray)[:40]}"')
    if not isinstance(arguments := value.get(key, {}), dict):
        return ParsedCall(text, name, error="the arguments must be a JSON object")
    return ParsedCall(text, name, arguments)


def typed(text: str, schema: Schema) -> Any:
    """Bare text is a string if the parameter takes one, and else JSON. The tool's signature has the last word."""
    options = [each for each in listed(schema.get("anyOf", schema)) if isinstance(each, dict)]
    types = [name for option in options for name in listed(option.get("type"))]
    if "string" in types and not ("null" in types and text in ("null", "None")):
        return text
    try:
        return whole_json({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except ValueError:
        return text


def whole_json(text: str) -> Any:
    value, end = json_at(text, 0)
    if text[end:].strip():
        raise ValueError("text follows the value")
    return value


def json_at(text: str, start: int) -> tuple[Any, int]:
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
