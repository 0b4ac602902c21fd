"""The recipe's `model`."""

from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from strop.settings import PathOrHubId, Settings


class LoraSettings(Settings):
    rank: PositiveInt = 16
    alpha: PositiveInt = 32
    targets: list[str] | None = Field(default=None, min_length=1)
    """Names of linear layers, such as `q_proj`. By default all of them but the output head."""


class VisionSettings(Settings):
    frozen: bool = False
    """Leaves the vision tower and its connector as they are."""
    processor: dict[str, Any] = Field(default_factory=dict)
    """Options of the model's own processor, such as `max_pixels`."""


class ModelSettings(Settings):
    short_form: ClassVar[str] = "path"

    path: PathOrHubId = Field(min_length=1)
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    kernels: Literal["auto", "plain"] = "auto"
    lora: LoraSettings | None = None
    vision: VisionSettings = Field(default_factory=VisionSettings)
    router_replay: bool = True
    rope_tokens: PositiveInt | None = None
    """The length for which a rotary scaling that depends on length is fixed. By default the run's context."""
