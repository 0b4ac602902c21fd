"""Tool-call parsers, one for each format in which models' chat templates write calls.

A parser never raises: what it cannot read is a malformed call, with an error that the model gets as its result.
"""

import re
from dataclasses import dataclass
from functools import partial

from strop.chat import harmony, literal_formats
from strop.chat.calls import (
    Parsed,
    ParsedCall,
    Parser,
    ToolParameters,
    argument_value,
    call_from_object,
    call_with_arguments,
    is_left_out,
    parse_each_call,
    parse_json,
    parse_json_at,
)

_CALL_END = re.compile(r"\s*</tool_call>")


@dataclass(frozen=True)
class CallFormat:
    """A tool-call format that a chat template writes. A new one is listed in `FORMATS` and in `ToolFormat`."""

    parse: Parser
    opener: str
    """The text that opens one call."""
    closer: str = ""
    """The text that closes one call, if any does. Sampling stops there if a request allows only one."""
    end: str = ""
    """The token that ends a turn with calls, if it is not the usual one."""
    section: str = ""
    """The text that opens all of a turn's calls together, if any does."""


def hermes(text: str, tools: ToolParameters) -> Parsed:
    """Parse `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, as Qwen2.5 and Qwen3 write it."""

    def read(start: int) -> tuple[ParsedCall, int]:
        try:  # the JSON is read first, since one of its strings may hold the closing tag
            value, end = parse_json_at(text, start + len("<tool_call>"))
        except ValueError as error:
            return _malformed(text, start, f"the call is not valid JSON: {error}")
        closing = _CALL_END.match(text, end)
        if not closing:
            return _malformed(text, start, "one JSON object and then </tool_call> must follow <tool_call>")
        return call_from_object(text[start : closing.end()], value, "arguments"), closing.end()

    return parse_each_call(text, read)


_FUNCTION = re.compile(r"<tool_call>\s*<function=([^<>\n]*)>")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]*)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.S)
_FUNCTION_END = re.compile(r"\s*</function>\s*</tool_call>")


def qwen3_coder(text: str, tools: ToolParameters) -> Parsed:
    """Parse the XML-like calls of Qwen3-Coder and Qwen3.5."""
    usage = "write <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>"
    return _parse_markup(text, tools, _FUNCTION, _PARAMETER, _FUNCTION_END, usage)


def llama3(text: str, tools: ToolParameters) -> Parsed:
    """Parse Llama 3's calls, which are the whole reply. So JSON counts as a call only if it looks like an attempt."""
    body = text.strip().removeprefix("<|python_tag|>").lstrip()
    has_arguments = body.startswith("{") and re.search(r'"(parameters|arguments)"\s*:', body)
    names_a_tool = any(re.match(rf'\{{\s*"name"\s*:\s*"{re.escape(name)}"', body) for name in tools)
    if not (has_arguments or names_a_tool or text.lstrip().startswith("<|python_tag|>")):
        return text, []
    calls: list[ParsedCall] = []
    rest = body
    while rest or not calls:
        if calls and not rest.startswith("{"):
            return "", [ParsedCall(body, error="write only calls, and nothing after them")]
        try:
            value, end = parse_json_at(rest, 0)
        except ValueError as error:
            return "", [ParsedCall(body, error=f"the call is not valid JSON: {error}")]
        key = "arguments" if isinstance(value, dict) and "arguments" in value else "parameters"
        calls.append(call_from_object(rest[:end], value, key))
        rest = rest[end:].strip().removeprefix(";").removeprefix(",").lstrip()
    return "", calls


def tags(text: str, tools: ToolParameters) -> Parsed:
    """Parse `<NAME>...</NAME>`, which holds a tool's only argument as bare text, or else a JSON object of them.

    Sampling stops at a closing tag, so there is at most one call, and only the rest of a token can follow it.
    """
    names = "|".join(map(re.escape, tools))
    closing = re.search(f"</({names})>", text)
    start = text.find(f"<{closing[1]}>", 0, closing.start()) if closing else -1
    if closing is None or start < 0:
        tag = closing or re.search(f"<({names})>", text)
        if not tag:
            return text, []
        return text[: tag.start()], [ParsedCall(text[tag.start() :], tag[1], error=f"write <{tag[1]}>...</{tag[1]}>")]
    name = closing[1]
    written = text[start : closing.end()]
    body = text[start + len(f"<{name}>") : closing.start()]
    if len(tools[name]) == 1 and body.strip():
        [(key, schema)] = tools[name].items()
        return text[:start], [ParsedCall(written, name, {key: argument_value(body, schema)})]
    try:
        arguments = parse_json(body) if body.strip() else {}
    except ValueError as error:
        return text[:start], [ParsedCall(written, name, error=f"the arguments are not valid JSON: {error}")]
    return text[:start], [call_with_arguments(written, name, arguments)]


