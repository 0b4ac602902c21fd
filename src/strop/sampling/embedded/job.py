"""A request to the embedded sampler, with what it has produced so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from strop.episodes.routes import Choices, tidy
from strop.sampling.embedded.kv_cache import PrefixCache
from strop.sampling.embedded.scheduler import Request
from strop.sampling.sampler import SamplingParams


@dataclass(eq=False, kw_only=True)
class Job(Request):
    """Samples with `params`, or else scores `targets` and notes the `top_k` at each."""

    params: SamplingParams
    targets: Sequence[int] = ()
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    top_ids: list[list[int]] = field(default_factory=list)
    top_logprobs: list[list[float]] = field(default_factory=list)
    ended_by: Literal["stop_id", "stop_string", "length"] | None = None
    routes: list[Choices] = field(default_factory=list)
    is_noted: bool = True
    """Whether `routes` cover all that it has sampled."""

    @property
    def only_decodes(self) -> bool:
        return not (self.targets or self.ended_by) and bool(self.path) and self.missing == 1

    def note_route(self, cache: PrefixCache) -> None:
        if cache.experts is not None and not self.is_noted:
            self.routes.append(tidy(cache.experts[np.array(self.path.slots[: len(self.ids) - 1])]))
        self.is_noted = True

    def release(self, cache: PrefixCache) -> None:
        """It then wants every output that it has not got, also those of a pass that failed."""
        self.note_route(cache)
        super().release(cache)
        self.wanted = len(self.ids) - (len(self.targets) - len(self.logprobs) if self.targets else 1)
