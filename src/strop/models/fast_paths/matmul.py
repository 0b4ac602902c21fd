"""Large fp32 matrix products on a CPU, by the faster of the two libraries that torch comes with.

`torch.mm` uses MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it, and is there about twice as fast.
The choice follows from the processor and the shapes, and never from a timing, so that every run rounds alike.
"""

import functools
from pathlib import Path

import torch
from torch import Tensor

_LEAST_MULTIPLICATIONS = 2**24
"""oneDNN generates code for each new shape, which a smaller product would not repay."""
_BLOCK_ELEMENTS = 2**20
"""oneDNN cannot write into a given tensor. Results of this size are copied there while they are still in the cache."""


@functools.cache
def prefers_onednn() -> bool:
    """Whether this is a processor on which MKL is known to be the slower library."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    description = Path("/proc/cpuinfo")
    return description.exists() and "AuthenticAMD" in description.read_text()


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for two matrices, without a gradient."""
    return _by_onednn(left, right) if _takes_onednn(left, right) else torch.mm(left, right)


def matmul_into(output: Tensor, left: Tensor, right: Tensor, accumulate: bool = False) -> Tensor:
    """Write `left @ right` to `output`, or with `accumulate` add it, and return `output`."""
    if not _takes_onednn(left, right):
        return output.addmm_(left, right) if accumulate else torch.mm(left, right, out=output)
    write = Tensor.add_ if accumulate else Tensor.copy_
    rows, columns = output.shape
    if rows >= columns:
        step = max(_BLOCK_ELEMENTS // columns, 1)
        for block, left_block in zip(output.split(step), left.split(step), strict=True):
            write(block, _by_onednn(left_block, right))
    else:
        step = max(_BLOCK_ELEMENTS // rows, 1)
        for block, right_block in zip(output.split(step, 1), right.split(step, 1), strict=True):
            write(block, _by_onednn(left, right_block))
    return output


def _takes_onednn(left: Tensor, right: Tensor) -> bool:
    is_large = len(left) * right.numel() >= _LEAST_MULTIPLICATIONS
    return is_large and left.is_cpu and left.dtype == right.dtype == torch.float32 and prefers_onednn()


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    if not (right.is_contiguous() or right.T.is_contiguous()):  # oneDNN has only a very slow kernel for other layouts
        right = right.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(left.detach(), right.detach().T, None, "none", [], "")
    return product
