"""The recipe's `model`."""

from typing import ClassVar, Literal

from pydantic import Field, PositiveInt

from strop.settings import PathOrHubId, Settings


class LoraSettings(Settings):
    rank: PositiveInt = 16
    alpha: PositiveInt = 32
    targets: list[str] | None = Field(default=None, min_length=1)
    """Names of linear layers, such as `q_proj`. By default all of them but the output head."""


class ModelSettings(Settings):
    short_form: ClassVar[str] = "path"

    path: PathOrHubId = Field(min_length=1)
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    kernels: Literal["auto", "plain"] = "auto"
    lora: LoraSettings | None = None
