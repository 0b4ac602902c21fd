"""Decoding on a CPU with the two kernels of `cpu_kernels.c`, which this machine's C compiler builds as a run starts.

A decode step has few rows, so it takes as long as it needs to read the weights and the KV cache. PyTorch's products
rearrange the weights first, and its attention needs the keys copied together. These read each where it lies.
"""

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

MAX_ROWS = 64
"""The most input rows for which `product` is used. With more, BLAS is as fast."""
LEAST_OUTPUTS = 8
"""`product` needs a weight matrix with at least this many rows."""
HEAD_SIZE_STEP = 16
"""`attend` needs a head size that is a multiple of this."""

_MOST_GROUP = 32
_FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")


def has_compiler() -> bool:
    """Return whether the kernels can be built here."""
    return sys.platform == "linux" and bool(shutil.which(_compiler()[0]))


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T`, for a contiguous weight."""
    inputs = inputs.contiguous()
    height, width = weight.shape
    rows = inputs.numel() // width
    outputs = inputs.new_empty(*inputs.shape[:-1], height)
    transposed = inputs.new_empty((rows + _MOST_GROUP) * width)
    _call("product", (inputs, weight, outputs, transposed), rows, width, height)
    return outputs


def attend(
    query: Tensor, keys: Tensor, values: Tensor, slots: Tensor, starts: Tensor, ends: Tensor, longest: int
) -> Tensor:
    """Attend from each row of the scaled `query` to the KV cache's `slots[start:end]`, at most `longest` of them."""
    query, keys, values = query.contiguous(), keys.contiguous(), values.contiguous()
    rows, heads, size = query.shape
    outputs = torch.empty_like(query)
    scores = query.new_empty(rows, heads, longest)
    tensors = query, keys, values, outputs, scores, slots, starts, ends
    _call("attend", tensors, rows, heads, keys.shape[1], size, longest)
    return outputs


def _call(name: str, tensors: tuple[Tensor, ...], *sizes: int) -> None:
    getattr(_library(), name)(*(tensor.data_ptr() for tensor in tensors), *sizes, torch.get_num_threads())


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


@functools.cache
def _library() -> Any:
    """Build and load the kernels. That takes under a second and suits only this processor, so no file is kept."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), Path(folder, "kernels.so")
        done = subprocess.run([*_compiler(), *_FLAGS, source, "-o", built, "-lm"], capture_output=True, text=True)
        if done.returncode:
            raise OSError(f"the C compiler failed: {done.stderr}")
        library = ctypes.CDLL(str(built))
    library.product.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int64] * 4
    library.attend.argtypes = [ctypes.c_void_p] * 8 + [ctypes.c_int64] * 6
    return library
