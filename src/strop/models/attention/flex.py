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
"""The side of a block in FlexAttention's block mask, in tokens."""


def padded_length(tokens: int, budget: int) -> int:
    """Return the length to which a pass is padded. There are few lengths, since each is compiled.

    They are the quarters of the token budget, and beyond the budget four lengths in every doubling.
    """
    step = budget / 4 if tokens <= budget else 2 ** (tokens - 1).bit_length() / 8
    step = int(-(-step // TILE)) * TILE
    return -(-tokens // step) * step


class FlexLayout:
    """The layout for training on a GPU: one FlexAttention block mask for each sliding window."""

    compiled: Compiled = "per_shape"

    def __init__(self, branches: Sequence[Branch], length: int, windows: set[int | None], device: torch.device) -> None:
        """The pass is padded to `length` rows. Each padding row is a root of its own."""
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
    """Run FlexAttention, which needs the compiler. If the layer around it is not compiled, it is compiled alone."""
    if torch.compiler.is_compiling():
        return _flex(query, key, value, mask, scale)
    query, key, value = (tensor.contiguous() for tensor in (query, key, value))
    output: Tensor = compiled(_flex, "FlexAttention", any_shape=False)(query, key, value, mask, scale)
    return output


def _flex(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float) -> Tensor:
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output = flex_attention(query, key, value, block_mask=mask, scale=scale, enable_gqa=True)
    assert isinstance(output, Tensor)
    return output[0].transpose(0, 1)


def _block_mask(ends: Tensor, depth: Tensor, window: int | None) -> BlockMask:
    """Build the block mask from each tile's extremes, since a long episode has too many pairs to look at."""

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        ancestor = (key <= query) & (query < ends[key])
        return ancestor & (depth[query] - depth[key] < window) if window else ancestor

    key_start = torch.arange(0, len(ends), TILE, device=ends.device)
    query_start = key_start[:, None]
    first_end, last_end = ends.view(-1, TILE).aminmax(dim=1)
    any_visible = (key_start <= query_start) & (query_start < last_end)
    all_visible = (key_start < query_start) & (query_start + TILE <= first_end)
    if window:
        shallowest, deepest = depth.view(-1, TILE).aminmax(dim=1)
        any_visible &= shallowest[:, None] - deepest < window
        all_visible &= deepest[:, None] - shallowest < window
    return BlockMask.from_kv_blocks(*listed(any_visible & ~all_visible), *listed(all_visible), TILE, sees)


def listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Convert a boolean matrix of tiles to FlexAttention's form: how many tiles each row has, and which."""
    tiles = tiles.int()[None, None]
    return tiles.sum(-1).int(), tiles.argsort(dim=-1, descending=True, stable=True).int()
