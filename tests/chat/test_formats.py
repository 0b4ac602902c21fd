import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strop.chat import formats, reasoning

TOOLS = {"say": {"text": {"type": "string"}}, "add": {"a": {"type": "integer"}, "b": {"type": "array"}}, "now": {}}
PIECES = ["<tool_call>", "</tool_call>", "<function=say>", "</function>", "<parameter=text>", "</parameter>", "<say>"]
PIECES += [
    "</say>",
    "<add>",
    "</add>",
    '{"name": "say"',
    ', "arguments": ',
    ', "parameters": ',
    "{",
    "}",
    "[",
    '"',
    "\n",
]
PIECES += ["NaN", "1e999", '"\\ud800"', "<think>", "</think>", "<|python_tag|>"]
PIECES += [
    "[TOOL_CALLS]",
    "say",
    "[ARGS]",
    "]",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "<|message|>",
]
PIECES += [
    " to=functions.say",
    "<|tool_call_begin|>say:0<|tool_call_argument_begin|>",
    formats.FORMATS["deepseek"].opener,
]
noise = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | noise
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6)


def calls(parser, text):
    return [(call.name, call.arguments) if not call.error else call.error for call in parser(text, TOOLS)[1]]


@pytest.mark.parametrize("parser", [formats.tags, *(each.parse for each in formats.FORMATS.values())])
@settings(max_examples=300)
@given(noise)
def test_any_text_parses_to_plain_calls_or_short_errors(parser, text):
    content, found = parser(text, TOOLS)
    assert found or content == text
    for call in found:
        assert call.text in text and len(call.error or "") < 200
        json.dumps([call.name, call.arguments], allow_nan=False, ensure_ascii=False).encode()


@given(st.lists(st.dictionaries(st.text(), values, max_size=3), min_size=1, max_size=3))
def test_json_calls_round_trip_whatever_their_strings_hold(arguments):
    written = [f"<tool_call>\n{json.dumps({'name': 'say', 'arguments': each})}\n</tool_call>" for each in arguments]
    assert calls(formats.hermes, "Well.\n" + "\n".join(written)) == [("say", each) for each in arguments]
    assert calls(formats.llama3, json.dumps({"name": "say", "parameters": arguments[0]})) == [("say", arguments[0])]


@given(noise.filter(lambda text: "</parameter>" not in text), st.integers(), st.lists(st.integers()))
def test_xml_calls_round_trip_with_the_schemas_types(text, number, numbers):
    def call(name, **arguments):
        body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"

    written = call("say", text=text) + call("add", a=number, b=numbers) + call("say", text=number) + call("now")
    expected = [("say", {"text": text}), ("add", {"a": number, "b": numbers}), ("say", {"text": str(number)})]
    assert calls(formats.qwen3_coder, written) == [*expected, ("now", {})]


@given(noise.filter(lambda text: text.strip() and "</say>" not in text and "</add>" not in text))
def test_a_tag_passes_its_text_unchanged(text):
    assert calls(formats.tags, f"So <say>{text}</say>.") == [("say", {"text": text})]


def test_tags_take_json_for_several_arguments():
    assert calls(formats.tags, '<add>{"a": 1, "b": []}</add>') == [("add", {"a": 1, "b": []})]
    assert calls(formats.tags, "<now></now>") == [("now", {})]
    assert "not valid JSON" in calls(formats.tags, "<add>1, 2</add>")[0]
    assert calls(formats.tags, "<say>hi") == calls(formats.tags, "hi</say>") == ["write <say>...</say>"]
    assert calls(formats.tags, "<answer>4</answer>") == []


def test_a_json_answer_is_no_llama_call():
    assert calls(formats.llama3, '{"name": "Ada", "age": 36}') == []
    assert "not valid JSON" in calls(formats.llama3, '{"name": "say", "par')[0]


def test_deep_nesting_is_a_malformed_call():
    for depth in (40, 100_000):
        text = '<tool_call>{"name": "say", "arguments": {"text": ' + "[" * depth + "]" * depth + "}}</tool_call>"
        assert "nested too deeply" in calls(formats.hermes, text)[0]


@pytest.mark.parametrize(
    ("text", "inside", "expected"),
    [
        ("6*7=42</think>It is 42.", True, ("6*7=42", "It is 42.")),
        ("<think>\na\n</think>\n\nb", False, ("a", "b")),
        ("<think>a</think>b <think>c</think>d", False, ("a\nc", "b d")),
        ("<think>never closed <say>", False, ("never closed <say>", "")),
        ("<say><think>x</think></say>", False, (None, "<say><think>x</think></say>")),
    ],
)
def test_reasoning_is_separated(text, inside, expected):
    assert reasoning.split(text, inside, ["<say>"]) == reasoning.ReplyParts(*expected)
