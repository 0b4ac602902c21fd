"""A call to the user's code (`Job`), how it ended (`Outcome`), and what makes it, in a worker or in the trainer."""

import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from strop.errors import InputError, Outage, shorten
from strop.workers.code import user_traceback

_NO_MEMORY = re.compile(r"can(?:'t|not) allocate memory|bad_alloc|can't start new thread", re.I)
"""How torch, C++ and the system say what Python says with a MemoryError."""


class Interrupted(BaseException):
    """Raised inside a call whose time is up. It is no Exception, so that the user's code does not catch it."""


@dataclass(frozen=True)
class Outcome:
    """How a call to the user's code ended: with a value, or with the kind and the cause of its failure."""

    status: Literal["ok", "error", "timeout", "memory", "outage", "crashed", "killed"]
    """`crashed` is a worker's own end, and `killed` one from outside. That ends in a retry or an outage."""
    value: Any = None
    cause: str = ""
    """What went wrong, in one line that is fit to show to the policy."""
    traceback: str = ""
    seconds: float = 0.0
    held_share: float = 0.0
    """How much of its limit on memory, or on open files if that is more, the worker still held after the call."""

    @classmethod
    def of_error(cls, error: BaseException) -> "Outcome":
        """Return the outcome of a call that raised this exception."""
        if isinstance(error, Interrupted):
            return cls("timeout")
        if isinstance(error, MemoryError) or (
            isinstance(error, OSError | RuntimeError) and _NO_MEMORY.search(str(error))
        ):
            return cls("memory", cause="it ran out of memory")
        message = str(error) if isinstance(error, Outage | InputError) else ""
        cause = shorten(message or "".join(traceback.format_exception_only(error)).strip(), 1000)
        if isinstance(error, InputError):  # it explains itself, and needs no traceback
            return cls("error", cause=cause)
        return cls("outage" if is_outage(error) else "error", cause=cause, traceback=user_traceback(error))


def is_outage(error: BaseException | None) -> bool:
    """Return whether an exception means that a service is down, rather than that the code or the policy erred."""
    if isinstance(error, BaseExceptionGroup):
        return all(is_outage(inner) for inner in error.exceptions if isinstance(inner, Exception | BaseExceptionGroup))
    # HTTP clients wrap a refused connection in exceptions of their own, so look along the chain.
    for _ in range(10):
        if error is None:
            return False
        if isinstance(error, Outage | ConnectionError):
            return True
        error = error.__cause__ or error.__context__
    return False


@dataclass(frozen=True)
class Job:
    """One call to the user's code. It is pickled if the code runs in a worker process."""

    method: str | None
    """None calls the code itself. For a class, `__init__` makes the instance whose methods later jobs call, and `close`
    discards it."""
    args: tuple[Any, ...] = ()
    prepare: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None
    """Wraps the function before it is called."""
    finish: Callable[[Any], Any] = bool
    """Turns the result into something small and plain, before it leaves the worker. The default is for results
    that nobody reads, and which may not be picklable."""


class JobRunner:
    """Holds the user's function or class, and the class's current instance, and calls them as jobs ask."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._instance: Any = None

    def start(self, job: Job) -> Any:
        """Make the job's call and return its result, which for async code has yet to be awaited."""
        if job.method == "__init__":
            self._instance = self._target(*job.args)
            return None
        if job.method == "close":
            instance, self._instance = self._instance, None
            return instance.close() if hasattr(instance, "close") else None
        function = getattr(self._instance, job.method) if job.method else self._target
        if job.prepare:
            function = job.prepare(function)
        return function(*job.args)
