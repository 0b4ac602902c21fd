"""The Sampler seam: token ids in, token ids and their log-probabilities out."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

from pydantic import PositiveFloat, PositiveInt

from strop.settings import Settings


class SamplerSettings(Settings):
    short_form: ClassVar[str] = "use"

    use: Literal["embedded"] = "embedded"
    cache_gb: PositiveFloat | None = None
    """The most that attention state may take."""
    max_batch_tokens: PositiveInt | None = None
    """The most tokens in one pass; longer prompts are computed in chunks."""


@dataclass(frozen=True)
class Params:
    max_tokens: int
    seed: int = 0
    """Below 2 ** 63."""
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    top_k: int = 0
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    """The token that completes one is kept whole, even if it runs past it."""


@dataclass(frozen=True)
class Generation:
    ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    """Under the tempered distribution, before top-k and top-p."""
    versions: tuple[int, ...]
    """The weights that sampled each token."""
    ended_by: Literal["stop_id", "stop_string", "length"]


@dataclass(frozen=True)
class Scores:
    """Raw log-probabilities. At each position: that of the token there, and the likeliest ids with theirs."""

    logprobs: list[float]
    top_ids: list[list[int]]
    top_logprobs: list[list[float]]


Generate = Callable[[Sequence[int], Params], Awaitable[Generation]]


@dataclass
class Usage:
    seconds: float = 0.0
    """Spent computing, rather than waiting for requests."""
    flops: int = 0
    recomputed_tokens: int = 0
    """Those that an episode had in the cache and lost, to memory pressure or to new weights."""


class Generator(Protocol):
    """The part of a sampler that an episode uses."""

    def session(self, most_sampled: int) -> AbstractContextManager[Generate]:
        """Held by an episode for as long as it may ask for another turn."""
        ...


class Sampler(Generator, Protocol):
    async def generate(self, ids: Sequence[int], params: Params) -> Generation: ...

    async def score(self, ids: Sequence[int], start: int = 1, top_k: int = 0) -> Scores:
        """Of each token from `start` on."""
        ...

    async def update(self, weights: Any, version: int) -> None:
        """Samples with what `Learner.weights` returned from now on."""
        ...

    async def release(self, until_update: bool = False) -> Usage:
        """Gives up its caches, so that the learner has their memory. Returns what it did since the last time.

        `until_update` says that the learner is about to change the weights. A sampler that shares them must wait.
        """
        ...
