"""Decode attention on a CPU that reads keys and values where they are in the KV cache.

Copying each sequence's keys together would cost more than the attention itself. Instead the scores are a sparse
product, with an entry for each key that a head sees, and the output is a weighted lookup of values.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from strop.models.attention.layout import Indices


class InPlace:
    """Rows of a pass that are each the only one of their branch."""

    def __init__(self, rows: Indices, paths: Sequence[Indices]) -> None:
        self.rows, self._paths = rows, paths
        self._patterns: dict[tuple[int | None, int, torch.Size], tuple[Tensor, Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float) -> Tensor:
        """Below, each head of a row is a query of its own, and each head of a slot a key."""
        if (shape := (window, query.shape[1], key.shape)) not in self._patterns:
            self._patterns[shape] = self._pattern(window, query.shape[1], *key.shape[:2])
        pattern, query_of = self._patterns[shape]
        offsets, queries, keys = pattern.crow_indices(), query.flatten(0, 1), key.flatten(0, 1)
        scores = torch.sparse.sampled_addmm(pattern, queries, keys.T, beta=0, alpha=scale).values()
        highest = torch.segment_reduce(scores, "max", offsets=offsets)  # type: ignore[attr-defined]
        weights = scores.sub_(highest.index_select(0, query_of)).exp_()
        totals = torch.segment_reduce(weights, "sum", offsets=offsets)  # type: ignore[attr-defined]
        mixed = torch.nn.functional.embedding_bag(
            pattern.col_indices(), value.flatten(0, 1), offsets[:-1], mode="sum", per_sample_weights=weights
        )
        return mixed.div_(totals[:, None]).view(*query.shape[:2], -1)

    def _pattern(self, window: int | None, heads: int, slots: int, key_heads: int) -> tuple[Tensor, Tensor]:
        """Which keys each query sees, as a sparse matrix, and the query of each of its entries."""
        key_head_of = np.arange(heads)[:, None] // (heads // key_heads)
        seen = [np.sort(path[-window:] if window else path) for path in self._paths]
        columns = torch.from_numpy(np.concatenate([(own * key_heads + key_head_of).ravel() for own in seen]))
        counts = torch.tensor([len(own) for own in seen]).repeat_interleave(heads)
        offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            size = len(counts), slots * key_heads
            pattern = torch.sparse_csr_tensor(offsets, columns, torch.zeros(len(columns)), size, check_invariants=False)
        return pattern, torch.repeat_interleave(counts)