_GLM_NAME = re.compile(r"<tool_call>\s*([\w.-]+)")
_GLM_ARGUMENT = re.compile(
    r"\s*<arg_key>([^<>]*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>))", re.S
)


def glm(text: str, tools: ToolParameters) -> Parsed:
    """Parse the XML-like calls of GLM-4.5 and 4.7."""
    usage = "write <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>"
    return _parse_markup(text, tools, _GLM_NAME, _GLM_ARGUMENT, _CALL_END, usage)


def _parse_markup(
    text: str,
    tools: ToolParameters,
    head: re.Pattern[str],
    argument: re.Pattern[str],
    tail: re.Pattern[str],
    usage: str,
) -> Parsed:
    """Parse calls made of a `head` with the name, any number of `argument`s with a key and a value, and a `tail`."""

    def read(start: int) -> tuple[ParsedCall, int]:
        function = head.match(text, start)
        if not function:
            return _malformed(text, start, usage)
        name = function[1].strip()
        arguments = {}
        end = function.end()
        while parameter := argument.match(text, end):
            key = parameter[1].strip()
            schema = tools.get(name, {}).get(key, {})
            if not is_left_out(parameter[2], schema):
                arguments[key] = argument_value(parameter[2], schema)
            end = parameter.end()
        closing = tail.match(text, end)
        if not closing:
            return _malformed(text, start, usage)
        return ParsedCall(text[start : closing.end()], name, arguments), closing.end()

    return parse_each_call(text, read)


def _parse_between_tokens(
    section: str, opener: str, head: str, closer: str, usage: str, text: str, tools: ToolParameters
) -> Parsed:
    """Parse calls made of `opener`, a name that the pattern `head` captures, JSON arguments, and `closer`.

    The pattern `section` matches the tokens around all of a turn's calls, which are removed from its content.
    """

    def read(start: int) -> tuple[ParsedCall, int]:
        name = re.compile(head).match(text, start + len(opener))
        if not name:
            return _malformed(text, start, f"write {opener}{usage}{closer}", opener, closer)
        try:
            arguments, end = parse_json_at(text, name.end())
        except ValueError as error:
            return _malformed(text, start, f"the arguments are not valid JSON: {error}", opener, closer)
        closing = re.compile(rf"(\s*```)?\s*{re.escape(closer)}").match(text, end)
        if not closing:
            return _malformed(text, start, f"{closer} must follow the arguments", opener, closer)
        return call_with_arguments(text[start : closing.end()], name[1], arguments), closing.end()

    content, calls = parse_each_call(text, read, opener)
    return re.sub(section, "", content).strip() if calls else content, calls


def _token_format(section: str, opener: str, head: str, closer: str, usage: str) -> CallFormat:
    """Return a format that marks calls with special tokens. `section` has a `{}` for the word `begin` or `end`."""
    section_tokens = "|".join(re.escape(section.format(word)) for word in ("begin", "end"))
    parse = partial(_parse_between_tokens, section_tokens, opener, head, closer, usage)
    return CallFormat(parse, opener, closer, section=section.format("begin"))


def _deepseek_token(name: str) -> str:
    """Return one of DeepSeek's special tokens, which are spelt with a full-width bar and a low block."""
    return "<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>"


def mistral(text: str, tools: ToolParameters) -> Parsed:
    """Parse Mistral's calls. Newer models write a name and arguments for each, and older ones a JSON list of all."""
    content, opener, rest = text.partition("[TOOL_CALLS]")
    if not rest.lstrip().startswith("["):
        head = r"\s*([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]"
        return _parse_between_tokens("(?!)", "[TOOL_CALLS]", head, "", "NAME[ARGS]{...}", text, tools)
    try:
        values = parse_json(rest)
    except ValueError as error:
        return content.strip(), [ParsedCall(opener + rest, error=f"the calls are not valid JSON: {error}")]
    calls = [call_from_object(opener + rest, value, "arguments") for value in values or [None]]
    malformed = [call for call in calls if call.error]
    # The calls share one text, so if any is malformed, it stands for them all.
    return content.strip(), malformed[:1] or calls


