"""Writes the assistant's turns with a sampler, and keeps their exact tokens."""

import time
from dataclasses import replace
from typing import Protocol

from strop.agents.rules import Rules
from strop.agents.transcript import Transcript, sampled_turn
from strop.apis.exchange import Answer, ContextFull, Question
from strop.chat.chat import Chat
from strop.episodes.episode import Episode
from strop.episodes.messages import text_of
from strop.sampling.sampler import Generate, Generation, SamplingParams


class Writer(Protocol):
    async def write(self, question: Question, rules: Rules, label: str) -> Answer:
        """It adds to the episode's tree only if it returns. `label` is one that no other turn has."""
        ...

    def tokens(self, question: Question) -> int:
        """The length of the context that it would write in."""
        ...


class TokenWriter:
    def __init__(self, episode: Episode, chat: Chat, generate: Generate) -> None:
        self._episode, self._chat, self._generate = episode, chat, generate
        self._transcript, self._prompt_tokens = Transcript(episode, chat), 0

    async def write(self, question: Question, rules: Rules, label: str) -> Answer:
        chat, messages, tools, started = self._chat, question.messages, question.tools, time.monotonic()
        chat.check_tools(tools)
        # Megabytes of text would take seconds to encode.
        if (
            len(str([[each | {"content": text_of(each)} for each in messages], tools]))
            > rules.max_context_tokens * chat.codec.longest_token
        ):
            raise ContextFull(rules.max_context_tokens)
        leaf, context = self._transcript.context(messages, tools)
        ids = self._episode.ids(leaf) + context.ids
        self._prompt_tokens, most = self._prompt_tokens or len(ids), rules.max_context_tokens
        most = min(most, self._prompt_tokens + (rules.max_response_tokens or most))
        if (room := most - len(ids)) < 1:
            raise ContextFull(most)
        limit = min(rules.params.max_tokens, room, question.max_tokens or room)
        callable_tools = [] if question.calls == "none" else tools
        stops = (*chat.stop_strings(callable_tools, after_one_call=question.calls == "one"), *question.stop)
        params = replace(rules.params, max_tokens=limit, stop_strings=stops)
        turn = await self._sample(ids, params, question, context.in_reasoning)

        is_cut, decode = turn.ended_by == "length", chat.codec.decode
        split = chat.split(decode(turn.ids[: -1 if turn.ended_by == "stop_id" else None]), context.in_reasoning, tools)
        if stop := min((each for each in question.stop if each in split.said), key=split.said.find, default=None):
            split = replace(split, said=split.said.partition(stop)[0])
        message = chat.message(split, [] if is_cut else callable_tools, label)
        segment = replace(sampled_turn(leaf, turn, decode(turn.ids)), seconds=time.monotonic() - started)
        self._transcript.record(context, segment, [*messages, message], tools, turn.routes)
        answer = Answer(message, split.said, len(ids), len(turn.ids), stopped_at=stop)
        return replace(answer, cut_by="max_context" if limit == room else "max_tokens") if is_cut else answer

    def tokens(self, question: Question) -> int:
        leaf, context = self._transcript.context(question.messages, question.tools)
        return len(self._episode.ids(leaf)) + len(context.ids)

    async def _sample(
        self, ids: list[int], params: SamplingParams, question: Question, in_reasoning: bool
    ) -> Generation:
        turn = await self._generate(ids, params)
        while turn.ended_by == "stop_string":
            split = self._chat.split(self._chat.codec.decode(turn.ids), in_reasoning, question.tools)
            if any(stop in split.said for stop in params.stop_strings):
                break
            # The call was only drafted in the reasoning, so the turn goes on.
            if not (left := params.max_tokens - len(turn.ids)):
                return replace(turn, ended_by="length")
            turn = turn.then(await self._generate([*ids, *turn.ids], replace(params, max_tokens=left)))
        return turn
