"""Separates reasoning from the rest of a reply, so that a call drafted in it is never run."""

from collections.abc import Sequence
from dataclasses import dataclass

from strop.episodes.episode import Message
from strop.episodes.messages import text_of

OPEN, CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class Split:
    reasoning: str | None
    said: str


def split(text: str, starts_inside: bool, call_openers: Sequence[str]) -> Split:
    """After a call has begun, a think tag is part of its arguments."""
    thoughts, said, inside = [], "", starts_inside
    while text or inside:
        if inside:
            thought, closed, text = text.partition(CLOSE)
            thoughts.append(thought.strip())
            if not closed:
                break
            inside = False
        else:
            before, opened, after = text.partition(OPEN)
            inside = bool(opened) and not any(opener in before for opener in call_openers)
            said, text = (said + before, after) if inside else (said + text, "")
    return Split("\n".join(thoughts), said.lstrip()) if thoughts else Split(None, said)


def separated(message: Message) -> Message:
    """Datasets often have an assistant's reasoning at the start of its text."""
    thought, closed, said = text_of(message).partition(CLOSE)
    if (
        message["role"] != "assistant"
        or message.get("reasoning_content")
        or not (closed and thought.lstrip().startswith(OPEN))
    ):
        return message
    return message | {"content": said.lstrip(), "reasoning_content": thought.lstrip().removeprefix(OPEN).strip()}


def is_open(prompt: str) -> bool:
    """Some templates end the prompt with the opening tag."""
    return prompt.rstrip().endswith(OPEN)


def inline(reasoning: str, content: str) -> str:
    return f"{OPEN}\n{reasoning}\n{CLOSE}\n\n{content}"


def continuing(prompt: str, reply: str) -> str:
    """The reply as it goes on from the prompt, which may have opened the tag."""
    if not is_open(prompt):
        return reply
    return (reply if reply.startswith(OPEN) else inline("", reply)).removeprefix(OPEN).removeprefix("\n")
