"""Lets episodes start only when the KV cache is expected to hold them to their end.

An episode keeps its tokens in the cache while its tools run. So under memory pressure new episodes wait, and running
ones are not pushed out and computed again. The scheduler does that only when episodes outgrow what was expected.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from strop.models.attention.layout import common_length
from strop.sampling.embedded.forecast import Forecast
from strop.sampling.embedded.kv_cache import PrefixCache
from strop.sampling.embedded.scheduler import Request, reuse

_MARGIN = 1.25
"""Over what an episode may sample, for its tools' results."""
_REMEMBERED = 1024
"""Finished episodes."""


@dataclass(eq=False)
class Claim:
    """One episode's use of the cache."""

    most_sampled: int
    """What it is expected to grow by, until episodes have finished."""
    number: int = 0
    """See `Request.number`."""
    latest: Request | None = None
    start: int = 0
    """The length of its prompt."""
    shared: int = 0
    """Of its prompt, with the running episode that started before it."""
    waiting: list[Request] = field(default_factory=list)
    """Its first turn, and any that its agent asked for at once. They start together."""

    @property
    def growth(self) -> int:
        return max(len(self.latest.ids) - self.start, 0) if self.latest else 0


class Admission:
    """The episodes that run, and the queue of those that wait for room."""

    def __init__(self, state_tokens: int = 0) -> None:
        """`state_tokens` is what an episode's recurrent state takes of the cache's memory."""
        self._state_tokens = state_tokens
        self.waiting: deque[Claim] = deque()
        self.paused: dict[Request, None] = {}
        """The last turns of episodes that may go on."""
        self._started: dict[Claim, None] = {}
        self._finished = deque[int](maxlen=_REMEMBERED)

    def ask(self, claim: Claim, request: Request, cache: PrefixCache) -> bool:
        """Whether a turn may start at once. An episode's first one waits for `admit`."""
        if not (last := claim.latest):
            if not claim.waiting:
                self.waiting.append(claim)
            claim.waiting.append(request)
            return False
        request.known = min(_common(last, request), max(last.known, len(last.path)))
        reuse(request, cache, {})
        self._let_go(claim, cache)
        claim.latest = request
        return True

    def admit(self, cache: PrefixCache) -> list[Request]:
        admitted: list[Request] = []
        if not self.waiting:
            return admitted
        most = _MARGIN * self.waiting[0].most_sampled
        running = [claim.growth for claim in self._started]
        forecast = Forecast(self._finished, running, most, self._state_tokens + cache.page_size)
        prompts = sum(claim.start - claim.shared for claim in self._started)
        while self.waiting:
            claim = self.waiting[0]
            request = claim.waiting[0]
            before = next(reversed(self._started), None)
            claim.start = len(request.ids)
            claim.shared = _common(before.latest, request) if before and before.latest else 0
            forecast.add_new_episode()
            prompts += claim.start - claim.shared
            if self._started and prompts + forecast.peak > cache.capacity:
                break
            claim.latest, self._started[claim] = request, None
            admitted += self.waiting.popleft().waiting
            claim.waiting = []
        return admitted

    def end_turn(self, claim: Claim, request: Request, cache: PrefixCache) -> None:
        if claim.latest is request and claim in self._started:
            self.paused[request] = None
        else:
            request.release(cache)

    def close(self, claim: Claim, cache: PrefixCache) -> None:
        if claim.latest:
            self._let_go(claim, cache)
            started = list(self._started)
            for following in started[started.index(claim) + 1 :][:1]:  # it now answers for what the two shared
                following.shared = min(following.shared, claim.shared)
            del self._started[claim]
            self._finished.append(claim.growth)
        else:
            self.waiting = deque(each for each in self.waiting if each is not claim)

    def _let_go(self, claim: Claim, cache: PrefixCache) -> None:
        if claim.latest and claim.latest in self.paused:
            del self.paused[claim.latest]
            claim.latest.release(cache)


def _common(first: Request, second: Request) -> int:
    return common_length(np.array(first.ids), np.array(second.ids))
