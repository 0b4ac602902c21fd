"""Named tensors as a sequence of flat buckets of a fixed size, so that moving a model takes little spare memory."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """Elements `start` to `end` of the flattened tensor `name`, which begin at `offset` in their bucket."""

    name: str
    start: int
    end: int
    offset: int


@dataclass(frozen=True)
class Bucket:
    """One flat tensor, and the pieces of named tensors that lie end to end in it."""

    values: Tensor
    pieces: Sequence[Piece]

    def view(self, piece: Piece) -> Tensor:
        """Return the part of `values` that holds this piece."""
        return self.values[piece.offset : piece.offset + piece.end - piece.start]

    @torch.no_grad()
    def copy_from(self, tensors: Mapping[str, Tensor]) -> None:
        """Fill the bucket from whole tensors."""
        for piece in self.pieces:
            self.view(piece).copy_(tensors[piece.name].view(-1)[piece.start : piece.end])

    @torch.no_grad()
    def copy_into(self, tensors: Mapping[str, Tensor]) -> None:
        """Overwrite the parts of these tensors that the bucket holds."""
        for piece in self.pieces:
            tensors[piece.name].view(-1)[piece.start : piece.end].copy_(self.view(piece))


@dataclass(frozen=True)
class Manifest:
    """What is about to be sent. Sender and receiver both work out the buckets' layout from it."""

    sizes: Sequence[tuple[str, int]]
    """Each tensor's name and number of elements, in order."""
    dtype: torch.dtype
    bucket_bytes: int

    def empty_buckets(self, device: torch.device) -> Iterator[Bucket]:
        """Yield each bucket, not yet filled. Small tensors share one, and a large tensor is split over several."""
        capacity = self.bucket_bytes // self.dtype.itemsize
        pieces: list[Piece] = []
        used = 0
        for name, size in self.sizes:
            start = 0
            while start < size:
                end = min(size, start + capacity - used)
                pieces.append(Piece(name, start, end, used))
                used += end - start
                start = end
                if used == capacity:
                    yield Bucket(torch.empty(used, dtype=self.dtype, device=device), pieces)
                    pieces, used = [], 0
        if pieces:
            yield Bucket(torch.empty(used, dtype=self.dtype, device=device), pieces)
