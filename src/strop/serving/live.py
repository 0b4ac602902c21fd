"""Streams an episode to its client while it is being sampled.

Whether a turn is the answer or a tool call is known only at its end. So the work goes out as reasoning, and the answer
follows it. Only an agent without tools, whose first turn is its answer, can stream that as it is written.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from strop.apis.routes import StreamCallback
from strop.chat import reasoning
from strop.chat.chat import Chat
from strop.episodes.episode import Episode
from strop.episodes.messages import text_of
from strop.sampling.sampler import Generate, Generation, Generator, SamplingParams
from strop.sampling.stop_strings import find_stop

_CHUNK_TOKENS = 4


class Live:
    """Wraps a sampler to stream its text: it asks for a few tokens at a time, which the prefix cache makes cheap."""

    def __init__(self, sampler: Generator, episode: Episode, chat: Chat, show: StreamCallback, is_plain: bool) -> None:
        """`show` gets a field's name and its new text. `is_plain` says that the first turn is the answer."""
        self._sampler = sampler
        self._episode = episode
        self._chat = chat
        self._show = show
        self._is_plain = is_plain
        self._messages_shown = len(episode.messages)

    @contextlib.contextmanager
    def session(self, max_sampled_tokens: int) -> Iterator[Generate]:
        with self._sampler.session(max_sampled_tokens) as generate:
            yield partial(self._generate, generate)

    async def _generate(self, generate: Generate, ids: Sequence[int], params: SamplingParams) -> Generation:
        await self._show_tool_results()
        turn = Generation((), (), (), "length")
        shown: dict[str, str] = {}
        in_reasoning = reasoning.is_open(self._chat.codec.decode(ids[-8:]))
        while turn.ended_by == "length" and len(turn.ids) != params.max_tokens:
            chunk_tokens = min(params.max_tokens - len(turn.ids), _CHUNK_TOKENS)
            chunk = await generate([*ids, *turn.ids], replace(params, max_tokens=chunk_tokens))
            turn = self._cut_at_stop(turn.then(chunk), len(turn.ids), params.stop_strings)
            for field, text in self._settled_text(turn, in_reasoning).items():
                before = shown.get(field, "")
                if text.startswith(before) and text != before:
                    shown[field] = text
                    await self._show(field, text[len(before) :])
        return turn

    def _cut_at_stop(self, turn: Generation, checked: int, stops: Sequence[str]) -> Generation:
        """End the turn at a stop string, which the sampler does not see if it began in an earlier chunk."""
        end = find_stop(self._chat.codec.decode, turn.ids, stops, checked)
        if end is None:
            return turn
        return Generation(turn.ids[:end], turn.logprobs[:end], turn.versions[:end], "stop_string")

    def _settled_text(self, turn: Generation, in_reasoning: bool) -> dict[str, str]:
        """Return the text by field, without what more tokens may yet change: half a character, or half a tag."""
        ids = turn.ids[:-1] if turn.ended_by == "stop_id" else turn.ids
        text = self._chat.codec.decode(ids).rstrip("\ufffd")
        if not self._is_plain:
            return {"reasoning_content": text}
        before, bracket, rest = text.rpartition("<")
        if bracket and any(tag.startswith(bracket + rest) for tag in (reasoning.OPEN[:-1], reasoning.CLOSE[:-1])):
            text = before
        split = self._chat.split(text, in_reasoning, [])
        return {"reasoning_content": split.reasoning or "", "content": split.said.rstrip()}

    async def _show_tool_results(self) -> None:
        new_messages = self._episode.messages[self._messages_shown :]
        self._messages_shown = len(self._episode.messages)
        for message in new_messages:
            if message["role"] == "tool":
                await self._show("reasoning_content", f"\n[{message.get('name', 'result')}] {text_of(message)}\n")
