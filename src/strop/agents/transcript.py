"""Grows an episode's tree turn by turn. Sampled and demonstrated turns get their context in the same way."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from strop.chat.calls import Schema, parameters_of
from strop.chat.chat import Chat, Context
from strop.chat.reasoning import separated
from strop.data.conversations import Conversation
from strop.episodes import routes
from strop.episodes.episode import Author, Episode, Message, Segment
from strop.episodes.images import without_patches
from strop.errors import InputError
from strop.sampling.sampler import Generation


@dataclass(frozen=True)
class _Turn:
    messages: list[Message]
    """Up to and including the one that the policy wrote."""
    tools: Sequence[Schema]
    leaf: int


class Transcript:
    def __init__(self, episode: Episode, chat: Chat) -> None:
        self._episode, self._chat = episode, chat
        self._turns: list[_Turn] = []

    def context(self, messages: list[Message], tools: Sequence[Schema]) -> tuple[int | None, Context]:
        """The segment to go on from, and the tokens to add to it."""
        for turn in sorted(self._turns, key=lambda turn: len(turn.messages))[::-1]:
            known = len(turn.messages)
            if messages[:known] == turn.messages and tools == turn.tools:
                if context := self._chat.extend(messages, known, tools, self._episode.segments[turn.leaf].ids):
                    return turn.leaf, context
                break
        context = self._chat.start(messages, tools)
        leaf, rest = self._episode.follow(context.ids)
        return leaf, replace(context, ids=rest)

    def record(
        self,
        context: Context,
        turn: Segment,
        messages: list[Message],
        tools: Sequence[Schema],
        experts: Sequence[routes.Choices] = (),
    ) -> None:
        """`turn` has the leaf that came with `context` as its parent, and is the last of `messages`."""
        leaf, body = turn.parent, max(len(context.ids) - context.opening, 0)
        author: Author = "prompt" if leaf is None else "tool" if messages[-2]["role"] == "tool" else "user"
        parts: list[tuple[Author, list[int]]] = [(author, context.ids[:body]), ("template", context.ids[body:])]
        for writer, ids in parts:
            if ids:
                plain, images = without_patches(ids)
                leaf = self._episode.append(Segment(leaf, writer, plain, self._chat.codec.decode(plain), images=images))
        turn = replace(turn, parent=leaf, routes=routes.stored(experts, self._episode.path(leaf)))
        self._turns.append(_Turn(list(messages), tools, self._episode.append(turn)))


def sampled_turn(parent: int | None, turn: Generation, text: str) -> Segment:
    versions = tuple((version, len(list(run))) for version, run in groupby(turn.versions))
    return Segment(parent, "policy", turn.ids, text, turn.logprobs, versions)


def demonstrated(task: Conversation, chat: Chat, schemas: Sequence[Schema]) -> Episode:
    """The episode that there would be if the policy had written the conversation's assistant messages."""
    episode = Episode(copy.deepcopy(task.row), reward=0.0, origin=task.origin)
    transcript, known = Transcript(episode, chat), parameters_of(schemas)
    for name in (call["function"]["name"] for message in task.prompt for call in message.get("tool_calls", ())):
        if name not in known:
            raise InputError(f"it calls {name!r}, which is among neither its own tools nor the recipe's")
    whole = list(map(separated, task.prompt))
    for index in task.trained:
        messages = whole[: index + 1]
        leaf, context = transcript.context(messages[:-1], schemas)
        ids = chat.written(messages, schemas)
        turn = Segment(leaf, "demonstration", tuple(ids), chat.codec.decode(ids))
        transcript.record(context, turn, messages, schemas)
        episode.messages, episode.reply = messages, messages[-1]["content"]
    return episode
