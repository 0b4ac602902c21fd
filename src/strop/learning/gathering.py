"""Whole tensors from what the ranks hold of them, a bucket at a time. It is a collective.

Each rank fills in the elements that it has and leaves the others `ABSENT`, and the largest of each is taken. So it does
not matter how a tensor is cut, or how many ranks have the same part.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.distributed as dist
from torch import Tensor

from strop.models.hardware import synchronize
from strop.weight_sync.buckets import Bucket, Manifest

ABSENT = -torch.inf

Held = Callable[[str], tuple[int, Tensor]]
"""From a tensor's name to a run of its flattened elements that has all of this rank's, and the place of the first."""


@dataclass(frozen=True)
class Gathering:
    shapes: Mapping[str, torch.Size]
    device: torch.device
    bucket_bytes: int
    group: dist.ProcessGroup | None
    """Ranks that have all of it between them. By default all."""

    def in_buckets(self, names: list[str], held: Held, dtype: torch.dtype, on_all: bool) -> Iterator[Bucket]:
        """They are right on the first rank, or `on_all`."""
        held = lru_cache(1)(held)
        for bucket in self.manifest(names, dtype).empty_buckets(self.device):
            bucket.values.fill_(ABSENT)
            for piece in bucket.pieces:
                first, own = held(piece.name)
                start, end = max(piece.start, first), min(piece.end, first + len(own))
                if start < end:
                    bucket.view(piece)[start - piece.start : end - piece.start] = own[start - first : end - first]
            if on_all:
                dist.all_reduce(bucket.values, dist.ReduceOp.MAX, self.group)
            else:
                dist.reduce(bucket.values, op=dist.ReduceOp.MAX, group=self.group, group_dst=0)
            yield bucket

    def whole(self, names: list[str], held: Held, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """In the first rank's main memory. The others get empty tensors."""
        is_first = not dist.get_rank()
        for bucket in self.in_buckets(names, held, dtype, on_all=False):
            synchronize(self.device)  # or the others would queue buckets ahead of a slow disk, until NCCL times out
            for piece in bucket.pieces:
                if not piece.start:
                    whole = torch.empty(self.shapes[piece.name] if is_first else 0, dtype=dtype)
                if is_first:
                    whole.view(-1)[piece.start : piece.end] = bucket.view(piece)
                if piece.end == self.shapes[piece.name].numel():
                    yield piece.name, whole

    def manifest(self, names: list[str], dtype: torch.dtype) -> Manifest:
        return Manifest([(name, self.shapes[name].numel()) for name in names], dtype, self.bucket_bytes)


def write_on_first_rank(
    tensors: Iterable[tuple[str, Tensor]], write: Callable[[Iterable[tuple[str, Tensor]]], None]
) -> None:
    """Have rank 0 write the tensors that all ranks are gathering."""
    try:
        if not dist.get_rank():
            write(tensors)
    finally:  # also after a full disk, since the others are gathering with us
        for _ in tensors:
            pass
