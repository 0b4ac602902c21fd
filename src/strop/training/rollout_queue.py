"""The rollout queue, which makes training asynchronous and bounds its staleness.

With `rollout.max_lag` above 0, more groups are being played than a step takes, and quick ones go first. A group is due
`max_lag` steps after the weights that it started with. Others overtake it only while every group can still be trained
on by the time that it is due, so a slow one is waited for and never lost.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any

from strop.data.tasks import Task
from strop.episodes.episode import Episode

PlayGroup = Callable[[int, Task], Coroutine[Any, Any, list[Episode]]]
"""From a task, and its number in the run's order of tasks, to its graded episodes."""


@dataclass(frozen=True, eq=False)
class _Group:
    episodes: asyncio.Task[list[Episode]]
    due: int
    """The last weight version that may train on it."""


class RolloutQueue:
    """Runs rollouts ahead of training and returns finished groups, none more than `max_lag` steps stale."""

    def __init__(
        self, play: PlayGroup, tasks: Iterator[tuple[int, Task]], tasks_per_step: int, tasks_ahead: int, max_lag: int
    ) -> None:
        self._play, self._tasks = play, tasks
        self._tasks_per_step, self._tasks_ahead, self._max_lag = tasks_per_step, tasks_ahead, max_lag
        self._groups: list[_Group] = []

    async def take(self, count: int, version: int, tasks_left: int) -> list[list[Episode]]:
        """Return `count` finished groups for the weights of `version` to train on.

        It starts no more tasks than are left for the run, and `tasks_left` includes these.
        """
        while len(self._groups) < min(count + self._tasks_ahead, tasks_left):
            playing = asyncio.create_task(self._play(*next(self._tasks)))
            self._groups.append(_Group(playing, due=version + self._max_lag))
        while True:
            # Reading every result raises a group's failure at once, even if it is not yet that group's turn.
            finished = [(group, group.episodes.result()) for group in self._groups if group.episodes.done()]
            taken = dict(finished[:count])
            rest = [group for group in self._groups if group not in taken]
            if len(taken) == count and self._will_be_in_time(rest, version + 1):
                self._groups = rest
                return list(taken.values())
            running = [group.episodes for group in self._groups if not group.episodes.done()]
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)

    async def aclose(self) -> None:
        """Cancel the groups that are still being played."""
        for group in self._groups:
            group.episodes.cancel()
        await asyncio.gather(*(group.episodes for group in self._groups), return_exceptions=True)

    def _will_be_in_time(self, groups: list[_Group], next_version: int) -> bool:
        """Whether later steps, taking these groups in order, would reach each one before it is too stale."""
        return all(next_version + place // self._tasks_per_step <= group.due for place, group in enumerate(groups))
