"""The Chat seam: messages to tokens, and a sampled turn back to a message. It never re-encodes what was sampled."""

import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from strop.chat import harmony, reasoning
from strop.chat import images as pictures
from strop.chat.calls import ParsedCall, Schema, parameters_of
from strop.chat.codec import Codec
from strop.chat.formats import FORMATS
from strop.chat.inline import INLINE, Inline, OneTool
from strop.chat.settings import ChatSettings, ToolFormat
from strop.chat.template import SENTINEL, Template
from strop.episodes.episode import Message
from strop.episodes.messages import Content, checked, images_of, joined, parts_of, text_part, with_images
from strop.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Context:
    """Tokens after which the policy speaks."""

    ids: list[int]
    opening: int
    """How many of them, at the end, are the template's request for a reply."""
    in_reasoning: bool


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        settings: ChatSettings,
        tool_format: ToolFormat | Inline | None,
        end_ids: Iterable[int] = (),
        today: date | None = None,
        eyes: pictures.ImageProcessor | str = "this model takes no images",
    ) -> None:
        """`tool_format` is None if there are no tools. `eyes` is what makes tokens of images, or why nothing does."""
        self._eyes, self._has_warned = eyes, False
        self.codec = Codec(tokenizer)
        self.template = Template(tokenizer, self.codec, settings, today or date.today())
        self._inline = tool_format if isinstance(tool_format, Inline) else INLINE.get(tool_format or "")
        self._asked_format: str | None = "its own" if isinstance(tool_format, Inline) else tool_format
        ends = [self.codec.control_ids[each] for each in (self.template.end_of_reply, self.template.end_of_call)]
        ends += [] if self.template.has_channels else [self.codec.control_ids[self.template.end_of_turn]]
        self.stop_ids = frozenset({*ends, tokenizer.eos_token_id, *end_ids} - {None})
        self._reasoning = settings.reasoning
        self._opening = self.codec.encode(self.template.opening)

    @cached_property
    def format(self) -> str | None:
        """Found when there first are tools, since an agent may bring its own, or none."""
        asked = self._asked_format
        return self.template.call_format(asked) if asked and not self._inline else asked

    def check_tools(self, tools: Sequence[Schema]) -> None:
        sizes = list(map(len, parameters_of(tools).values()))
        if tools and self.format and isinstance(self._inline, OneTool) and sizes != [1]:
            raise InputError(
                f"tool_format: {self.format} can call just one tool, of one argument. `tags` can call any."
            )

    def stop_strings(self, tools: Sequence[Schema], after_one_call: bool = False) -> tuple[str, ...]:
        if self._inline and tools:
            return (*self._inline.closers(parameters_of(tools)), *self._inline.ends)
        closer = FORMATS[self.format].closer if tools and after_one_call and self.format else ""
        return (closer,) if closer else ()

    def for_an_api(self, messages: Sequence[Message], tools: list[Schema]) -> tuple[list[Message], list[Schema]]:
        """An API cannot go on in an assistant's message, so there an inline call's result is the user's."""
        if not (inline := self._inline):
            return list(map(_standard, messages)), tools
        if any(images_of(each) for each in messages):
            raise InputError(f"eval.endpoint: images cannot be sent in the `{self.format}` format")
        turns = [
            {"role": "user", "content": inline.result(each)} if each["role"] == "tool" else each for each in messages
        ]
        folded = inline.fold([_with_parsed_calls(each) for each in turns], tools)
        return list(map(_standard, folded)), []

    def shown(self, text: str, images: Sequence[str], turns_left: int) -> Content:
        """A tool's output as a message's content. An image that the model cannot take must not stop a run."""
        content = with_images(text + (self._inline.reminder.format(turns_left) if self._inline else ""), images)
        return joined([self._seen(part) if "image_url" in part else part for part in parts_of(content)])

    def start(self, messages: Sequence[Message], tools: Sequence[Schema]) -> Context:
        text = self._render(messages, tools)
        return self._context(text, self._encode(text))

    def extend(
        self, messages: Sequence[Message], known: int, tools: Sequence[Schema], sampled: Sequence[int]
    ) -> Context | None:
        """What follows the tokens of the first `known` messages, the last of which the policy wrote as `sampled`.

        None means that the history must be rendered afresh.
        """
        turn_ended = sampled[-1] in self.stop_ids
        turn, new = messages[known - 1], messages[known:]
        if self._reasoning == "strip" and "reasoning_content" in turn:
            return None
        end = self.template.end_of_turn
        if (inline := self._inline) and new and new[0]["role"] == "tool":
            if turn_ended or any(message["role"] != "tool" for message in new):
                return None
            text = "".join(inline.result(self._for_template(message)) for message in checked(new))
            # The token that closed the call may have run on into the result's own tag, as `><` does.
            said, closers = self.codec.decode(sampled), inline.closers(parameters_of(tools))
            text = text.removeprefix(min((said.rpartition(each)[2] for each in closers), key=len, default=""))
            return Context(self._encode(end + text)[1:], 0, False)  # after a token, so that no space is added
        if self._reasoning != "keep" and self._rewrites(messages, known, tools):
            return None
        # A stand-in for the turn shows where it ends, whatever the policy wrote.
        calls = [call | {"function": {**call["function"], "arguments": {"x": SENTINEL}}} for call in _valid_calls(turn)]
        stand_in = {"role": "assistant", "content": SENTINEL} | ({"tool_calls": calls} if calls else {})
        text = self._render([*messages[: known - 1], stand_in, *new], tools)
        after, ends = text[text.rfind(SENTINEL) :], {end, self.template.end_of_call}
        closer = min(filter(after.__contains__, ends), key=after.find, default=None)
        if SENTINEL in repr(messages) or not closer or SENTINEL not in text:
            return None
        if turn_ended and self.codec.control_ids[closer] not in self.stop_ids:  # history has another token there
            return None
        return self._context(text, self._encode(after[after.find(closer) :])[turn_ended:])

    def written(self, messages: Sequence[Message], tools: Sequence[Schema]) -> list[int]:
        """The tokens with which the policy would write the last message, up to where sampling would stop."""
        if self.template.has_channels:  # an answer takes the reasoning before it away
            bare = {"reasoning_content": None, "content": ""}
            messages = [
                *checked([each | bare if "tool_calls" in each else each for each in messages[:-1]]),
                messages[-1],
            ]
        last, end = self._for_template(messages[-1], is_last=True), self.template.end_of_turn
        asked, calls = self._render(messages[:-1], tools), last.get("tool_calls", ())
        if inline := self._inline:
            if len(calls) > 1:
                raise InputError(
                    f"a message has several calls, and in the `{self.format}` format a turn ends with its first"
                )
            if any(closer in messages[-1]["content"] for closer in inline.closers(parameters_of(tools))):
                raise InputError(
                    "a message has a call in its text. Give it as `tool_calls`, and its result as a tool's"
                )
            whole = asked + reasoning.continuing(asked, inline.said(last, tools))
        else:
            ready = [*map(self._for_template, messages[:-1]), last]
            whole = self.template.render(ready, self.codec.escape(list(tools)), ask=False)
        if messages[-1].get("reasoning_content") and asked.rstrip().endswith(reasoning.CLOSE):
            raise InputError("a message has reasoning, but thinking is off")
        if not whole.startswith(asked):
            raise InputError("the chat template shows an assistant's message otherwise than it asks for one")
        if not (inline and calls):  # GLM's message has no end of its own: the next one's start is that
            whole += self.template.end_of_call if calls else self.template.end_of_reply
        ids = self.codec.encode(end + whole[len(asked) :])[1:]  # after a token, so that no space is added
        return ids[: next((index + 1 for index, token in enumerate(ids) if token in self.stop_ids), None)]

    def split(self, text: str, in_reasoning: bool, tools: Sequence[Schema]) -> reasoning.Split:
        if self.template.has_channels:
            return harmony.split(text)
        if "[THINK]" in self.codec.control_ids:  # Mistral's
            text = text.replace("[THINK]", reasoning.OPEN).replace("[/THINK]", reasoning.CLOSE)
        tags = self._inline.openers(parameters_of(tools)) if self._inline else []
        own = FORMATS.get(self.format or "") if tools else None
        return reasoning.split(text, in_reasoning, tags or [own.opener if own else "<tool_call>"])

    def message(self, split: reasoning.Split, tools: Sequence[Schema], turn: str | int) -> Message:
        """The assistant's message. With no `tools`, as for a turn that was cut short, it has no calls."""
        content, calls = split.said, list[ParsedCall]()
        if tools and self.format:
            parse = self._inline.parse if self._inline else FORMATS[self.format].parse
            content, calls = parse(split.said, parameters_of(tools))
        message: Message = {"role": "assistant", "content": content}
        if split.reasoning is not None:
            message["reasoning_content"] = split.reasoning
        if calls:
            message["tool_calls"] = [as_openai(call, f"call_{turn}_{index}") for index, call in enumerate(calls)]
        return message

    def _encode(self, text: str) -> list[int]:
        return pictures.encoded(text, self.codec, None if isinstance(self._eyes, str) else self._eyes)

    def _seen(self, image: dict[str, Any]) -> dict[str, Any]:
        try:
            self._encode(pictures.flattened([image], self.codec, self._placeholder(), True))
        except InputError as error:
            if not self._has_warned:
                log.warning("A tool's image was left out, as later ones may be: %s.", str(error).rstrip("."))
            self._has_warned = True
            return text_part("[image left out]")
        return image

    def _placeholder(self) -> str:
        if isinstance(self._eyes, str) or not self.template.placeholder:
            why = self._eyes if isinstance(self._eyes, str) else "the chat template has no place for one"
            raise InputError(f"there is an image, but {why}")
        return self.template.placeholder

    def _context(self, text: str, ids: list[int]) -> Context:
        opening = len(self._opening) if self._opening and ids[-len(self._opening) :] == self._opening else 0
        return Context(ids, opening, reasoning.is_open(text))

    def _rewrites(self, messages: Sequence[Message], known: int, tools: Sequence[Schema]) -> bool:
        """Whether the template shows the past differently once the new messages follow it."""
        before, after = self._render(messages[: known - 1], tools), self._render(messages, tools)
        if not after.startswith(before):
            return True
        if not messages[known - 1].get("reasoning_content"):
            return False
        marked = {**messages[known - 1], "reasoning_content": SENTINEL}
        return SENTINEL not in self._render([*messages[: known - 1], marked, *messages[known:]], tools)

    def _render(self, messages: Sequence[Message], tools: Sequence[Schema]) -> str:
        ready = [self._for_template(message) for message in checked(messages)]
        tools = self.codec.escape(list(tools))
        if not self._inline:
            return self.template.render(ready, tools)
        folded = self._inline.fold(ready, tools)
        if messages[-1]["role"] != "tool":
            return self.template.render(folded, [])
        asked = self.template.render(folded[:-1], [])
        return asked + reasoning.continuing(asked, folded[-1]["content"])

    def _for_template(self, message: Message, is_last: bool = False) -> Message:
        is_untrusted, placeholder = message["role"] == "tool", self._placeholder() if images_of(message) else ""
        content = pictures.flattened(message["content"], self.codec, placeholder, is_untrusted)
        message = dict(self.codec.escape(_with_parsed_calls(message | {"content": ""}), is_untrusted))
        message["content"] = content + message["content"]
        thought = message.pop("reasoning_content", None)
        if thought is None or (self._reasoning == "strip" and not is_last):
            return message
        if self.template.knows_reasoning and not self._inline:
            return message | {"reasoning_content": thought}
        return message | {"content": reasoning.inline(thought, message["content"])}


def _with_parsed_calls(message: Message) -> Message:
    """Templates expect arguments as dicts, and a call that could not be parsed can only be shown as it was written."""
    broken = "".join(call["text"] for call in message.get("tool_calls", ()) if "error" in call)
    calls = [
        call | {"function": {"name": call["function"]["name"], "arguments": json.loads(call["function"]["arguments"])}}
        for call in _valid_calls(message)
    ]
    message = {key: value for key, value in message.items() if key != "tool_calls"}
    return message | {"content": message["content"] + broken} | ({"tool_calls": calls} if calls else {})


def _standard(message: Message) -> Message:
    """With only the fields that every API knows."""
    calls = [{key: call.get(key) for key in ("id", "type", "function")} for call in message.get("tool_calls", ())]
    known = {key: message[key] for key in ("role", "content", "tool_call_id") if key in message}
    return known | ({"tool_calls": calls} if calls else {})


def _valid_calls(message: Message) -> list[dict[str, Any]]:
    return [call for call in message.get("tool_calls") or () if "error" not in call]


def as_openai(call: ParsedCall, id: str) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    written = {"id": id, "type": "function", "function": function}
    return written | {"error": call.error, "text": call.text} if call.error else written
