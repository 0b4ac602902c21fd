"""An episode, as the page needs it."""

import json
from typing import Any

from strop.episodes.episode import Episode, Message
from strop.episodes.messages import text_of
from strop.serving.viewer.index import task_key, without_images


def shown_episode(episode: Episode) -> dict[str, Any]:
    messages = [_message(each, turn) for each, turn in zip(episode.messages, _turns_of(episode), strict=True)]
    own = {"task": _as_texts(episode.task), "task_key": task_key(episode.task), "messages": messages}
    return (
        vars(episode)
        | own
        | {"segments": [vars(segment) | {"images": (), "routes": ()} for segment in episode.segments]}
    )


def _turns_of(episode: Episode) -> list[int | None]:
    """For each message, the segment that wrote it. From the end, since a prompt's examples are at the start."""
    found: list[int | None] = []
    left = [index for index, segment in enumerate(episode.segments) if segment.is_turn]
    for message in reversed(episode.messages):
        start = text_of(message).strip().partition("\n")[0][:20].partition("<")[0]
        fitting = [index for index in left if start in episode.segments[index].text]
        found.append(turn := fitting[-1] if message["role"] == "assistant" and fitting else None)
        left = left if turn is None else left[: left.index(turn)]
    return found[::-1]


def _message(message: Message, turn: int | None) -> Message:
    calls = [
        call | {"shown_arguments": _as_texts(json.loads(call["function"]["arguments"]))}
        for call in message.get("tool_calls", ())
    ]
    return message | {"turn": turn, "tool_calls": calls}


def _as_texts(values: dict[str, Any]) -> list[tuple[str, str]]:
    """JavaScript would round a large number."""
    return [
        (key, without_images(each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)))
        for key, each in values.items()
    ]
