"""What the kinds of tree attention have in common, and how transformers' models call them.

Tokens sit in one flat row. Each attends to its own ancestors only, and positions and windows follow its depth.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface

from strop.errors import InputError

NAME = "strop_tree"

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Branch:
    """Consecutive rows of a pass that follow one another in the tree."""

    path: Indices
    """Where the keys of the tokens from the root to the last row are."""
    rows: int


def depths(branches: Sequence[Branch]) -> Indices:
    return np.concatenate([np.arange(len(each.path) - each.rows, len(each.path)) for each in branches])


def common_length(first: Indices, second: Indices) -> int:
    length = min(len(first), len(second))
    differ = np.flatnonzero(first[:length] != second[:length])
    return int(differ[0]) if len(differ) else length


class Attend(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float) -> Tensor:
        """Each tensor is (rows, heads, head size)."""
        ...


class Layout(Protocol):
    """The shape of one forward pass."""

    positions: Tensor
    compiled: Literal["no", "per_shape", "any_shape"]
    """How the layers around this attention are compiled."""

    def at(self, layer: int) -> Attend: ...


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    for name, feature in (("softcap", "capped attention logits"), ("s_aux", "attention sinks")):
        if options.get(name) is not None:
            raise InputError(f"model: {type(module).__name__} uses {feature}, which strop does not support")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    return attend(query, key, value, options.get("sliding_window"), scale)[None], None


AttentionInterface.register(NAME, _attention)
