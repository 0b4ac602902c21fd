"""The recipe's `cluster`."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from strop.settings import Settings

Role = Literal["learners", "samplers", "scorers", "agents", "tools", "rewards"]


class ClusterSettings(Settings):
    address: str | None = Field(default=None, pattern=r"^(auto|[^/]+:\d+)$")
    learners: PositiveInt = 1
    samplers: NonNegativeInt = 0
    min_samplers: PositiveInt | None = None
    colocate: bool | None = None
    """Whether learners sample too. By default, if nothing else does."""
    scorers: bool = False
    agents: NonNegativeInt = 0
    tools: NonNegativeInt = 0
    rewards: NonNegativeInt = 0
    cpus_per_worker: PositiveInt = 1
    gpus_per_sampler: PositiveInt = 1
    resources: dict[Role, dict[str, PositiveFloat]] = Field(default_factory=dict)
    release_communicators: bool = False
    max_restarts: NonNegativeInt = 3
    timeout_s: PositiveFloat = 600.0

    @property
    def colocates(self) -> bool:
        return not self.samplers if self.colocate is None else self.colocate

    @model_validator(mode="after")
    def _enough(self) -> Self:
        if (self.min_samplers or 0) > self.samplers:
            raise ValueError("`min_samplers` is more than `samplers`")
        return self
