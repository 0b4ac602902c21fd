"""Lets episodes start only when the cache is expected to hold them to their end.

An episode keeps its tokens in the cache while its tools run. So under memory pressure new episodes wait, and running
ones are not pushed out and computed again. The scheduler does that only when episodes outgrow what was expected.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from strop.models.attention.layout import common_length
from strop.sampling.cache import PrefixCache
from strop.sampling.scheduler import Request, reuse

_MARGIN = 1.25
_MEMORY = 16
"""About how many finished episodes the expectation is a mean of."""


@dataclass(eq=False)
class Claim:
    """One episode's use of the cache."""

    most_sampled: int
    """What it is expected to grow by, until episodes have finished."""
    latest: Request | None = None
    start: int = 0
    shared: int = 0
    """Of its prompt, with the episode that started before it."""
    waiting: list[Request] = field(default_factory=list)
    """Its first turn, and any that its agent asked for at once. They start together."""


class Admission:
    def __init__(self, state_tokens: int = 0) -> None:
        """`state_tokens` is what an episode's recurrent state takes of the cache's memory."""
        self._state_tokens = state_tokens
        self.waiting: deque[Claim] = deque()
        self.paused: dict[Request, None] = {}
        """The last turns of episodes that may go on."""
        self._started: dict[Claim, None] = {}
        self._growth: float | None = None

    def ask(self, claim: Claim, request: Request, cache: PrefixCache) -> bool:
        """Whether a turn may start at once. An episode's first one waits for `admit`."""
        if not (last := claim.latest):
            if not claim.waiting:
                self.waiting.append(claim)
            claim.waiting.append(request)
            return False
        request.known = min(_common(last, request), max(last.known, len(last.slots)))
        reuse(request, cache, {})
        self._let_go(claim, cache)
        claim.latest = request
        return True

    def admit(self, cache: PrefixCache) -> list[Request]:
        admitted: list[Request] = []
        room = cache.room - sum(map(self._owed, self._started)) if self.waiting else 0
        while self.waiting:
            claim = self.waiting[0]
            request = claim.waiting[0]
            before = next(reversed(self._started), None)
            claim.start, claim.shared = (
                len(request.ids),
                _common(before.latest, request) if before and before.latest else 0,
            )
            if self._started and self._owed(claim) > room:
                break
            room -= self._owed(claim)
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
            del self._started[claim]
            growth = self._expected_growth(claim)
            self._growth = growth + (max(len(claim.latest.ids) - claim.start, 0) - growth) / _MEMORY
        else:
            self.waiting = deque(each for each in self.waiting if each is not claim)

    def _let_go(self, claim: Claim, cache: PrefixCache) -> None:
        if claim.latest and claim.latest in self.paused:
            del self.paused[claim.latest]
            claim.latest.release(cache)

    def _expected_growth(self, claim: Claim) -> float:
        return claim.most_sampled if self._growth is None else self._growth

    def _owed(self, claim: Claim) -> float:
        held = max(claim.shared, len(claim.latest.slots) if claim.latest else 0)
        return max(claim.start + _MARGIN * self._expected_growth(claim) - held, 0) + self._state_tokens


def _common(first: Request, second: Request) -> int:
    return common_length(np.array(first.ids), np.array(second.ids))
