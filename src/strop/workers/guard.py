"""The main program of a guard: `python guard.py COMMAND...` runs the command, and leaves none of its processes behind.

Its standard input is a pipe whose other end only the owner holds. However the owner ends, the system closes that end.
A thread in the command would not do: code that is stuck in C while holding the interpreter lock would never let it run.
It imports nothing of strop's, so that it starts in milliseconds.
"""

import contextlib
import ctypes
import glob
import os
import resource
import select
import signal
import sys

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_FORWARDED = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main(command: list[str]) -> None:
    """Run the command until it ends or the owner lets go, kill all that is left, and end as the command did."""
    # Orphans are then given to this process and not to init, also those that have left the process group.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    child = _start(command)
    for number in _FORWARDED:
        signal.signal(number, lambda number, _: _send(child, number))
    while (status := _reap(child)) is None:
        readable, _, _ = select.select([sys.stdin, woken], [], [])
        if sys.stdin in readable:
            _send(child, signal.SIGKILL)
            _, status = os.waitpid(child, 0)
            break
        os.read(woken, 4096)
    for number in _FORWARDED:
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)  # outside Linux, this is all that can be found
    _kill_descendants()
    _exit_with(os.waitstatus_to_exitcode(status))


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _start(command: list[str]) -> int:
    child = os.fork()
    if not child:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # in case the guard itself is killed
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which a command does not expect
            signal.signal(number, signal.SIG_DFL)
        os.setpgid(0, 0)  # so that a script's `kill 0` spares the guard
        os.execv(command[0], command)
    return child


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _reap(child: int) -> int | None:
    """Collect the processes that have ended, and return the command's wait status if it is among them."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == child:
            return status
        if not pid:
            return None


def _kill_descendants() -> None:
    """Kill this process's children. Theirs become its children in turn, until there are none."""
    with contextlib.suppress(ChildProcessError, PermissionError):
        while True:
            os.waitpid(-1, os.WNOHANG)  # raises if there is no child, which spares most guards the search
            for pid in _children():
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _children() -> list[int]:
    children = []
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as stat:
            _, parent, *_ = stat.read().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                children.append(int(path.split("/")[2]))
    return children


def _exit_with(status: int) -> None:
    """Exit with a status, or for a negative one die of that signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    main(sys.argv[1:])
