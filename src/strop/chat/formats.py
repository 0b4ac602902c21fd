"""The ways in which models write tool calls. A parser never raises: what it cannot read is a call with an error."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from strop.chat import harmony
from strop.chat.calls import Parsed, ParsedCall, Parser, Schema, from_object, json_at, typed, whole_json, with_arguments


@dataclass(frozen=True)
class Format:
    parse: Parser
    opener: str
    closer: str = ""
    """Of one call."""
    end: str = ""
    """The token that ends a turn with calls, if it is not the usual one."""
    section: str = ""
    """What opens all of a turn's calls together."""


def hermes(text: str, tools: Mapping[str, Schema]) -> Parsed:
    def read(start: int) -> tuple[ParsedCall, int]:
        try:
            value, end = json_at(text, start + len("<tool_call>"))  # JSON first: a string may hold the closing tag
        except ValueError as error:
            return _broken(text, start, f"the call is not valid JSON: {error}")
        if not (closing := re.compile(r"\s*</tool_call>").match(text, end)):
            return _broken(text, start, "one JSON object and then </tool_call> must follow <tool_call>")
        return from_object(text[start : closing.end()], value, "arguments"), closing.end()

    return _blocks(text, read)


_FUNCTION = re.compile(r"<tool_call>\s*<function=([^<>\n]*)>")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]*)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.S)
_FUNCTION_END = re.compile(r"\s*</function>\s*</tool_call>")


def qwen3_coder(text: str, tools: Mapping[str, Schema]) -> Parsed:
    usage = "write <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>"
    return _in_markup(text, tools, _FUNCTION, _PARAMETER, _FUNCTION_END, usage)


