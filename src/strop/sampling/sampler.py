"""The Sampler seam: token ids in, token ids and their log-probabilities out."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

from pydantic import PositiveFloat, PositiveInt

from strop.settings import Settings


class SamplerSettings(Settings):
    short_form: ClassVar[str] = "use"

    use: Literal["embedded"] = "embedded"
    cache_gb: PositiveFloat | None = None
    """The most that attention state may take. By default a quarter of the device's memory."""
    max_batch_tokens: PositiveInt | None = None
    """The most tokens in one pass; longer prompts are computed in chunks. By default 512 on a CPU, else 8,192."""


@dataclass(frozen=True)
class Params:
    max_tokens: int
    seed: int = 0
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


class Generator(Protocol):
    """The part of a sampler that an episode uses."""

    async def generate(self, ids: Sequence[int], params: Params) -> Generation: ...

    def session(self) -> AbstractContextManager[None]:
        """Held by an episode for as long as it may ask for another turn."""
        ...


class Sampler(Generator, Protocol):
    async def score(self, ids: Sequence[int], start: int = 1) -> list[float]:
        """The raw log-probability of each token from `start` on."""
        ...

    async def update(self, weights: Any, version: int) -> None:
        """Samples with what `Learner.weights` returned from now on."""
        ...

    async def release(self) -> None:
        """Gives up its caches, so that the learner has their memory."""
        ...
