"""A slab allocator for CPU tensors that live long and die together, such as a pass's activations.

On the heap they would lie between short-lived ones, whose gaps glibc cannot fill with aligned blocks of the same size.
That doubles a pass's memory. And new memory costs a page fault for every 4 KB, so slabs are used again.
"""

import math
import mmap
import weakref

import numpy as np
import torch
from torch import Tensor

_SLAB_BYTES = 64 * 2**20
_SMALL_BYTES = 2**17
_ALIGNMENT = 64
_MAX_IDLE_BYTES = 1280 * 2**20

_idle: list[mmap.mmap] = []


class Slabs:
    """Hands out pieces of one slab after another. A slab is idle once the last of its tensors has gone."""

    def __init__(self) -> None:
        self._slab, self._used = np.empty(0, dtype=np.uint8), 0

    def empty(self, *shape: int) -> Tensor:
        """Return an uninitialised fp32 tensor. Small ones come from the ordinary heap."""
        size = 4 * math.prod(shape)
        if size < _SMALL_BYTES:
            return torch.empty(shape)
        if size > _SLAB_BYTES // 2:  # it would leave too much of a shared one unused
            slab, start = _take(-(-size // _SLAB_BYTES) * _SLAB_BYTES), 0
        else:
            if self._used + size > len(self._slab):
                self._slab, self._used = _take(_SLAB_BYTES), 0
            slab, start = self._slab, self._used
            self._used += size + -size % _ALIGNMENT
        piece = torch.frombuffer(slab, dtype=torch.float32, count=size // 4, offset=start)
        return piece.resize_(shape)  # not a view, which autograd would not let a model change in place


def _take(size: int) -> np.ndarray:
    """Return an idle slab of this size, or else a new one. It becomes idle when nothing refers to it."""
    memory = next((idle for idle in reversed(_idle) if len(idle) == size), None)
    if memory:
        _idle.remove(memory)
    else:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    slab = np.frombuffer(memory, dtype=np.uint8)
    weakref.finalize(slab, _idle.append, memory)
    return slab


def free_idle_slabs() -> None:
    """Give idle slabs back to the system, except for about as many as a small model's step needs.

    Getting those again would take much of such a step's time.
    """
    while sum(map(len, _idle)) > _MAX_IDLE_BYTES:
        _idle.pop(0)
