"""Main memory for tensors that live long and die together, such as a pass's activations or a step's gradients.

On the heap they would lie between short-lived ones, whose gaps glibc cannot fill with aligned blocks of the same size.
That doubles a pass's memory. Slabs also come in huge pages, which are quicker to get.
"""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_SLAB_BYTES = 64 * 2**20
_SMALL_BYTES = 2**17
_ALIGNMENT = 64


class Slabs:
    """Hands out pieces of one slab after another. A slab goes back to the system with the last of its tensors."""

    def __init__(self) -> None:
        self._slab: mmap.mmap | None = None
        self._used = 0

    def empty(self, *shape: int) -> Tensor:
        """In fp32."""
        if (size := 4 * math.prod(shape)) < _SMALL_BYTES:
            return torch.empty(shape)
        if self._slab is None or self._used + size > len(self._slab):
            self._slab, self._used = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE), 0
            with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every one
                self._slab.madvise(mmap.MADV_HUGEPAGE)
        start, self._used = self._used, self._used + size + -size % _ALIGNMENT
        piece = torch.frombuffer(self._slab, dtype=torch.float32, count=size // 4, offset=start)
        return piece.resize_(shape)  # not a view, which autograd would not let a model change in place

    def close(self) -> None:
        """Lets go of the slab that it is filling."""
        self._slab = None
