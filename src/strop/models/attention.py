"""Attention over a tree of tokens, for the sampler and the learner alike.

Tokens sit in one flat row. Each attends to its own ancestors only, and positions and windows follow its depth.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface

from strop.errors import InputError

NAME = "strop_tree"

Indices = NDArray[np.int64]
Store = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes a layer's number and its new keys and values, and returns all that paths may point to."""

_MAX_ROWS = 512
# What a block costs beside its products, in query-key pairs: fetching one key, and the call itself.
_FETCH_COST = 4
_CALL_COST = {"cpu": 2_000, "cuda": 500_000}


@dataclass(frozen=True)
class Branch:
    """Consecutive rows of a pass that follow one another in the tree."""

    path: Indices
    """Where the keys of the tokens from the root to the last row are."""
    rows: int


@dataclass
class _Block:
    """Neighbouring branches that share enough ancestors to be worth one masked product."""

    branches: list[Branch]
    keys: Indices
    rows: int
    tensors: dict[int | None, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def visible(self, window: int | None) -> NDArray[np.bool_]:
        parts = []
        for branch in self.branches:
            length = len(branch.path)
            key_depth = np.full(len(self.keys), length, dtype=np.int32)
            key_depth[np.searchsorted(self.keys, branch.path)] = np.arange(length)
            back = np.arange(length - branch.rows, length, dtype=np.int32)[:, None] - key_depth
            parts.append((back >= 0) & (back < (window or length)))
        return np.concatenate(parts)

    def keys_and_mask(self, window: int | None, heads_per_key: int, like: Tensor) -> tuple[Tensor, Tensor]:
        if window not in self.tensors:  # made once, for all layers
            visible = torch.from_numpy(self.visible(window)).to(like.device).repeat_interleave(heads_per_key, 0)
            mask = like.new_full(visible.shape, -torch.inf).masked_fill_(visible, 0)
            self.tensors[window] = torch.from_numpy(self.keys).to(like.device), mask
        return self.tensors[window]


class Tree:
    """The shape of one forward pass. Without a store, paths point to the rows of the pass itself."""

    def __init__(self, branches: Sequence[Branch], device: torch.device, store: Store | None = None) -> None:
        self.store = store
        self.depths = np.concatenate([np.arange(len(each.path) - each.rows, len(each.path)) for each in branches])
        self.blocks: list[_Block] = []
        call_cost = _CALL_COST.get(device.type, _CALL_COST["cuda"])
        for branch in _cut(branches):
            if self.blocks and (block := self.blocks[-1]).rows + branch.rows <= _MAX_ROWS:
                new = branch.path[~np.isin(branch.path, block.keys, kind="table")]
                apart = _cost(block.rows, len(block.keys)) + _cost(branch.rows, len(branch.path)) + call_cost
                if _cost(block.rows + branch.rows, len(block.keys) + len(new)) <= apart:
                    block.branches.append(branch)
                    block.keys = np.sort(np.concatenate([block.keys, new]))
                    block.rows += branch.rows
                    continue
            self.blocks.append(_Block([branch], np.sort(branch.path), branch.rows))


def _cost(rows: int, keys: int) -> int:
    return (rows + _FETCH_COST) * keys


def _cut(branches: Sequence[Branch]) -> Iterator[Branch]:
    """Short pieces skip most of the keys that lie ahead of them, and keep masks small."""
    for branch in branches:
        length = len(branch.path)
        for start in range(length - branch.rows, length, _MAX_ROWS):
            end = min(start + _MAX_ROWS, length)
            yield Branch(branch.path[:end], end - start)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, tree: Tree, **options: Any
) -> tuple[Tensor, None]:
    for name, feature in (("softcap", "capped attention logits"), ("s_aux", "attention sinks")):
        if options.get(name) is not None:
            raise InputError(f"model: {type(module).__name__} uses {feature}, which strop does not support")
    key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)
    if tree.store:
        key, value = tree.store(module.layer_idx, key, value)
    _, heads, rows, _ = query.shape
    key_heads = key.shape[1]
    group = heads // key_heads
    # The heads that share a key become extra rows, so that it is read once for all of them.
    folded = query.unflatten(1, (key_heads, group)).transpose(2, 3).flatten(2, 3)
    outputs = []
    for block, queries in zip(tree.blocks, folded.split([each.rows * group for each in tree.blocks], 2), strict=True):
        where, mask = block.keys_and_mask(options.get("sliding_window"), group, query)
        keys, values = (each.index_select(0, where).transpose(0, 1)[None] for each in (key, value))
        attention = torch.nn.functional.scaled_dot_product_attention
        outputs.append(attention(queries, keys, values, mask, scale=options.get("scaling")))
    return torch.cat(outputs, 2).unflatten(2, (rows, group)).transpose(1, 2).flatten(2, 3), None


AttentionInterface.register(NAME, _attend)
