"""The episodes that are open on a tool server. A repeat gets the first answer again, and idle state expires."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from strop.episodes.episode import Episode
from strop.errors import InputError, Outage, RunError
from strop.serving import actions
from strop.tools.built_in.sandboxed import PythonSettings
from strop.tools.toolbox import Toolbox, Tools
from strop.workers.tasks import together

log = logging.getLogger(__name__)

_REMEMBERED_IDS = 100_000
_RECENT_S = 60.0
_OUTAGES_IN_A_ROW = 3


@dataclass(frozen=True)
class Step:
    """One item of a request."""

    id: str
    action: str
    row: dict[str, Any]
    number: int | None
    """Only strop's client numbers its calls."""
    finish: bool
    is_last: bool


@dataclass(frozen=True)
class Reply:
    observation: str | dict[str, Any]
    done: bool = False
    valid: bool = True

    @classmethod
    def of_outage(cls, cause: str) -> "Reply":
        return cls({"obs": "", "error": cause, "status": "outage"}, done=True, valid=False)


@dataclass
class _Trajectory:
    episode: Episode
    step: Step
    reply: asyncio.Task[Reply] | None = None
    is_delivered: bool = False
    tools: Tools | None = None
    is_open: bool = True
    used: float = field(default_factory=time.monotonic)
    stack: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)


class Trajectories:
    def __init__(self, toolbox: Toolbox, expire_after_s: float) -> None:
        self._toolbox, self._expire_after_s = toolbox, expire_after_s
        self._names = toolbox.chosen(None)
        self.schemas = toolbox.schemas(self._names)
        settings = [provider.settings for provider in toolbox.providers]
        self._is_notebook = any(isinstance(each, PythonSettings) and each.keep_state for each in settings)
        self._all: dict[str, _Trajectory] = {}
        self._expired: dict[str, None] = {}
        self._outages = defaultdict[str, deque[float]](lambda: deque(maxlen=_OUTAGES_IN_A_ROW))
        self.open = 0

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        sweeper = asyncio.create_task(self._sweep())
        try:
            yield
        finally:
            tasks = [sweeper, *(each.reply for each in self._all.values() if each.reply)]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await together(map(self._close, self._all.values()))

    def new_among(self, steps: Sequence[Step]) -> int:
        return len({step.id for step in steps if not (step.finish or step.number or step.id in self._all)})

    def failing_tools(self) -> list[str]:
        since = time.monotonic() - _RECENT_S
        return [name for name, at in self._outages.items() if len(at) == _OUTAGES_IN_A_ROW and at[-1] > since]

    def begin(self, step: Step) -> "asyncio.Future[Reply]":
        """The work goes on if its caller leaves, so that a second try can collect the answer."""
        known = self._all.get(step.id)
        if known and known.reply and _is_repeat(step, known):
            return asyncio.shield(known.reply)
        if known and step.number is not None and (step.number < (known.step.number or 0) or not known.is_open):
            return _at_once(Reply.of_outage("this call came after a later one"))
        if not known and (step.number or step.id in self._expired):
            return _at_once(Reply.of_outage("the episode's state has expired, or the server was restarted"))
        if not known or not known.is_open:
            if step.finish:
                return _at_once(Reply("", done=True))
            known = self._all[step.id] = _Trajectory(Episode(step.row, origin=f"the trajectory {step.id}"), step)
            self.open += 1
        known.step, known.is_delivered = step, False
        known.reply = asyncio.create_task(self._after(known.reply, known, step))
        return asyncio.shield(known.reply)

    def delivered(self, step: Step) -> None:
        if (known := self._all.get(step.id)) and known.reply and known.reply.done():
            known.is_delivered = True

    async def _after(self, earlier: asyncio.Task[Reply] | None, known: _Trajectory, step: Step) -> Reply:
        if earlier:
            await asyncio.wait([earlier])
        try:
            try:
                if not known.is_open:
                    raise Outage("the episode was closed")
                reply = None if step.finish else await self._act(known, step)
            finally:
                if step.finish or step.is_last:
                    await self._close(known)
            return reply or Reply({"obs": "", "notes": known.episode.notes} if step.number else "", done=True)
        except (Outage, InputError, RunError) as error:
            return Reply.of_outage(str(error))
        finally:
            known.used = time.monotonic()

    async def _act(self, known: _Trajectory, step: Step) -> Reply:
        if not (action := actions.parse(step.action, self.schemas, self._is_notebook)):
            if actions.is_final(step.action):
                return Reply("", done=True, valid=False)
            missing = {"obs": "", "invalid_reason": "the action calls no tool", "available_tools": self._names}
            return Reply(missing | {"status": "malformed"}, valid=False)
        if not known.tools:
            self._toolbox.check_row(known.episode.task, self._names)
            known.tools = await known.stack.enter_async_context(self._toolbox.open(known.episode, self._names))
        try:
            [result] = await known.tools.run([action.request])
        except Outage:
            self._outages[action.request.name].append(time.monotonic())
            raise
        if result.status != "malformed":
            self._outages.pop(action.request.name, None)
        text = action.wrapped(result.text, step.row.get("turns_left", 0))
        seen: dict[str, Any] = {
            "obs": text,
            "reward": result.reward,
            "status": result.status,
            "truncated": result.truncated,
        }
        seen |= {"image": result.images} if result.images else {}
        is_plain = step.number is None and result.reward is None and not result.images
        return Reply(text if is_plain else seen, result.done, result.status != "malformed")

    async def _close(self, known: _Trajectory) -> None:
        if known.is_open:
            known.is_open = False
            try:
                await known.stack.aclose()
            except Outage:
                if known.step.finish:
                    raise
            finally:
                self.open -= 1

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(min(self._expire_after_s / 4, 5))
            now, idle = time.monotonic(), []
            for id, known in list(self._all.items()):
                limit = self._expire_after_s if known.is_open else _RECENT_S
                if known.reply and known.reply.done() and now - known.used > limit:
                    del self._all[id]
                    if known.is_open:
                        idle.append(known)
                        self._expired[id] = None
            while len(self._expired) > _REMEMBERED_IDS:
                del self._expired[next(iter(self._expired))]
            if idle:
                log.warning("Episodes that are idle for %g s are being closed.", self._expire_after_s)
                await asyncio.gather(*map(self._close, idle), return_exceptions=True)


def _is_repeat(step: Step, known: _Trajectory) -> bool:
    """Without numbers, the same action is a repeat only if its caller never got the answer."""
    if step.number is not None:
        return step.number == known.step.number
    return not known.is_delivered and (step.action, step.finish) == (known.step.action, known.step.finish)


def _at_once(reply: Reply) -> "asyncio.Future[Reply]":
    (future := asyncio.Future[Reply]()).set_result(reply)
    return future
