"""The groups that are being played. With a lag there are more of them than a step takes, and quick ones go first.

A group is due `max_lag` steps after the weights that it started with. Others overtake it only while every group can
still be trained on by the time that it is due, so a slow one is waited for and never lost.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any

from strop.data.tasks import Task
from strop.episodes.episode import Episode

Play = Callable[[int, Task], Coroutine[Any, Any, list[Episode]]]


@dataclass(frozen=True, eq=False)
class _Group:
    episodes: asyncio.Task[list[Episode]]
    due: int
    """The last weight version that may train on it."""


def tasks_ahead(tasks_per_step: int, max_lag: int) -> int:
    """How many are played beyond a step's own. Without half a step to spare, none could ever overtake."""
    return max_lag * tasks_per_step - (tasks_per_step // 2 if max_lag > 1 else 0)


class Flight:
    def __init__(self, play: Play, tasks: Iterator[tuple[int, Task]], tasks_per_step: int, max_lag: int) -> None:
        self._play, self._tasks, self._tasks_per_step, self._max_lag = play, tasks, tasks_per_step, max_lag
        self._groups: list[_Group] = []

    async def take(self, count: int, version: int, left: int) -> list[list[Episode]]:
        """`count` finished groups. It starts no more tasks than are `left` for the run, these included."""
        while len(self._groups) < min(count + tasks_ahead(self._tasks_per_step, self._max_lag), left):
            self._groups.append(_Group(asyncio.create_task(self._play(*next(self._tasks))), version + self._max_lag))
        while True:
            finished = [(group, group.episodes.result()) for group in self._groups if group.episodes.done()]
            taken = dict(finished[:count])
            rest = [group for group in self._groups if group not in taken]
            in_time = all(version + 1 + n // self._tasks_per_step <= group.due for n, group in enumerate(rest))
            if len(taken) == count and in_time:
                self._groups = rest
                return list(taken.values())
            running = [group.episodes for group in self._groups if not group.episodes.done()]
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)

    async def aclose(self) -> None:
        for group in self._groups:
            group.episodes.cancel()
        await asyncio.gather(*(group.episodes for group in self._groups), return_exceptions=True)
