"""Shows an episode to its client while it is being sampled.

Whether a turn is the answer or a call is known only at its end. So the work goes out as reasoning, and the answer
follows it. Only an agent without tools, whose first turn is its answer, can show that as it is written.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from strop.apis.routes import Show
from strop.chat import reasoning
from strop.chat.chat import Chat
from strop.episodes.episode import Episode
from strop.episodes.messages import text_of
from strop.sampling.sampler import Generate, Generation, Generator, SamplingParams

_PIECE_TOKENS = 4


class Live:
    """A sampler that asks the real one for a few tokens at a time, which its cache makes cheap."""

    def __init__(self, sampler: Generator, episode: Episode, chat: Chat, show: Show, is_plain: bool) -> None:
        self._sampler, self._episode, self._chat, self._show, self._is_plain = sampler, episode, chat, show, is_plain
        self._messages_shown = len(episode.messages)

    @contextlib.contextmanager
    def session(self, most_sampled: int) -> Iterator[Generate]:
        with self._sampler.session(most_sampled) as generate:
            yield partial(self._generate, generate)

    async def _generate(self, generate: Generate, ids: Sequence[int], params: SamplingParams) -> Generation:
        await self._show_results()
        turn, sent = Generation((), (), (), "length"), dict[str, str]()
        in_reasoning = reasoning.is_open(self._chat.codec.decode(ids[-8:]))
        while turn.ended_by == "length" and (left := params.max_tokens - len(turn.ids)):
            piece = await generate([*ids, *turn.ids], replace(params, max_tokens=min(left, _PIECE_TOKENS)))
            turn = self._up_to_a_stop(turn.then(piece), len(turn.ids), params.stop_strings)
            for field, text in self._parts(turn, in_reasoning).items():
                if text.startswith(before := sent.get(field, "")) and text != before:
                    sent[field] = text
                    await self._show(field, text[len(before) :])
        return turn

    def _up_to_a_stop(self, turn: Generation, known: int, stops: Sequence[str]) -> Generation:
        """The sampler does not see one that began in an earlier piece."""
        for end in range(known + 1, len(turn.ids) + 1) if stops else ():
            if any(stop in self._chat.codec.decode(turn.ids[:end]) for stop in stops):
                return Generation(turn.ids[:end], turn.logprobs[:end], turn.versions[:end], "stop_string")
        return turn

    def _parts(self, turn: Generation, in_reasoning: bool) -> dict[str, str]:
        """Without what more tokens may yet change: half a character, or half a tag."""
        text = self._chat.codec.decode(turn.ids[: -1 if turn.ended_by == "stop_id" else None]).rstrip("\ufffd")
        if not self._is_plain:
            return {"reasoning_content": text}
        before, opened, rest = text.rpartition("<")
        is_half = opened and any(tag.startswith(opened + rest) for tag in (reasoning.OPEN[:-1], reasoning.CLOSE[:-1]))
        split = self._chat.split(before if is_half else text, in_reasoning, [])
        return {"reasoning_content": split.reasoning or "", "content": split.said.rstrip()}

    async def _show_results(self) -> None:
        new, self._messages_shown = self._episode.messages[self._messages_shown :], len(self._episode.messages)
        for result in (each for each in new if each["role"] == "tool"):
            await self._show("reasoning_content", f"\n[{result.get('name', 'result')}] {text_of(result)}\n")
