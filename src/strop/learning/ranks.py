"""A learner whose ranks are other processes. It deals a batch out to them, and puts their results together."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from strop.episodes.episode import Episode
from strop.errors import LearnerLost, Outage, RunError, shorten
from strop.learning.balance import deal
from strop.learning.learner import Batch, Loss, Output, selected
from strop.workers.handle import Handle
from strop.workers.tasks import to_the_end, together

_TO_NOTICE_S = 5.0


class Crew:
    """The ranks' processes. They do one thing at a time, all together, or their collectives would not match."""

    def __init__(self, handles: Sequence[Handle]) -> None:
        self.handles, self._lock = handles, asyncio.Lock()
        self._failure: Exception | None = None

    async def all(self, part: str, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        async with self._lock:
            if self._failure:
                raise self._failure
            calls = (each.call(part, method, *own) for each, own in zip(self.handles, arguments, strict=True))
            return await to_the_end(self._together(calls))

    async def _together(self, calls: Iterable[Awaitable[Any]]) -> list[Any]:
        try:
            return await together(calls)
        except OSError:  # the first rank could not write, and has kept in step
            raise
        except Exception as error:
            self._failure = await self._explained(error)
            raise self._failure from None

    async def _explained(self, error: Exception) -> Exception:
        """A rank often sees its connection break before we hear that another has died."""
        if not isinstance(error, Outage | RunError):
            await asyncio.sleep(_TO_NOTICE_S)
            try:
                await together(each.check() for each in self.handles)
            except Outage as outage:
                error = outage
        return LearnerLost(f"A learner was lost: {shorten(str(error), 400)}") if isinstance(error, Outage) else error


class Ranks:
    def __init__(self, crew: Crew, part: str, places: Sequence[tuple[int, int]], max_degree: int) -> None:
        """`part` is the name under which each process has its `Rank`, and `places` are what those say of theirs."""
        self._crew, self._part = crew, part
        self._seats, pass_tokens = zip(*places, strict=True)
        self._deal = partial(deal, ranks=len(set(self._seats)), pass_tokens=min(pass_tokens), max_degree=max_degree)

    async def forward(self, batch: Batch, outputs: Sequence[str] = ("logprob",)) -> Output:
        return await self._run(batch, partial(selected, outputs), False)

    async def forward_backward(self, batch: Batch, loss: Loss) -> Output:
        return await self._run(batch, loss, True)

    async def step(self, learning_rate: float) -> float:
        return float((await self.call("step", learning_rate))[0])

    async def release(self) -> None:
        await self.call("release")

    async def peak_memory(self) -> dict[str, int]:
        peaks = await self.call("peak_memory")
        return {kind: max(own[kind] for own in peaks) for kind in peaks[0]}

    def weights(self) -> "Ranks":
        return self

    async def export(self, folder: Path, unties: bool) -> None:
        await self.call("export", folder, unties)

    async def save(self, folder: Path) -> None:
        await self.call("save", folder)

    async def load(self, folder: Path) -> None:
        await self.call("load", folder)

    async def call(self, method: str, *arguments: Any) -> list[Any]:
        return await self.call_each(method, [arguments] * len(self._seats))

    async def call_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return await self._crew.all(self._part, method, arguments)

    async def _run(self, batch: Batch, loss: Loss, backward: bool) -> Output:
        lengths = [episode.sampled_tokens for episode in batch.episodes]
        places, dealt = torch.arange(size := sum(lengths)).split(lengths), self._deal(batch.episodes)
        denominators = torch.ones(size) if batch.denominators is None else batch.denominators
        tokens: dict[tuple[int, int], Tensor] = {}
        parts: dict[tuple[int, int], Batch] = {}
        for degree, shares in dealt.items():
            for team, share in enumerate(shares):
                own = tokens[degree, team] = torch.cat([torch.arange(0), *(places[index] for index in share)])
                columns = {name: column[own] for name, column in batch.columns.items()}
                parts[degree, team] = Batch(
                    [_bare(batch.episodes[index]) for index in share], columns, denominators[own]
                )
        orders = [({degree: parts[degree, seat // degree] for degree in dealt}, loss, backward) for seat in self._seats]
        # Several ranks of a seat may have its values, and its last one always does.
        by_seat = dict(zip(self._seats, await self.call_each("run", orders), strict=True))
        values, computed, flops = dict[str, Tensor](), 0, 0
        for seat, outputs in by_seat.items():
            for degree, output in outputs.items():
                for name, value in output.values.items():
                    values.setdefault(name, torch.zeros(size)).index_add_(0, tokens[degree, seat // degree], value)
                if not seat % degree:  # all of a team report its whole pass
                    computed, flops = computed + output.computed_tokens, flops + output.flops
        return Output(values, computed, flops)


def _bare(episode: Episode) -> Episode:
    return Episode({}, segments=[replace(segment, text="") for segment in episode.segments])
