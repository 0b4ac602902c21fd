"""Which of a model's fast paths are on. Each can be turned off alone, which costs speed and never the run."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal, TypeVar

import torch

from strop.errors import InputError, RunError, shorten

log = logging.getLogger(__name__)

T = TypeVar("T")

FastPath = Literal["paged_attention", "flex_attention", "compile", "cuda_graphs", "cpu_products", "cpu_kernels"]

ON_GPU: tuple[FastPath, ...] = ("paged_attention", "flex_attention", "compile", "cuda_graphs")
ON_CPU: tuple[FastPath, ...] = ("cpu_products", "cpu_kernels")
TITLES: dict[FastPath, str] = {
    "paged_attention": "the paged attention kernel",
    "flex_attention": "FlexAttention",
    "compile": "compiled layers",
    "cuda_graphs": "CUDA graphs",
    "cpu_products": "the CPU's packed products",
    "cpu_kernels": "the CPU's decode kernels",
}
NEEDS: dict[FastPath, FastPath] = {"cuda_graphs": "paged_attention"}
"""The paths that work only on top of another."""


class FastPaths:
    """The set of fast paths that are on. A model's sampler and its learner share one."""

    def __init__(self, on: Iterable[FastPath] = ()) -> None:
        self.on = frozenset(on)
        self.proven: set[str] = set()
        """The names of the trials that have been run."""

    def __contains__(self, path: FastPath) -> bool:
        return path in self.on

    def without(self, paths: Collection[FastPath]) -> frozenset[FastPath]:
        """Return the paths that would stay on without these, and without any that need them."""
        return frozenset(path for path in self.on if path not in paths and NEEDS.get(path) not in paths)

    def turn_off(self, causes: Mapping[FastPath, str]) -> None:
        """Turn these paths off, with one warning that gives each one's cause."""
        kept = self.without(causes)
        lost = [title for path, title in TITLES.items() if path in self.on - kept]
        if lost:
            reasons = "".join(f"\n  {TITLES[path]}: {cause}" for path, cause in causes.items())
            advice = "The results are the same, and slower. `strop doctor` has the cures."
            log.warning("The run goes on without %s. %s%s", " and ".join(lost), advice, reasons)
        self.on = kept

    def attempt(self, work: Callable[[], T], start_over: Callable[[], None], uses: Sequence[FastPath]) -> T:
        """Call `work`. If it raises, find which of the paths that it `uses` is at fault, and turn that off.

        A trial cannot meet every shape, so a compiler may fail late. `start_over` is called before each new try. If the
        plain path fails too, the fault is elsewhere, perhaps in a user's loss: its error is raised, and all paths stay
        on.
        """
        before = self.on
        suspects = tuple(path for path in reversed(uses) if path in self.on)
        try:
            return work()
        except Exception as error:
            if not suspects or not may_be_fast_path_fault(error):
                raise
            cause = describe(error)
        # The first try turns nothing off: a library that is short of memory raises an error of its own, and may have
        # room after starting over. Then each suspect is off alone, and last all of them.
        one_by_one = [(path,) for path in suspects]
        for paths in dict.fromkeys([(), *one_by_one, suspects]):
            start_over()
            self.on = self.without(paths)
            try:
                result = work()
            except Exception as error:
                if paths == suspects or not may_be_fast_path_fault(error):
                    raise
                continue
            finally:
                self.on = before
            self.turn_off(dict.fromkeys(paths, cause))
            return result
        raise AssertionError("the last try has every path off, and so returns or raises")


def may_be_fast_path_fault(error: Exception) -> bool:
    """Return whether a fast path could have caused the error."""
    return not isinstance(error, torch.OutOfMemoryError | InputError | RunError)


def describe(error: Exception) -> str:
    """Return the error's type and message as one short line."""
    return shorten(" ".join(f"{type(error).__name__}: {error}".split()), 600)
