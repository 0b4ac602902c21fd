"""Prefill on a GPU: FlexAttention straight over the KV cache, for any mix of prompts and tool results.

Sorted by their paths, the branches that go through a slot are neighbours. So a row sees a slot exactly if its branch
lies between that slot's first and last, and the slot is no deeper. Only the tiles that hold such a slot are read, and
pages keep those few.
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


class PagedPrefill:
    """Attention alone is compiled. It always gets `length` rows, so that it has one shape; padding reads no tile."""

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
        device = self.positions.device
        order = sorted(range(len(self._branches)), key=lambda number: self._branches[number].path.tobytes())
        rank_of_row = np.repeat(np.argsort(order), [branch.rows for branch in self._branches])
        padding = 0, self._length - len(rank_of_row)
        rank = torch.from_numpy(np.pad(rank_of_row, padding, constant_values=-1)).to(device)
        depth = torch.nn.functional.pad(self.positions, padding)
        used, known = self._slots([self._branches[number].path for number in order])
        first, last, slot_depth = (torch.zeros(slots, dtype=torch.int32, device=device) for _ in range(3))
        last -= 1  # a slot that is not used lies on no branch
        for table, values in zip((first, last, slot_depth), known, strict=True):
            table[used] = values

        def sees(batch: Tensor, head: Tensor, row: Tensor, slot: Tensor) -> Tensor:
            back = depth[row] - slot_depth[slot]
            ancestor = (first[slot] <= rank[row]) & (rank[row] <= last[slot]) & (back >= 0)
            return ancestor & (back < window) if window else ancestor

        tiles = flex.listed(torch.from_numpy(self._tiles(slots, window)).to(device))
        sizes = self._length, slots
        return BlockMask.from_kv_blocks(*tiles, None, None, flex.TILE, sees, sizes, compute_q_blocks=False)

    def _slots(self, paths: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        """Each slot of the sorted paths once, and for each: its first branch, its last, and its depth."""
        total = sum(map(len, paths))
        slots, known = np.empty(total, dtype=np.int64), np.empty((3, total), dtype=np.int32)
        places, before, count = np.arange(0), np.arange(0), 0
        for rank, path in enumerate(paths):
            shared = common_length(before, path)
            new = slice(count, count + len(path) - shared)
            slots[new], known[0, new], known[2, new] = path[shared:], rank, np.arange(shared, len(path))
            places = np.concatenate([places[:shared], np.arange(new.start, new.stop)])
            known[1, places], before, count = rank, path, new.stop
        device = self.positions.device
        return torch.from_numpy(slots[:count]).to(device), torch.from_numpy(known[:, :count]).to(device)

    def _tiles(self, slots: int, window: int | None) -> np.ndarray:
        """For each tile of rows, the tiles of slots in which one of them sees something."""
        tiles, start = np.zeros((self._length // flex.TILE, -(-slots // flex.TILE)), dtype=bool), 0
        for branch in self._branches:
            end, tile_of = start + branch.rows, branch.path // flex.TILE
            shift = len(branch.path) - end  # from a row to its depth
            for tile in range(start // flex.TILE, -(-end // flex.TILE)):
                low, high = max(start, tile * flex.TILE), min(end, (tile + 1) * flex.TILE)
                tiles[tile, tile_of[max(low + shift - window + 1, 0) if window else 0 : high + shift]] = True
            start = end
        return tiles
