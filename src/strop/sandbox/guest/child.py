"""A process that the supervisor forks: for one program, or as the kernel that runs many."""

import atexit
import contextlib
import ctypes
import os
import resource
import signal
import sys
import threading
from typing import Any, NoReturn

from . import cell

PR_SET_DUMPABLE, PR_SET_CHILD_SUBREAPER = 4, 36
prctl = ctypes.CDLL(None).prctl

Order = dict[str, Any]
"""A `Program`, as JSON."""


class Child:
    def __init__(self, order: Order, limits: dict[int, int]) -> None:
        self.is_kernel: bool = order["keep_state"]
        self.exit_code: int | None = None
        stdin, self._inbox = os.memfd_create("stdin"), os.memfd_create("code")
        os.pwrite(stdin, order["stdin"].encode(errors="replace"), 0)
        (self.stdout, stdout), (self.stderr, stderr), (self.done, done), (go, self._go) = (os.pipe() for _ in range(4))
        theirs = [stdin, stdout, stderr, self._inbox, go, done]
        self.pid = os.fork()
        if not self.pid:
            try:
                _become(theirs if self.is_kernel else theirs[:3], limits)
                _kernel() if self.is_kernel else _once(order)
            except Exception as error:
                os.write(2, f"{type(error).__name__}: {error}".encode(errors="replace"))
            finally:
                os._exit(1)
        for each in (stdin, stdout, stderr, go, done):
            os.close(each)
        for each in (self.stdout, self.stderr, self.done, self._go):
            os.set_blocking(each, False)

    def give(self, code: str) -> None:
        """Through a file, since writing to a pipe would block if the kernel did not read."""
        with contextlib.suppress(OSError):
            os.ftruncate(self._inbox, 0)
            os.pwrite(self._inbox, code.encode(errors="replace"), 0)
            os.write(self._go, b"!")
            os.kill(self.pid, signal.SIGCONT)

    def close(self) -> None:
        for each in (self.stdout, self.stderr, self.done, self._inbox, self._go):
            os.close(each)


def _become(descriptors: list[int], limits: dict[int, int]) -> None:
    """Takes these as 0, 1, 2 and so on, and keeps nothing else of the supervisor's."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, each in enumerate([os.dup(each) for each in descriptors]):
        os.dup2(each, number, inheritable=number < 3)
    os.closerange(len(descriptors), 256)
    os.setpgid(0, 0)
    prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
        file.write(b"1000")  # if the machine does run out of memory, this goes before the trainer
    for kind, most in limits.items():
        with contextlib.suppress(ValueError):  # the user's own limit is lower
            resource.setrlimit(kind, (most, most))
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _once(order: Order) -> NoReturn:
    if order["language"] == "bash":
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored, signal.SIG_DFL)
        os.execvp("bash", ["bash", "-c", order["code"]])
    main = cell.new_main()
    status = cell.execute(order["code"], main, order["echo"])
    # What the interpreter does at its end, less the milliseconds of taking itself apart.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _flush()
    vars(main).clear()
    os._exit(status)


def _kernel() -> NoReturn:
    inbox, go, done, main, pid = 3, 4, 5, cell.new_main(), os.getpid()
    while True:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if not os.read(go, 1):
            os._exit(0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        status = cell.execute(os.pread(inbox, os.fstat(inbox).st_size, 0).decode(), main, echo=True)
        _flush()
        if os.getpid() != pid:  # the code forked
            os._exit(status)
        os.write(done, bytes([status]))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