def llama3(text: str, tools: Mapping[str, Schema]) -> Parsed:
    """The whole reply is the call, so JSON counts as one only if it looks like an attempt."""
    body = text.strip().removeprefix("<|python_tag|>").lstrip()
    names_a_call = body.startswith("{") and re.search(r'"(parameters|arguments)"\s*:', body)
    names_a_tool = any(re.match(rf'\{{\s*"name"\s*:\s*"{re.escape(name)}"', body) for name in tools)
    if not (names_a_call or names_a_tool or text.lstrip().startswith("<|python_tag|>")):
        return text, []
    try:
        value, end = json_at(body, 0)
    except ValueError as error:
        return "", [ParsedCall(body, error=f"the call is not valid JSON: {error}")]
    if body[end:].strip():
        return "", [ParsedCall(body, error="write one call, and nothing after it")]
    return "", [
        from_object(body, value, "arguments" if isinstance(value, dict) and "arguments" in value else "parameters")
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
        return text[:start], [ParsedCall(written, name, {key: typed(body, schema)})]
    try:
        arguments = whole_json(body) if body.strip() else {}
    except ValueError as error:
        return text[:start], [ParsedCall(written, name, error=f"the arguments are not valid JSON: {error}")]
    return text[:start], [with_arguments(written, name, arguments)]


_GLM_NAME = re.compile(r"<tool_call>\s*([\w.-]+)")
_GLM_ARGUMENT = re.compile(
    r"\s*<arg_key>([^<>]*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>))", re.S
)
_GLM_END = re.compile(r"\s*</tool_call>")


def glm(text: str, tools: Mapping[str, Schema]) -> Parsed:
    usage = "write <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>"
    return _in_markup(text, tools, _GLM_NAME, _GLM_ARGUMENT, _GLM_END, usage)


def _in_markup(
    text: str,
    tools: Mapping[str, Schema],
    head: re.Pattern[str],
    argument: re.Pattern[str],
    tail: re.Pattern[str],
    usage: str,
) -> Parsed:
    def read(start: int) -> tuple[ParsedCall, int]:
        if not (function := head.match(text, start)):
            return _broken(text, start, usage)
        name, arguments, end = function[1].strip(), {}, function.end()
        while parameter := argument.match(text, end):
            key, end = parameter[1].strip(), parameter.end()
            arguments[key] = typed(parameter[2], tools.get(name, {}).get(key, {}))
        if not (closing := tail.match(text, end)):
            return _broken(text, start, usage)
        return ParsedCall(text[start : closing.end()], name, arguments), closing.end()

    return _blocks(text, read)


def _between_tokens(
    section: str, opener: str, head: str, closer: str, usage: str, text: str, tools: Mapping[str, Schema]
) -> Parsed:
    """A name, which `head` matches, and then JSON. `section` matches the tokens around all calls."""

    def read(start: int) -> tuple[ParsedCall, int]:
        if not (name := re.compile(head).match(text, start + len(opener))):
            return _broken(text, start, f"write {opener}{usage}{closer}", opener, closer)
        try:
            arguments, end = json_at(text, name.end())
        except ValueError as error:
            return _broken(text, start, f"the arguments are not valid JSON: {error}", opener, closer)
        if not (closing := re.compile(rf"(\s*```)?\s*{re.escape(closer)}").match(text, end)):
            return _broken(text, start, f"{closer} must follow the arguments", opener, closer)
        return with_arguments(text[start : closing.end()], name[1], arguments), closing.end()

    said, calls = _blocks(text, read, opener)
    return re.sub(section, "", said).strip() if calls else said, calls


def _with_tokens(section: str, opener: str, head: str, closer: str, usage: str) -> Format:
    around = "|".join(re.escape(section.format(each)) for each in ("begin", "end"))
    parse = partial(_between_tokens, around, opener, head, closer, usage)
    return Format(parse, opener, closer, section=section.format("begin"))


def _deepseek(name: str) -> str:
    """Its tokens are spelt with a full-width bar and a low block."""
    return "<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>"


def mistral(text: str, tools: Mapping[str, Schema]) -> Parsed:
    """Newer models write a name and its arguments for each call, and older ones a JSON list of all."""
    said, opener, rest = text.partition("[TOOL_CALLS]")
    if not rest.lstrip().startswith("["):
        head = r"\s*([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]"
        return _between_tokens("(?!)", "[TOOL_CALLS]", head, "", "NAME[ARGS]{...}", text, tools)
    try:
        values = whole_json(rest)
    except ValueError as error:
        return said.strip(), [ParsedCall(opener + rest, error=f"the calls are not valid JSON: {error}")]
    calls = [from_object(opener + rest, each, "arguments") for each in values or [None]]
    return said.strip(), [each for each in calls if each.error][:1] or calls


_SEPARATOR = _deepseek("tool sep")
FORMATS = {
    "hermes": Format(hermes, "<tool_call>", "</tool_call>"),
    "qwen3_coder": Format(qwen3_coder, "<tool_call>", "</tool_call>"),
    "glm": Format(glm, "<tool_call>", "</tool_call>", end="<|observation|>"),
    "harmony": Format(harmony.parse, " to=functions.", end="<|call|>"),
    "deepseek": _with_tokens(
        _deepseek("tool calls {}"),
        _deepseek("tool call begin"),
        # V3 has the word `function` first and a fence around the JSON, and V3.1 neither.
        rf"\s*(?:function{_SEPARATOR}(?=\w))?([\w.-]+)(?:{_SEPARATOR}|\s*```json)",
        _deepseek("tool call end"),
        f"NAME{_SEPARATOR}{{...}}",
    ),
    "kimi": _with_tokens(
        "<|tool_calls_section_{}|>",
        "<|tool_call_begin|>",
        r"\s*(?:functions\.)?([\w.-]+):\d+\s*<\|tool_call_argument_begin\|>",
        "<|tool_call_end|>",
        "functions.NAME:0<|tool_call_argument_begin|>{...}",
    ),
    "mistral": Format(mistral, "[TOOL_CALLS]"),
    "llama3": Format(llama3, '{"name"'),
}


def _blocks(text: str, read: Callable[[int], tuple[ParsedCall, int]], opener: str = "<tool_call>") -> Parsed:
    said, calls, end = "", [], 0
    while (start := text.find(opener, end)) >= 0:
        said += text[end:start]
        call, end = read(start)
        calls.append(call)
    return (said + text[end:]).strip() if calls else text, calls


def _broken(
    text: str, start: int, error: str, opener: str = "<tool_call>", closer: str = "</tool_call>"
) -> tuple[ParsedCall, int]:
    boundary = re.compile(f"{re.escape(closer) or '(?!)'}|(?={re.escape(opener)})").search(text, start + 1)
    end = boundary.end() if boundary else len(text)
    return ParsedCall(text[start:end], error=error), end
