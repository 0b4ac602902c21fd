"""What the kinds of tree attention have in common, and how transformers' models call them.

Tokens sit in one flat row. Each attends to its own ancestors only, and positions and windows follow its depth.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface

NAME = "strop_tree"

Compiled = Literal["no", "per_shape", "any_shape"]
Indices = NDArray[np.int64]
States = dict[int, dict[int, Any]]
"""What recurrent layers carry past a token: by the token's place in paths, and by layer."""


@dataclass(frozen=True)
class Branch:
    """Consecutive rows of a pass that follow one another in the tree."""

    path: Indices
    """Where the keys of the tokens from the root to the last row are."""
    rows: int
    ids: Sequence[int] = ()
    """From the root on. They may go on past the last row."""


def depths(branches: Sequence[Branch]) -> Indices:
    return np.concatenate([np.arange(len(each.path) - each.rows, len(each.path)) for each in branches])


def common_length(first: Indices, second: Indices) -> int:
    length = min(len(first), len(second))
    differ = np.flatnonzero(first[:length] != second[:length])
    return int(differ[0]) if len(differ) else length


@cache
def cache_argument(forward: Callable[..., Any]) -> str:
    """Its name differs between models, and between versions of transformers."""
    names = inspect.signature(forward).parameters
    return next((name for name in ("cache", "cache_params") if name in names), "past_key_values")


Attend = Callable[..., Tensor]
"""Takes query, key and value, each (rows, heads, head size), a window or None, and a scale. Layers that have them also
give a `cap` for the scores, and `sinks`: for each head, the score of a key that has no value."""


class Layout(Protocol):
    """The shape of one forward pass."""

    positions: Tensor
    compiled: Compiled
    """How the layers around this attention can be compiled."""

    def at(self, layer: int) -> Attend: ...


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    named = {"cap": options.get("softcap"), "sinks": options.get("s_aux")}
    more = {name: each for name, each in named.items() if each is not None}
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    return attend(query, key, value, options.get("sliding_window"), scale, **more)[None], None


AttentionInterface.register(NAME, _attention)
