"""The device: choosing it, the thread that drives it, and measuring its speed and its memory."""

import ctypes
import functools
import resource
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from strop.errors import InputError
from strop.models.memory.slabs import free_idle_slabs

T = TypeVar("T")

THREAD_NAME = "strop-model"


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    found, (kind, _, index) = torch.accelerator.current_accelerator(check_available=True), name.partition(":")
    count = torch.accelerator.device_count() if found and kind in ("auto", found.type) else 0
    if found and int(index or 0) < count:
        return torch.device(found.type, int(index or 0))
    if name != "auto":
        what = "GPUs" if kind == "cuda" else f"{kind} devices"
        raise InputError(f"device: torch sees {count} {what}, so {name} is not there. Use `auto`.")
    return torch.device("cpu")


def device_thread(device: torch.device) -> ThreadPoolExecutor:
    """All work on a device goes through one thread: it never overlaps, and never holds up the event loop.

    On a CPU that includes loading. Each thread that computes gets an OpenMP team of its own, and with more members
    than cores they sleep between operations, which slows every one.
    """
    return ThreadPoolExecutor(1, THREAD_NAME, *(torch.accelerator.set_device_index, (device,)) if device.index else ())


def run_on(thread: ThreadPoolExecutor, work: Callable[..., T], /, *args: Any, **named: Any) -> T:
    """Does the work on a device's thread, which this may already be, and waits for it."""
    if threading.current_thread().name.startswith(THREAD_NAME):
        return work(*args, **named)
    return thread.submit(work, *args, **named).result()


def return_freed_memory(device: torch.device) -> None:
    """Allocators keep what is freed, in pieces that the next phase's tensors may not fit and no server can use."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
        return
    free_idle_slabs()
    trim_heap()


def trim_heap() -> None:
    """Gives the system the gaps between glibc's blocks, which otherwise add up from pass to pass."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def take_peak_memory(device: torch.device) -> dict[str, int]:
    """In bytes: the most that this process has had of main memory, and of a GPU's since the last call."""
    peaks = {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)}
    if hasattr(own := torch.get_device_module(device), "max_memory_reserved"):
        peaks |= {"allocated": own.max_memory_allocated(device), "reserved": own.max_memory_reserved(device)}
        own.reset_peak_memory_stats(device)
    return peaks


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The speed of a large matrix product: the best of a few."""
    size, times = 1024 if device.type == "cpu" else 8192, []
    matrix = torch.rand(size, size, generator=torch.Generator()).to(device, dtype)
    for _ in range(5):
        synchronize(device)
        started = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)
        synchronize(device)
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
