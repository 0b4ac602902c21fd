"""A parsed tool call, and the helpers for JSON and arguments that the parsers of all formats share."""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from strop.chat.schemas import without_references
from strop.episodes.episode import Message
from strop.settings import listed

Schema = dict[str, Any]
"""A tool as OpenAI's Chat Completions describes one, or a JSON Schema within it."""
ToolParameters = Mapping[str, Schema]
"""For each tool's name, the schema of each of its parameters."""

_MAX_NESTING = 32
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class ParsedCall:
    """A tool call that was found in a turn. It may be malformed."""

    text: str
    """The call as the model wrote it."""
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    """What is wrong with a malformed call. The model gets this as the call's result."""

    def as_openai(self, call_id: str) -> dict[str, Any]:
        """Return it as an entry of a message's `tool_calls`. A malformed one also has `error` and `text`."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        call = {"id": call_id, "type": "function", "function": function}
        return call | {"error": self.error, "text": self.text} if self.error else call


Parsed = tuple[str, list[ParsedCall]]
"""A parser's result: the text outside of the calls, and the calls."""
Parser = Callable[[str, ToolParameters], Parsed]
"""Finds the calls in a turn's text, from which the reasoning has been removed."""


def parameters_of(tools: Sequence[Schema]) -> dict[str, Schema]:
    """Return the tools as `ToolParameters`, which is all that a parser needs of them."""
    functions = [tool["function"] for tool in tools]
    return {
        function["name"]: without_references(function["parameters"]).get("properties", {}) for function in functions
    }


def valid_calls(message: Message) -> list[dict[str, Any]]:
    """Return the message's calls that are not malformed."""
    return [call for call in message.get("tool_calls") or () if "error" not in call]


def with_parsed_arguments(message: Message) -> Message:
    """Return the message with its calls' arguments as dicts, as templates expect them.

    A malformed call can only be shown as it was written, so it moves to the end of the content.
    """
    malformed_text = "".join(call["text"] for call in message.get("tool_calls", ()) if "error" in call)
    parsed = {key: value for key, value in message.items() if key != "tool_calls"}
    parsed["content"] = message["content"] + malformed_text
    for call in valid_calls(message):
        function = {"name": call["function"]["name"], "arguments": json.loads(call["function"]["arguments"])}
        parsed.setdefault("tool_calls", []).append(call | {"function": function})
    return parsed


def from_api(name: str, arguments: str | dict[str, Any]) -> ParsedCall:
    """Return a call that an API has found, though it has not checked the arguments. Its text is in Hermes format."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    written = f'<tool_call>\n{{"name": {json.dumps(name)}, "arguments": {text}}}\n</tool_call>'
    try:
        return call_with_arguments(written, name, parse_json(text.strip() or "{}"))
    except ValueError as error:
        return ParsedCall(written, name, error=f"the arguments are not valid JSON: {error}")


def parse_each_call(text: str, read: Callable[[int], tuple[ParsedCall, int]], opener: str = "<tool_call>") -> Parsed:
    """Call `read` at each opener in the text. It takes that position, and returns the call and where that ends."""
    content = ""
    calls = []
    end = 0
    while (start := text.find(opener, end)) >= 0:
        content += text[end:start]
        call, end = read(start)
        calls.append(call)
    return (content + text[end:]).strip() if calls else text, calls


def call_with_arguments(text: str, name: str, arguments: Any) -> ParsedCall:
    """Return a call of this tool, which is malformed unless the arguments are a JSON object."""
    return call_from_object(text, {"name": name, "arguments": arguments}, "arguments")


def call_from_object(text: str, value: Any, key: str) -> ParsedCall:
    """Return the call in a JSON value that should have the tool as `name`, and the arguments under `key`."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return ParsedCall(text, error=f'a call is a JSON object with "name" and "{key}"')
    name = value["name"]
    if stray_keys := value.keys() - {"name", "type", "id", key}:
        return ParsedCall(text, name, error=f'the arguments go in "{key}", not in "{min(stray_keys)[:40]}"')
    arguments = value.get(key, {})
    if isinstance(arguments, str):  # as OpenAI's API has them, and as serving engines accept
        with contextlib.suppress(ValueError):
            arguments = parse_json(arguments.strip() or "{}")
    if not isinstance(arguments, dict):
        return ParsedCall(text, name, error="the arguments must be a JSON object")
    return ParsedCall(text, name, arguments)


def argument_value(text: str, schema: Schema) -> Any:
    """Return the value of an argument that was written as bare text, without JSON's quotes.

    It is a string if the parameter takes one, and otherwise JSON if it parses. The tool's signature has the last word.
    """
    options = _options(schema)
    types = [name for option in options for name in listed(option.get("type"))]
    if any(text in listed(option.get("enum")) or text == option.get("const") for option in options):
        return text
    if "string" in types and not ("null" in types and text in ("null", "None")):
        return text
    try:
        return parse_json(_PYTHON_LITERALS.get(text.strip(), text))
    except ValueError:
        return text


def is_left_out(text: str, schema: Schema) -> bool:
    """Return whether an argument's tag is empty, where empty text is no value of its. Models omit arguments so."""
    takes_any_text = any("string" in listed(option.get("type")) and "enum" not in option for option in _options(schema))
    is_typed = any(option.keys() & {"type", "enum"} for option in _options(schema))
    return not text.strip() and is_typed and not takes_any_text


def _options(schema: Schema) -> list[Schema]:
    options = listed(schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or schema)
    return [option for option in options if isinstance(option, dict)]


def parse_json(text: str) -> Any:
    """Parse text that must be one JSON value and no more, as `parse_json_at` does."""
    value, end = parse_json_at(text, 0)
    if text[end:].strip():
        raise ValueError("text follows the value")
    return value


def parse_json_at(text: str, start: int) -> tuple[Any, int]:
    """Parse the JSON value at `start`, after any space, and return it with the position of its end.

    A ValueError has a short message for the model. A value that could not be stored or sent on is refused too.
    """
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
    if limit == 0:
        return True
    children = value.values() if isinstance(value, dict) else value
    return any(_nests_past(child, limit - 1) for child in children)
