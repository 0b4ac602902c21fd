"""The recipe's `algorithm`."""

from typing import ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from strop.settings import Settings


class AlgorithmSettings(Settings):
    short_form: ClassVar[str] = "use"

    use: Literal["grpo"] = "grpo"
    clip_low: float = Field(default=0.2, gt=0, lt=1)
    clip_high: PositiveFloat = 0.2
    kl_weight: NonNegativeFloat = 0.0
    """Of the KL divergence from the model that the run started with."""
