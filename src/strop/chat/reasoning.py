"""Separates a model's reasoning from the rest of its reply, so that a call that it only drafts there is never run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from strop.episodes.episode import Message
from strop.episodes.messages import text_of

OPEN, CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class Tags:
    """What a model's reasoning stands between. The functions of this module take text with the usual ones."""

    open: str = OPEN
    close: str = CLOSE

    def as_usual(self, text: str) -> str:
        """Return the text with `<think>` tags in place of these."""
        return text.replace(self.open, OPEN).replace(self.close, CLOSE)


MISTRAL = Tags("[THINK]", "[/THINK]")
GEMMA = Tags("<|channel>thought", "<channel|>")


@dataclass(frozen=True)
class ReplyParts:
    """A sampled turn's text, in two parts."""

    reasoning: str | None
    """The reasoning without its tags, or None if the turn has none."""
    said: str
    """All the rest, with any tool calls still as they were written."""


def split(text: str, starts_inside: bool, call_openers: Sequence[str]) -> ReplyParts:
    """Take the reasoning in `<think>` tags out of a turn. After a call has begun, such a tag is part of that call."""
    thoughts = []
    said = ""
    is_inside = starts_inside
    while text or is_inside:
        if is_inside:
            thought, _, text = text.partition(CLOSE)
            thoughts.append(thought.strip())
            is_inside = False
            continue
        before, tag, after = text.partition(OPEN)
        if not tag or any(opener in before for opener in call_openers):
            said += text
            break
        said += before
        text = after
        is_inside = True
    return ReplyParts("\n".join(thoughts), said.lstrip()) if thoughts else ReplyParts(None, said)


def with_reasoning_field(message: Message) -> Message:
    """Move reasoning from the start of an assistant's text, where datasets often have it, to `reasoning_content`."""
    if message["role"] != "assistant" or message.get("reasoning_content"):
        return message
    thought, tag, said = text_of(message).lstrip().partition(CLOSE)
    if not (tag and thought.startswith(OPEN)):
        return message
    return message | {"content": said.lstrip(), "reasoning_content": thought.removeprefix(OPEN).strip()}


def is_open(prompt: str) -> bool:
    """Return whether the prompt ends with the opening tag, as some templates' generation prompts do."""
    return prompt.rstrip().endswith(OPEN)


def with_think_tags(reasoning: str, content: str) -> str:
    """Return a message's reasoning and content as one text, as a model would write it."""
    return f"{OPEN}\n{reasoning}\n{CLOSE}\n\n{content}"


def turn_after(prompt: str, whole: str, thought: str | None, tags: Tags) -> str | None:
    """Return a demonstrated turn's text, given the prompt for it and the whole conversation as a history shows it.

    Many templates open the reasoning in the prompt, or open and close it, and do neither in a history. Some leave
    reasoning out of a history. None means that the two differ in some other way.
    """
    scaffold = re.search(rf"{re.escape(tags.open)}\s*({re.escape(tags.close)}\s*)?$", prompt)
    if whole.startswith(prompt):
        turn = whole[len(prompt) :]
    elif scaffold and whole.startswith(prompt[: scaffold.start()]):
        turn = whole[scaffold.start() :].lstrip().removeprefix(tags.open).lstrip()
        if scaffold[1]:
            turn = turn.removeprefix(tags.close).lstrip()
    else:
        return None
    is_opened = bool(scaffold and not scaffold[1])
    if is_opened and tags.close not in turn:
        return f"{thought or ''}{tags.close}{turn}"
    if thought and thought.strip() not in turn:
        rest = turn.partition(tags.close)[2] if tags.close in turn else turn
        return f"{'' if is_opened else tags.open}\n{thought}\n{tags.close}{rest}"
    return turn


def after_prompt(prompt: str, reply: str) -> str:
    """Return the reply as it goes on from the prompt. If that has opened the reasoning, the reply must close it."""
    if not is_open(prompt):
        return reply
    if not reply.startswith(OPEN):
        reply = with_think_tags("", reply)
    return reply.removeprefix(OPEN).removeprefix("\n")
