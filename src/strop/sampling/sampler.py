"""The Sampler seam: token ids in, token ids and their log-probabilities out."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal, Protocol, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from strop.episodes.routes import Choices
from strop.services.http import Url
from strop.settings import LocalPath, OneOrMany, PathOrHubId, Settings, refuse_unused

Decode = Callable[[Sequence[int]], str]


class SamplerSettings(Settings):
    short_form: ClassVar[str] = "use"

    use: Literal["embedded", "vllm", "sglang"] = "embedded"
    cache_gb: PositiveFloat | None = None
    """The most that attention state may take."""
    max_batch_tokens: PositiveInt | None = None
    """The most tokens in one pass; longer prompts are computed in chunks."""
    urls: Annotated[list[Url], OneOrMany] = Field(default_factory=list)
    urls_file: LocalPath | None = None
    api_key_env: str | None = None
    command: str | None = None
    flags: str = ""
    sleeps: bool | None = None
    """Whether a server gives up its memory while the learner trains. By default, if it is on the learner's GPU."""
    router: Url | None = None
    weight_sync: str = "auto"
    """How new weights reach a sampler in another process: `collective` for the embedded sampler on a cluster, and
    `disk` for servers. `auto` takes the one that fits."""
    timeout_s: PositiveFloat = 600.0

    @property
    def is_running(self) -> bool:
        """Already, rather than started by strop."""
        return bool(self.urls or self.urls_file)

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        of_embedded = {"cache_gb", "max_batch_tokens"}
        if self.use == "embedded":
            idle, on = self.changed() - of_embedded - {"timeout_s", "weight_sync"}, "the embedded sampler"
        elif self.is_running:
            idle, on = self.changed() & {*of_embedded, "command", "flags"}, "a server that is already running"
        else:
            idle, on = self.changed() & {*of_embedded, "api_key_env"}, "a server that strop starts"
        if idle:
            raise ValueError(f"`{min(idle)}` has no effect on {on}")
        return self


class ScorerSettings(SamplerSettings):
    """A teacher, or the reference, on servers that are already running."""

    use: Literal["vllm", "sglang"]
    model: PathOrHubId

    @model_validator(mode="after")
    def _has_servers(self) -> Self:
        refuse_unused(self.changed() & {"weight_sync"}, "on a scorer, whose weights never change")
        if not self.is_running or self.sleeps or self.router:
            raise ValueError("a scorer needs `urls`, and takes neither `sleeps` nor `router`")
        return self


@dataclass(frozen=True)
class SamplingParams:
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
    routes: tuple[Choices, ...] = field(default=(), compare=False)
    """For each stretch that was sampled in one go: the experts of all tokens from the root up to its last but one."""

    def then(self, more: "Generation") -> "Generation":
        ids, logprobs, versions = self.ids + more.ids, self.logprobs + more.logprobs, self.versions + more.versions
        return Generation(ids, logprobs, versions, more.ended_by, self.routes + more.routes)


@dataclass(frozen=True)
class Scores:
    """Raw log-probabilities. At each position: that of the token there, and the likeliest ids with theirs."""

    logprobs: list[float]
    top_ids: list[list[int]]
    top_logprobs: list[list[float]]


Generate = Callable[[Sequence[int], SamplingParams], Awaitable[Generation]]


@dataclass
class Usage:
    seconds: float = 0.0
    """Spent computing, rather than waiting for requests."""
    flops: int = 0
    recomputed_tokens: int = 0
    """Those that an episode had in the cache and lost, to memory pressure or to new weights."""
    replicas: int = 1


class Generator(Protocol):
    """The part of a sampler that an episode uses."""

    def session(self, most_sampled: int) -> AbstractContextManager[Generate]:
        """Held by an episode for as long as it may ask for another turn."""
        ...


class Sampler(Generator, Protocol):
    async def generate(self, ids: Sequence[int], params: SamplingParams) -> Generation: ...

    async def score(self, ids: Sequence[int], start: int = 1, top_k: int = 0) -> Scores:
        """Of each token from `start` on."""
        ...

    async def sync_weights(self, version: int) -> None:
        """Sample with the learner's present weights from now on, and mark new tokens with this weight version."""
        ...

    async def release(self, until_update: bool = False) -> Usage:
        """Gives up its caches, so that the learner has their memory. Returns what it did since the last time.

        `until_update` says that the learner is about to change the weights. A sampler that shares them must wait.
        """
        ...
