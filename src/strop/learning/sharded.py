"""A learner whose ranks are other processes. It splits a batch among them, and puts their results together."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from strop.episodes.episode import Episode
from strop.errors import LearnerLost, Outage, RunError, shorten
from strop.learning.balance import deal
from strop.learning.learner import Batch, Loss, Output, selected
from strop.learning.rank import Rank
from strop.weight_sync.interface import WeightStream
from strop.workers.remote import Remote, WorkerProcess
from strop.workers.tasks import together, uninterrupted

T = TypeVar("T")

_NOTICE_DEATH_S = 5.0


class WorkerGroup:
    """The learner's processes. They do one thing at a time, all together, or their collectives would not match."""

    def __init__(self, processes: Sequence[WorkerProcess]) -> None:
        self._processes = processes
        self._lock = asyncio.Lock()
        self._failure: Exception | None = None

    async def run(self, calls: Iterable[Awaitable[T]]) -> list[T]:
        """Make one call on each process. `calls` is read only when the group is free, so it must be lazy."""
        async with self._lock:
            if self._failure:
                raise self._failure
            return await uninterrupted(self._together(calls))

    async def _together(self, calls: Iterable[Awaitable[T]]) -> list[T]:
        try:
            return await together(calls)
        except OSError:  # rank 0 could not write, and has kept in step
            raise
        except Exception as error:
            self._failure = await self._explained(error)
            raise self._failure from None

    async def _explained(self, error: Exception) -> Exception:
        """A rank often sees its connection break before we hear that another has died."""
        if not isinstance(error, Outage | RunError):
            await asyncio.sleep(_NOTICE_DEATH_S)
            try:
                await together(process.check() for process in self._processes)
            except Outage as outage:
                error = outage
        return LearnerLost(f"A learner was lost: {shorten(str(error), 400)}") if isinstance(error, Outage) else error


class ShardedLearner:
    """The driver's side of a `Learner` with one `Rank` in each process of a worker group."""

    def __init__(
        self, group: WorkerGroup, ranks: Sequence[Remote[Rank]], places: Sequence[tuple[int, int]], max_degree: int
    ) -> None:
        """`places` are the results of `Rank.place`, and `max_degree` is the most ranks that may share a sequence."""
        self._group, self._ranks = group, ranks
        self._seats, pass_tokens = zip(*places, strict=True)
        self._deal = partial(deal, ranks=len(set(self._seats)), pass_tokens=min(pass_tokens), max_degree=max_degree)

    async def forward(self, batch: Batch, outputs: Sequence[str] = ("logprob",)) -> Output:
        return await self._run(batch, partial(selected, outputs), backward=False)

    async def forward_backward(self, batch: Batch, loss: Loss) -> Output:
        return await self._run(batch, loss, backward=True)

    async def step(self, learning_rate: float) -> float:
        norms = await self._group.run(rank.call(Rank.step, learning_rate) for rank in self._ranks)
        return float(norms[0])

    async def release(self) -> None:
        await self._group.run(rank.call(Rank.release) for rank in self._ranks)

    async def peak_memory(self) -> dict[str, int]:
        peaks = await self._group.run(rank.call(Rank.peak_memory) for rank in self._ranks)
        return {kind: max(peak[kind] for peak in peaks) for kind in peaks[0]}

    async def with_weights(self, send: Callable[[WeightStream], T]) -> list[T]:
        return await self._group.run(rank.call(Rank.with_weights, send) for rank in self._ranks)

    async def save(self, folder: Path) -> None:
        await self._group.run(rank.call(Rank.save, folder) for rank in self._ranks)

    async def load(self, folder: Path) -> None:
        await self._group.run(rank.call(Rank.load, folder) for rank in self._ranks)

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
        results = await self._group.run(
            rank.call(Rank.run, {degree: parts[degree, seat // degree] for degree in dealt}, loss, backward)
            for rank, seat in zip(self._ranks, self._seats, strict=True)
        )
        # Several ranks of a seat may have its values, and its last one always does.
        by_seat = dict(zip(self._seats, results, strict=True))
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
