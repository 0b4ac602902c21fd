"""Prefill on a GPU: FlexAttention straight over the KV cache, for any mix of prompts and tool results.

When branches are sorted by their paths, those that go through a slot are neighbours. So a row sees a slot exactly if
its branch lies between that slot's first branch and its last, and the slot is no deeper than the row. Only the tiles
that hold such a slot are read, and they are few because each page of the cache is one tile.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from strop.models.attention import flex
from strop.models.attention.blocks import Store
from strop.models.attention.layout import Attend, Branch, Compiled, common_length, depths


class PagedPrefillLayout:
    """The layout for prefill on a GPU, in which only attention is compiled.

    The queries are always padded to `length` rows, so that attention has one shape. Padding rows read no tile.
    """

    compiled: Compiled = "no"

    def __init__(self, branches: Sequence[Branch], length: int, device: torch.device, store: Store) -> None:
        self._branches, self._store, self._length = branches, store, -(-length // flex.TILE) * flex.TILE
        self.positions = torch.from_numpy(depths(branches)).to(device)
        self._masks: dict[int | None, BlockMask] = {}

    def at(self, layer: int) -> Attend:
        return partial(self._attend, layer)

    def _attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float
    ) -> Tensor:
        keys, values = self._store(layer, key, value)
        if window not in self._masks:
            self._masks[window] = self.block_mask(len(keys), window)
        padded = query.new_zeros(self._length, *query.shape[1:])
        padded[: len(query)] = query
        return flex.attend(padded, keys, values, self._masks[window], scale)[: len(query)]

    def block_mask(self, slots: int, window: int | None) -> BlockMask:
        """Return the mask from the pass's rows to a KV cache with this many slots."""
        device = self.positions.device
        order = sorted(range(len(self._branches)), key=lambda number: self._branches[number].path.tobytes())
        rank_of_row = np.repeat(np.argsort(order), [branch.rows for branch in self._branches])
        padding = 0, self._length - len(rank_of_row)
        rank = torch.from_numpy(np.pad(rank_of_row, padding, constant_values=-1)).to(device)
        depth = torch.nn.functional.pad(self.positions, padding)
        used, slot_info = self._slots([self._branches[number].path for number in order])
        first, last, slot_depth = (torch.zeros(slots, dtype=torch.int32, device=device) for _ in range(3))
        last -= 1  # a slot that is not used lies on no branch
        for table, values in zip((first, last, slot_depth), slot_info, strict=True):
            table[used] = values

        def sees(batch: Tensor, head: Tensor, row: Tensor, slot: Tensor) -> Tensor:
            distance = depth[row] - slot_depth[slot]
            ancestor = (first[slot] <= rank[row]) & (rank[row] <= last[slot]) & (distance >= 0)
            return ancestor & (distance < window) if window else ancestor

        tiles = flex.listed(torch.from_numpy(self._tiles(slots, window)).to(device))
        sizes = self._length, slots
        return BlockMask.from_kv_blocks(*tiles, None, None, flex.TILE, sees, sizes, compute_q_blocks=False)

    def _slots(self, paths: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        """Return each slot of the sorted paths once, and for each its first branch, its last, and its depth."""
        total = sum(map(len, paths))
        slots, slot_info = np.empty(total, dtype=np.int64), np.empty((3, total), dtype=np.int32)
        places, previous_path, count = np.arange(0), np.arange(0), 0
        for rank, path in enumerate(paths):
            shared = common_length(previous_path, path)
            new = slice(count, count + len(path) - shared)
            slots[new] = path[shared:]
            slot_info[0, new] = rank
            slot_info[2, new] = np.arange(shared, len(path))
            places = np.concatenate([places[:shared], np.arange(new.start, new.stop)])
            slot_info[1, places] = rank
            previous_path = path
            count = new.stop
        device = self.positions.device
        return torch.from_numpy(slots[:count]).to(device), torch.from_numpy(slot_info[:, :count]).to(device)

    def _tiles(self, slots: int, window: int | None) -> np.ndarray:
        """Return, for each tile of rows, the tiles of slots in which one of those rows sees a key."""
        tiles, start = np.zeros((self._length // flex.TILE, -(-slots // flex.TILE)), dtype=bool), 0
        for branch in self._branches:
            end, tile_of = start + branch.rows, branch.path // flex.TILE
            shift = len(branch.path) - end  # from a row to its depth
            for tile in range(start // flex.TILE, -(-end // flex.TILE)):
                low, high = max(start, tile * flex.TILE), min(end, (tile + 1) * flex.TILE)
                shallowest = max(low + shift - window + 1, 0) if window else 0
                tiles[tile, tile_of[shallowest : high + shift]] = True
            start = end
        return tiles
