"""Tree attention for training on a GPU, with FlexAttention.

The rows must be in depth-first order. A query then sees a key exactly if `key <= query < subtree_end[key]`.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from strop.models.attention.layout import Attend, Branch, Compiled, depths
from strop.models.fast_paths.compiling import compiled

TILE = 128


def padded_length(tokens: int, budget: int) -> int:
    """Few distinct lengths, since each is compiled: quarters of the budget, and past it four in every doubling."""
    step = budget / 4 if tokens <= budget else 2 ** (tokens - 1).bit_length() / 8
    step = int(-(-step // TILE)) * TILE
    return -(-tokens // step) * step


class Flex:
    compiled: Compiled = "per_shape"

    def __init__(self, branches: Sequence[Branch], length: int, windows: set[int | None], device: torch.device) -> None:
        """Rows are added up to `length`. Each is a root of its own."""
        subtree_end, row = np.arange(1, length + 1), 0
        for branch in branches:
            row += branch.rows
            subtree_end[branch.path] = row
        self.positions = torch.from_numpy(np.pad(depths(branches), (0, length - row))).to(device)
        ends = torch.from_numpy(subtree_end).to(device)
        self.masks = {window: _block_mask(ends, self.positions, window) for window in windows}

    def at(self, layer: int) -> Attend:
        return self._attend

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float) -> Tensor:
        return attend(query, key, value, self.masks[window], scale)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float) -> Tensor:
    """FlexAttention needs the compiler. Where the layer around it is not compiled, it is a program of its own."""
    if torch.compiler.is_compiling():
        return _flex(query, key, value, mask, scale)
    query, key, value = (each.contiguous() for each in (query, key, value))
    output: Tensor = compiled(_flex, "FlexAttention", any_shape=False)(query, key, value, mask, scale)
    return output


def _flex(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float) -> Tensor:
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    output = flex_attention(query, key, value, block_mask=mask, scale=scale, enable_gqa=True)
    assert isinstance(output, Tensor)
    return output[0].transpose(0, 1)


def _block_mask(ends: Tensor, depth: Tensor, window: int | None) -> BlockMask:
    """Worked out from each tile's extremes: the pairs of a long episode would be too many to look at."""

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        ancestor = (key <= query) & (query < ends[key])
        return ancestor & (depth[query] - depth[key] < window) if window else ancestor

    key_start = torch.arange(0, len(ends), TILE, device=ends.device)
    query_start = key_start[:, None]
    first_end, last_end = ends.view(-1, TILE).aminmax(dim=1)
    some = (key_start <= query_start) & (query_start < last_end)
    every = (key_start < query_start) & (query_start + TILE <= first_end)
    if window:
        shallowest, deepest = depth.view(-1, TILE).aminmax(dim=1)
        some &= shallowest[:, None] - deepest < window
        every &= deepest[:, None] - shallowest < window
    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), TILE, sees)


def listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix of tiles as FlexAttention takes it: how many each row has, and which."""
    tiles = tiles.int()[None, None]
    return tiles.sum(-1).int(), tiles.argsort(dim=-1, descending=True, stable=True).int()
