"""Measures what the supervisor's descendants use together. Linux's own limits hold only for each process alone."""

import contextlib
import os
import re
import signal
from collections import defaultdict

_BYTES_PER_INODE = 1024


def read(path: str) -> bytes:
    """Return the contents of a file in /proc, or nothing if its process has gone."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read()
    return b""


def sum_fields(text: bytes, *names: bytes) -> int:
    """Return the sum of the named `Name: number` fields in the text of a file in /proc."""
    matches = (re.search(rb"(?m)^%b:\s*(\d+)" % name, text) for name in names)
    return sum(int(match[1]) for match in matches if match)


def descendants() -> dict[int, bytes]:
    """Return the text of each descendant's /proc status, by pid. Orphans are among them, since we adopt them."""
    children = defaultdict(list)
    own_pid = os.getpid()
    for name in os.listdir("/proc"):
        if name.isdecimal() and int(name) != own_pid:
            status = read(f"/proc/{name}/status")
            if status:
                children[sum_fields(status, b"PPid")].append((int(name), status))
    found = children.pop(own_pid, [])
    for pid, _ in found:  # it grows on the way, so this reaches every generation
        found += children.pop(pid, [])
    return dict(found)


def thread_count(processes: dict[int, bytes]) -> int:
    return sum(sum_fields(status, b"Threads") for status in processes.values())


def exceeds_memory(processes: dict[int, bytes], max_bytes: int) -> bool:
    """Return whether these processes together hold more memory than `max_bytes`."""
    resident = {pid: 1024 * sum_fields(status, b"RssAnon", b"RssShmem") for pid, status in processes.items()}
    if sum(resident.values()) <= max_bytes:
        return False
    # That counts a page once for each fork that shares it. The exact figure is slower to get.
    total = 0
    for pid in processes:
        proportional = 1024 * sum_fields(read(f"/proc/{pid}/smaps_rollup"), b"Pss_Anon", b"Pss_Shmem")
        total += proportional or resident[pid]
    return total > max_bytes


def disk_bytes(mounts: list[str]) -> int:
    """Return the space in use on these mounts. Empty files count too, since their inodes take memory."""
    total = 0
    for usage in map(os.statvfs, mounts):
        total += (usage.f_blocks - usage.f_bfree) * usage.f_frsize
        total += (usage.f_files - usage.f_ffree) * _BYTES_PER_INODE
    return total


def freeze(group: int) -> None:
    """Stop a program's processes all at once, so that none can fork while the others are being killed."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        # To the first process of a namespace, -1 means just that namespace.
        os.kill(-1 if os.getpid() == 1 else -group, signal.SIGSTOP)
