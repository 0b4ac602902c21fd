"""The Learner seam: episodes and a loss in, new weights out. It knows no algorithm."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Protocol, TypeVar

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from strop.episodes.episode import Episode
from strop.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

    from strop.weight_sync.interface import WeightStream

T = TypeVar("T")


class LearnerSettings(Settings):
    """How the work is laid out. None of it changes the gradient."""

    short_form: ClassVar[str] = "use"

    use: str = "native"
    options: Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})] = Field(default_factory=dict)
    """The back end's own, under its own names."""
    micro_batch_tokens: PositiveInt | None = None
    """The most tree tokens in one pass. A longer sequence gets a pass to itself."""
    activation_checkpointing: bool | Literal["auto"] = "auto"
    """`auto` uses it in passes whose activations would not fit otherwise."""
    shard_ranks: PositiveInt | None = None
    """How many ranks share one copy of the weights. By default all."""
    max_context_ranks: PositiveInt = 1
    offload: bool = False
    """Keeps the optimizer's state in main memory, and on a cluster the weights and gradients too."""
    bucket_mb: PositiveFloat = 256.0


@dataclass(frozen=True)
class Batch:
    episodes: Sequence[Episode]
    columns: Mapping[str, "Tensor"] = field(default_factory=dict)
    """Each has a value for every sampled token: episode by episode, turn by turn."""
    denominators: "Tensor | None" = None
    """What each token's loss is divided by, from counts over the whole update. By default 1."""


Loss = Callable[[Mapping[str, "Tensor"]], Mapping[str, "Tensor"]]
"""From the batch's columns and the model's outputs, for any few tokens, to named values for each of them.

The one called `loss` is minimized. The outputs are `logprob` (as sampled), `raw_logprob` (untempered), `entropy`,
`collision` (the sum of squared probabilities), `raw_top_logprobs` (of the column `top_ids`), and a critic's `value`.
"""


def selected(outputs: Sequence[str], tokens: Mapping[str, "Tensor"]) -> Mapping[str, "Tensor"]:
    return {name: tokens[name] for name in outputs}


@dataclass(frozen=True)
class Output:
    values: Mapping[str, "Tensor"]
    """Aligned with the batch's columns."""
    computed_tokens: int
    flops: int
    """What the result needed: padding and recomputation do not count."""


class Learner(Protocol):
    async def forward(self, batch: Batch, outputs: Sequence[str] = ("logprob",)) -> Output: ...

    async def forward_backward(self, batch: Batch, loss: Loss) -> Output: ...

    async def step(self, learning_rate: float) -> float:
        """Applies the gradient and returns its norm before clipping. If that is not finite, nothing is applied."""
        ...

    async def release(self) -> None:
        """Returns the memory that its passes have freed to the device, where a server may need it."""
        ...

    async def peak_memory(self) -> dict[str, int]:
        """Of its fullest rank. See `hardware.take_peak_memory`."""
        ...

    async def with_weights(self, send: "Callable[[WeightStream], T]") -> list[T]:
        """Call `send` with the trained weights in each of the learner's processes. Weight sync is built on this."""
        ...

    async def save(self, folder: Path) -> None: ...

    async def load(self, folder: Path) -> None: ...
