"""A model's chat template, and what can be learnt about it by rendering probes."""

import json
import re
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from strop.chat import images as pictures
from strop.chat import tool_call_style as spelling
from strop.chat.calls import Schema, parameters_of
from strop.chat.codec import Codec
from strop.chat.formats import FORMATS
from strop.chat.settings import ChatSettings
from strop.chat.tool_call_style import SPELLINGS, ToolCallStyle
from strop.episodes.episode import Message
from strop.errors import InputError

SENTINEL = "STROPSENTINEL7391"
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_USER = {"role": "user", "content": "Hello"}
_SAID = {"role": "assistant", "content": SENTINEL}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Text."}}}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": SENTINEL, "parameters": _PARAMETERS}}]
_CALL = {"id": "call_0_0", "type": "function", "function": {"name": "probe", "arguments": {"text": SENTINEL}}}
_CALLED = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "tool_call_id": _CALL["id"], "name": "probe", "content": "the result"}


class Template:
    def __init__(self, tokenizer: Any, codec: Codec, settings: ChatSettings, today: date) -> None:
        self._tokenizer, self._codec = tokenizer, codec
        self.source = _source(tokenizer, settings)
        for name in settings.template_args:
            if name not in self.source:
                raise InputError(f"chat.template_args: the chat template makes no use of {name!r}")
        # A template that prints the date must print the same one for a whole run.
        self._dated = _NOW.sub(lambda call: repr(today.strftime(call[2])), self.source)
        self._arguments = settings.template_args
        self._needs_parts = False
        if SENTINEL not in self._tried([_USER, _SAID]):  # SmolVLM's shows nothing of a plain string
            self._needs_parts = "image" in self.source
        answered = self._apply([_USER, _SAID, _USER], [], False)
        if not (end := self._token_after(answered)):
            raise InputError("chat: the template does not end an assistant's message with a special token")
        self.end_of_turn = end
        self.end_of_reply = self._token_after(self._tried([_USER, _SAID])) or end
        """What the policy writes. gpt-oss has another token for it than its history has."""
        own_ends = {each.end for each in FORMATS.values() if each.end in codec.control_ids and each.end in self.source}
        self.end_of_call = min(own_ends, default=self.end_of_reply)
        self.opening = self._apply([_USER], []).removeprefix(self._apply([_USER], [], False))
        """What the template adds to ask for a reply."""
        self.has_channels = "<|channel|>analysis" in self.source
        thought = {"role": "assistant", "content": "Yes", "reasoning_content": SENTINEL}
        self.knows_reasoning = self.has_channels or SENTINEL in self._tried([_USER, thought])
        self._takes_system = SENTINEL in self._tried([{"role": "system", "content": SENTINEL}, _USER])
        self._takes_silence = bool(self._tried([_USER, _SAID | {"content": ""}, _USER]))
        self._takes_stray_results = bool(self._tried([_USER, _SAID, _RESULT]))

    def render(self, messages: Sequence[Message], tools: Sequence[Schema], ask: bool = True) -> str:
        if tools and not self._describes_tools and (calls := self._calls):
            messages = spelling.with_system(messages, _description(tools, calls[2]))
        if not self._takes_system:
            messages = spelling.without_system(messages)
        if not self._takes_stray_results:
            messages = spelling.without_stray_results(messages)
        if not self._takes_silence:
            messages = [
                each if each["content"] or "tool_calls" in each else each | {"content": " "} for each in messages
            ]
        if self.has_channels:
            messages = list(map(spelling.with_thinking, messages))
        if any("tool_calls" in each for each in messages) and self._calls:
            messages = self._calls[1].of(messages)
        return self._apply(messages, tools, ask)

    def call_format(self, asked: str) -> str:
        """Checks the recipe's `tool_format` against the template, by having it write a call and parsing that."""
        cure = "Set `tool_format: tags`, which needs nothing of the template"
        if not self._calls and not self._describes_tools:
            raise InputError(
                f"tool_format: the chat template ignores tools, so the model would never see them. {cure}."
            )
        if not self._calls:
            raise InputError(f"tool_format: strop cannot read calls as the chat template writes them. {cure}.")
        if asked not in ("auto", name := self._calls[0]):
            raise InputError(f"tool_format: the chat template writes calls as {name}, not {asked}. Use `auto`.")
        return name

    @cached_property
    def placeholder(self) -> str:
        """What it writes for an image. Empty if it knows of none."""
        text = {"type": "text", "text": SENTINEL}
        shown = self._tried([{"role": "user", "content": [text, {"type": "image"}, text]}]).split(SENTINEL)
        return shown[1] if len(shown) == 3 and any(token in shown[1] for token in self._codec.control_ids) else ""

    @cached_property
    def _describes_tools(self) -> bool:
        return SENTINEL in self._tried([_USER], _TOOLS)

    @cached_property
    def _calls(self) -> tuple[str, ToolCallStyle, str] | None:
        """The format that it writes calls in, how it must be given them, and one of them."""
        for way in SPELLINGS:
            text = self._tried(way.of([_USER, _CALLED, _RESULT]), _TOOLS).rpartition(_USER["content"])[2]
            if "the result" not in text or (place := text.find(SENTINEL)) < 0:
                continue
            turn = text[: min(text.find(each, place) % len(text) for each in (self.end_of_call, "the result"))]
            for name, format in FORMATS.items():
                calls = format.parse(turn[max(turn.find(format.opener), 0) :], parameters_of(_TOOLS))[1]
                if [(each.name, each.arguments) for each in calls] == [("probe", {"text": SENTINEL})]:
                    return name, way, turn[max(turn.find(format.section or format.opener), 0) :]
        return None

    def _token_after(self, text: str) -> str | None:
        after = text.rpartition(SENTINEL)[2].lstrip() if SENTINEL in text else ""
        return max((token for token in self._codec.control_ids if after.startswith(token)), key=len, default=None)

    def _tried(self, messages: Sequence[Message], tools: Sequence[Schema] = ()) -> str:
        """Empty if the template refuses them."""
        try:
            return self._apply(messages, tools, False)
        except InputError:
            return ""

    def _apply(self, messages: Sequence[Message], tools: Sequence[Schema], ask: bool = True) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                list(map(self._in_parts, messages)),
                tools=list(tools) or None,
                chat_template=self._dated,
                add_generation_prompt=ask,
                tokenize=False,
                **self._arguments,
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"the chat template fails: {error}") from None
        return text

    def _in_parts(self, message: Message) -> Message:
        if not isinstance(text := message["content"], str):
            return message
        if message["role"] == "user" and pictures.has_images(text):
            return message | {"content": pictures.as_parts(text, self.placeholder)}
        return message | {"content": pictures.as_parts(text, "")} if self._needs_parts else message


def _description(tools: Sequence[Schema], call: str) -> str:
    """For DeepSeek's templates, which write calls and leave it to the system prompt to say what can be called."""
    example = call.replace("probe", "tool_name").replace('"text"', '"argument"').replace(SENTINEL, "value")
    listed = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return "\n".join(["You can use these tools:", *listed, "", "Call one like this:", example])


def _source(tokenizer: Any, settings: ChatSettings) -> str:
    if settings.template:
        try:
            return Path(settings.template).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"chat.template: cannot read {settings.template}: {error}") from None
    own = tokenizer.chat_template
    if not (source := (own.get("tool_use") or own.get("default")) if isinstance(own, dict) else own):
        raise InputError("model: it has no chat template. Use an instruct model, or set `chat.template` to a file.")
    return str(source)