_DSML = "\uff5cDSML\uff5c"
_DSML_OPENER = f"<{_DSML}"
_DSML_CALLS = re.compile(rf"</?{_DSML}(?: |tool_|function_)calls>")
_DSML_INVOKE = re.compile(rf'<{_DSML} ?invoke name="([^"]*)">')
_DSML_PARAMETER = re.compile(
    rf'\s*<{_DSML} ?parameter name="([^"]*)" string="(true|false)">(.*?)</{_DSML} ?parameter>', re.S
)
_DSML_END = re.compile(rf"\s*</{_DSML} ?invoke>")


def deepseek_v4(text: str, tools: ToolParameters) -> Parsed:
    """Parse DSML, the markup of DeepSeek V3.2 and V4, in which each argument says whether it is a string or JSON."""
    bare = _DSML_CALLS.sub("", text)

    def read(start: int) -> tuple[ParsedCall, int]:
        invoke = _DSML_INVOKE.match(bare, start)
        end = invoke.end() if invoke else start
        arguments = {}
        while invoke and (parameter := _DSML_PARAMETER.match(bare, end)):
            key, is_string, value = parameter.groups()
            schema = tools.get(invoke[1], {}).get(key, {})
            if not is_left_out(value, schema):
                arguments[key] = value if is_string == "true" else argument_value(value, {})
            end = parameter.end()
        closing = _DSML_END.match(bare, end)
        if not (invoke and closing):
            return ParsedCall(bare[start:], error="write each call as the list of tools shows"), len(bare)
        return ParsedCall(bare[start : closing.end()], invoke[1], arguments), closing.end()

    content, calls = parse_each_call(bare, read, _DSML_OPENER)
    return (content, calls) if calls else (text, [])


def _python_format(opener: str, closer: str) -> CallFormat:
    return CallFormat(partial(literal_formats.python_calls, opener, closer), opener, closer)


_DEEPSEEK_SEPARATOR = _deepseek_token("tool sep")
FORMATS = {
    "hermes": CallFormat(hermes, "<tool_call>", "</tool_call>"),
    "qwen3_coder": CallFormat(qwen3_coder, "<tool_call>", "</tool_call>"),
    "glm": CallFormat(glm, "<tool_call>", "</tool_call>", end="<|observation|>"),
    "harmony": CallFormat(harmony.parse, " to=functions.", end="<|call|>"),
    "deepseek": _token_format(
        _deepseek_token("tool calls {}"),
        _deepseek_token("tool call begin"),
        # V3 has the word `function` first and a fence around the JSON, and V3.1 neither.
        rf"\s*(?:function{_DEEPSEEK_SEPARATOR}(?=\w))?([\w.-]+)(?:{_DEEPSEEK_SEPARATOR}|\s*```json)",
        _deepseek_token("tool call end"),
        f"NAME{_DEEPSEEK_SEPARATOR}{{...}}",
    ),
    "kimi": _token_format(
        "<|tool_calls_section_{}|>",
        "<|tool_call_begin|>",
        r"\s*(?:functions\.)?([\w.-]+):\d+\s*<\|tool_call_argument_begin\|>",
        "<|tool_call_end|>",
        "functions.NAME:0<|tool_call_argument_begin|>{...}",
    ),
    "deepseek_v4": CallFormat(deepseek_v4, _DSML_OPENER),
    "gemma4": CallFormat(
        literal_formats.gemma4, literal_formats.GEMMA_OPENER, literal_formats.GEMMA_CLOSER, end="<|tool_response>"
    ),
    "olmo3": _python_format("<function_calls>", "</function_calls>"),
    "lfm2": _python_format("<|tool_call_start|>", "<|tool_call_end|>"),
    "mistral": CallFormat(mistral, "[TOOL_CALLS]"),
    "llama3": CallFormat(llama3, '{"name"'),
}
"""The formats by their `tool_format`, in the order in which `auto` tries them. The inline ones are in `inline.py`."""


def _malformed(
    text: str, start: int, error: str, opener: str = "<tool_call>", closer: str = "</tool_call>"
) -> tuple[ParsedCall, int]:
    """Return a malformed call and its end. It reaches from `start` past its closer, or else up to the next opener."""
    boundary = re.compile(f"{re.escape(closer) or '(?!)'}|(?={re.escape(opener)})").search(text, start + 1)
    end = boundary.end() if boundary else len(text)
    return ParsedCall(text[start:end], error=error), end
