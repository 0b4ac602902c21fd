"""The interface of tree attention, and its registration with transformers.

The tokens of a forward pass are the rows of one flat sequence. Each attends to its own ancestors only, and its position
and sliding window follow its depth in the tree.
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
"""The `attn_implementation` under which tree attention is registered."""

Compiled = Literal["no", "per_shape", "any_shape"]
Indices = NDArray[np.int64]
States = dict[int, dict[int, Any]]
"""The recurrent states of linear-attention layers after a token: by the token's entry in a path, then by layer."""


@dataclass(frozen=True)
class Branch:
    """Consecutive rows of a forward pass, each of which is the child of the one before it in the tree.

    A prompt of 3 tokens with two replies of 2 tokens makes the paths [0, 1, 2, 3, 4] with 5 rows, and [0, 1, 2, 5, 6]
    with 2 rows.
    """

    path: Indices
    """Where the keys are, from the root to the last row: KV cache slots in sampling, and rows in training."""
    rows: int
    """How many tokens at the end of the path this pass computes."""
    ids: Sequence[int] = ()
    """The token ids from the root on. They may go on past the last row."""


def depths(branches: Sequence[Branch]) -> Indices:
    """Return each row's depth in the tree, which is its position."""
    return np.concatenate([np.arange(len(branch.path) - branch.rows, len(branch.path)) for branch in branches])


def common_length(first: Indices, second: Indices) -> int:
    """Return the length of the longest common prefix."""
    length = min(len(first), len(second))
    differ = np.flatnonzero(first[:length] != second[:length])
    return int(differ[0]) if len(differ) else length


@cache
def cache_argument(forward: Callable[..., Any]) -> str:
    """Return the name of `forward`'s cache argument, which differs between models and versions of transformers."""
    names = inspect.signature(forward).parameters
    return next((name for name in ("cache", "cache_params") if name in names), "past_key_values")


Attend = Callable[..., Tensor]
"""One layer's attention. It takes query, key and value, each [rows, heads, head size], a sliding window or None, and a
scale. Layers that have them also pass a `cap` for the scores, and `sinks`: for each head, the score of a key that has
no value."""


class Layout(Protocol):
    """How the rows of one forward pass attend to one another and to the KV cache."""

    positions: Tensor
    """Each row's position."""
    compiled: Compiled
    """How the layers around this attention can be compiled."""

    def at(self, layer: int) -> Attend:
        """Return the attention function for the decoder layer with this number."""
        ...


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    """The function that transformers' layers call. It hands their heads to the layout's `attend`."""
    optional = {"cap": options.get("softcap"), "sinks": options.get("s_aux")}
    extras = {name: tensor for name, tensor in optional.items() if tensor is not None}
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return attend(query, key, value, options.get("sliding_window"), scale, **extras)[None], None


AttentionInterface.register(NAME, _attention)
