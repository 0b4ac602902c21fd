"""The guest's main program. It takes programs from its owner, forks for each, and holds them to their limits.

In a sandbox it is process 1, which its children can neither signal nor trace, and whose end is the end of them all.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import re
import resource
import select
import signal
import sys
import time
from typing import Any

from . import watch
from .child import PR_SET_CHILD_SUBREAPER, PR_SET_DUMPABLE, Child, Order, prctl

_TICK_S = 0.02
_INTERRUPT_S = 1.0
_MB = 2**20
_TRACES = (
    "/etc/hosts",
    "/etc/passwd",
    "/proc/self/limits",
    "/proc/sysvipc/shm",
    "/proc/sysvipc/sem",
    "/proc/sysvipc/msg",
)


class Supervisor:
    def __init__(self, options: dict[str, Any], folders: list[str], channel: int) -> None:
        self._max_processes: int = options["max_processes"]
        self._max_disk: int = options["max_disk_mb"] * _MB
        self._folders, self._mounts, self._channel = folders, options["writable"] or [], channel
        self._children: list[Child] = []
        self._ended, ended = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(ended, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        status = watch.read("/proc/self/status")
        self._own_data, self._own_memory = (1024 * watch.amount(status, name) for name in (b"VmData", b"RssAnon"))
        self._limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: self._max_disk + _MB}
        # Before Linux 5.14, this limit counts the user's processes outside the sandbox too.
        if self._mounts and tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 14):
            self._limits[resource.RLIMIT_NPROC] = self._max_processes + 8
        self._at_start = self._traces()

    def run(self, order: Order) -> dict[str, Any]:
        started, kernel = time.monotonic(), next(iter(self._children), None)
        self._allowed_disk = max(self._max_disk, watch.disk_bytes(self._mounts))  # a full disk can be emptied
        if not (child := kernel if order["keep_state"] else None):
            memory = {resource.RLIMIT_DATA: self._own_data + order["max_memory_mb"] * _MB}
            self._children.append(child := Child(order, self._limits | memory))
        if child.is_kernel:
            kernel = child
            child.give(order["code"])
        output = {child.stdout: bytearray(), child.stderr: bytearray(), child.done: bytearray()}
        limit = self._wait(child, output, order, started + order["timeout_s"])
        if child.is_kernel and limit in ("time", "output"):  # its variables are worth a try
            os.kill(child.pid, signal.SIGINT)
            rest = {each: bytearray() for each in output}
            self._wait(child, rest, order | {"max_output_bytes": 64 * _MB}, time.monotonic() + _INTERRUPT_S)
            output[child.done] = rest[child.done]
        watch.freeze(child.pid)
        limit = limit or self._exceeded(order)
        answered = output[child.done] and limit not in ("memory", "processes")
        self.kill_all(but=kernel if answered or child is not kernel else None)
        _drain(output)
        size = len(output[child.stdout]) + len(output[child.stderr])
        text = [output[each][: order["max_output_bytes"]].decode(errors="replace") for each in output]
        for each in [each for each in self._children if each.exit_code is not None]:
            self._children.remove(each)
            each.close()
        return {
            "stdout": text[0],
            "stderr": text[1],
            "exit_code": output[child.done][-1] if output[child.done] else child.exit_code,
            "stopped_by": limit or ("output" if size > order["max_output_bytes"] else None),
            "seconds": time.monotonic() - started,
            "state_lost": bool(kernel and kernel.exit_code is not None),
            "is_clean": not self._children and self._traces() == self._at_start,
        }

    def _wait(self, child: Child, output: dict[int, bytearray], order: Order, deadline: float) -> str | None:
        """Until the program has ended or has reached a limit, which is returned."""
        poll, tick = select.poll(), time.monotonic() + _TICK_S
        for each in (*output, self._ended, self._channel):
            poll.register(each, select.POLLIN)
        while True:
            for each, _ in poll.poll(1000 * max(min(tick, deadline) - time.monotonic(), 0)):
                if each == self._channel:  # the owner says nothing while a program runs, so it has gone
                    raise SystemExit
                if not (data := os.read(each, 2**16)):
                    poll.unregister(each)
                elif each in output:
                    output[each] += data
            self._reap()
            if child.exit_code is not None or output[child.done]:
                return None
            if len(output[child.stdout]) + len(output[child.stderr]) > order["max_output_bytes"]:
                return "output"
            if time.monotonic() >= deadline:
                return "time"
            if time.monotonic() >= tick:
                if limit := self._exceeded(order):
                    return limit
                tick = time.monotonic() + _TICK_S

    def _exceeded(self, order: Order) -> str | None:
        processes = watch.descendants()
        if watch.tasks(processes) > self._max_processes:
            return "processes"
        if not order["keep_state"]:  # the kernel's memory is not this program's
            processes = {pid: processes[pid] for pid in processes.keys() - self._kernels()}
        if watch.holds_more(processes, self._own_memory + order["max_memory_mb"] * _MB):
            return "memory"
        return "disk" if watch.disk_bytes(self._mounts) > self._allowed_disk else None

    def _kernels(self) -> set[int]:
        return {child.pid for child in self._children if child.is_kernel}

    def kill_all(self, but: Child | None = None) -> None:
        while doomed := watch.descendants().keys() - {but and but.pid}:
            for pid in doomed:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.001)
            self._reap()
            # The kernel's dead children stay until it waits for them.
            if but and all(b"State:\tZ" in text for pid, text in watch.descendants().items() if pid != but.pid):
                break
        self._reap()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for child in self._children:
                    if child.pid == ended[0]:
                        child.exit_code = os.waitstatus_to_exitcode(ended[1])

    def _traces(self) -> list[object]:
        """All that one program could leave for the next to find."""
        changed = [
            (each.st_ctime_ns, each.st_mode, each.st_nlink, each.st_size) for each in map(os.stat, self._folders)
        ]
        priority = os.getpriority(os.PRIO_PROCESS, 0), os.sched_getaffinity(0), os.sched_getscheduler(0)
        return [changed, watch.disk_bytes(self._mounts), priority, *map(watch.read, _TRACES if self._mounts else ())]


def _drain(output: dict[int, bytearray]) -> None:
    """Every writer is dead or stopped, so this ends."""
    for each, data in output.items():
        with contextlib.suppress(BlockingIOError):
            while part := os.read(each, 2**16):
                data += part


def _move_in(writable: list[str] | None, stack: contextlib.ExitStack) -> list[str]:
    """Returns the folders that programs may write to, the workspace first."""
    if not writable:
        import tempfile

        root = stack.enter_context(tempfile.TemporaryDirectory(prefix="strop-sandbox-"))
        writable, tempfile.tempdir = [f"{root}/workspace", f"{root}/tmp"], None
        for folder in writable:
            os.mkdir(folder)
    elif os.getuid() == 0:
        user = 2**30 + int.from_bytes(os.urandom(3))
        for folder in writable:
            os.chown(folder, user, user)
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    if os.getpid() == 1:
        account = f"sandbox:x:{os.getuid()}:{os.getgid()}::{writable[0]}:/bin/bash"
        for path, line in {"/etc/hosts": "127.0.0.1 localhost sandbox", "/etc/passwd": account}.items():
            with open(os.readlink(path), "w") as file:
                print(line, file=file)
    os.chdir(writable[0])
    os.environ |= {"HOME": writable[0], "PWD": writable[0], "TMPDIR": writable[1], "USER": "sandbox"}
    return writable


def main(options_json: str) -> None:
    options = json.loads(options_json)
    # Away from the low numbers, which children use.
    padding = [os.open(os.devnull, os.O_RDONLY) for _ in range(4)]
    channel = os.dup(0)
    os.dup2(padding[0], 0)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    with contextlib.ExitStack() as stack, open(channel, "rb") as orders, open(channel, "wb", closefd=False) as answers:
        folders = _move_in(options["writable"], stack)
        sys.path[0] = ""
        for name in options["preload"]:
            try:
                importlib.import_module(name)
            except Exception as error:
                sys.exit(f"sandbox.preload: {name} does not import in the sandbox: {error}")
        atexit._clear()  # children would run them
        prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
        prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        supervisor = Supervisor(options, folders, channel)
        stack.callback(supervisor.kill_all)
        gc.freeze()
        for line in orders:
            answers.write(json.dumps(supervisor.run(json.loads(line))).encode() + b"\n")
            answers.flush()
