"""The handle through which an agent talks to the model. It records the episode's tree, and enforces its limits."""

import copy
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NoReturn

from strop.chat.chat import Chat, Context
from strop.chat.formats import Schema
from strop.episodes.episode import Author, Episode, Message, Segment, StopReason
from strop.episodes.messages import checked
from strop.sampling.sampler import Generate, Generation, Params
from strop.tools.toolbox import Request, Tools


class EpisodeOver(BaseException):
    """Unwinds an agent at a limit. Not an Exception, so that an agent's own retry loop cannot swallow it."""


@dataclass(frozen=True)
class Rules:
    """How the turns of an episode are sampled, and how many."""

    params: Params
    max_turns: int
    max_context_tokens: int

    @property
    def most_sampled(self) -> int:
        return min(self.max_turns * self.params.max_tokens, self.max_context_tokens)


@dataclass(frozen=True)
class _Turn:
    messages: list[Message]
    """Up to and including the one that the policy sampled."""
    leaf: int


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


class Policy:
    def __init__(
        self, episode: Episode, chat: Chat, generate: Generate, tools: Tools, schemas: list[Schema], rules: Rules
    ) -> None:
        self.prompt: list[Message] = copy.deepcopy(episode.messages)
        """The task's messages."""
        self._episode, self._chat, self._generate, self._rules = episode, chat, generate, rules
        self._tools, self._schemas = tools, schemas
        self._turns: list[_Turn] = []
        self._turns_begun = 0
        self._over = False

    async def chat(self, messages: Sequence[Message]) -> Message:
        """Samples the assistant's next message. A history that was edited forks the episode."""
        episode, rules = self._episode, self._rules
        messages = checked(messages)
        if self._over:
            raise EpisodeOver
        if (number := self._turns_begun) == rules.max_turns:
            self._end("max_turns")
        self._turns_begun += 1
        leaf, context = self._context(messages)
        ids = episode.ids(leaf) + context.ids
        if (room := rules.max_context_tokens - len(ids)) < 1:
            self._end("max_context")
        limit = min(rules.params.max_tokens, room)
        params = replace(rules.params, max_tokens=limit, seed=derive_seed(rules.params.seed, number))
        turn = await self._sample(ids, params, context.in_reasoning)

        ended, cut = turn.ended_by == "stop_id", turn.ended_by == "length"
        decode = self._chat.codec.decode
        split = self._chat.split(decode(turn.ids[: -1 if ended else None]), context.in_reasoning, self._schemas)
        message = self._chat.message(split, [] if cut else self._schemas, number)
        leaf = self._record(leaf, context, _author(messages, number))
        versions = tuple((version, len(list(run))) for version, run in groupby(turn.versions))
        leaf = episode.append(Segment(leaf, "policy", turn.ids, decode(turn.ids), turn.logprobs, versions))
        self._turns.append(_Turn([*messages, message], leaf))
        episode.messages, episode.reply = [*messages, message], split.said
        if not self._over:
            episode.stop_reason = "finished" if not cut else "max_context" if limit == room else "max_tokens"
        return copy.deepcopy(message)

    async def run_tools(self, message: Message) -> list[Message]:
        """Runs a message's calls in parallel, and returns a tool message for each."""
        if not (calls := checked([message])[0].get("tool_calls")):
            return []
        if self._episode.stop_reason == "tool_ended":
            raise EpisodeOver
        results = await self._tools.run(
            [
                Request(each["function"]["name"], json.loads(each["function"]["arguments"]), each.get("error"))
                for each in calls
            ]
        )
        replies = [
            {
                "role": "tool",
                "tool_call_id": call.get("id", ""),
                "name": call["function"]["name"],
                "content": result.text,
            }
            for call, result in zip(calls, results, strict=True)
        ]
        self._episode.messages += copy.deepcopy(replies)
        if any(result.done for result in results):
            self._episode.stop_reason, self._over = "tool_ended", True
        return replies

    def _end(self, reason: StopReason) -> NoReturn:
        self._episode.stop_reason, self._over = reason, True
        raise EpisodeOver

    def _context(self, messages: list[Message]) -> tuple[int | None, Context]:
        """The segment to go on from, and the tokens to add to it."""
        for turn in reversed(self._turns):
            known = len(turn.messages)
            if known < len(messages) and messages[:known] == turn.messages:
                if context := self._chat.extend(messages, known, self._schemas, self._episode.segments[turn.leaf].ids):
                    return turn.leaf, context
                break
        context = self._chat.start(messages, self._schemas)
        leaf, rest = self._episode.follow(context.ids)
        return leaf, replace(context, ids=rest)

    async def _sample(self, ids: list[int], params: Params, in_reasoning: bool) -> Generation:
        params = replace(params, stop_strings=self._chat.stop_strings(self._schemas))
        turn = await self._generate(ids, params)
        while turn.ended_by == "stop_string":
            split = self._chat.split(self._chat.codec.decode(turn.ids), in_reasoning, self._schemas)
            if any(stop in split.said for stop in params.stop_strings):
                break
            # The call was only drafted in the reasoning, so the turn goes on.
            if not (left := params.max_tokens - len(turn.ids)):
                return replace(turn, ended_by="length")
            more = await self._generate([*ids, *turn.ids], replace(params, max_tokens=left))
            turn = Generation(
                turn.ids + more.ids, turn.logprobs + more.logprobs, turn.versions + more.versions, more.ended_by
            )
        return turn

    def _record(self, leaf: int | None, context: Context, author: Author) -> int | None:
        body = max(len(context.ids) - context.opening, 0)
        parts: list[tuple[Author, list[int]]] = [(author, context.ids[:body]), ("template", context.ids[body:])]
        for writer, ids in parts:
            if ids:
                leaf = self._episode.append(Segment(leaf, writer, tuple(ids), self._chat.codec.decode(ids)))
        return leaf


def _author(messages: list[Message], turn: int) -> Author:
    return "prompt" if not turn else "tool" if messages[-1]["role"] == "tool" else "user"
