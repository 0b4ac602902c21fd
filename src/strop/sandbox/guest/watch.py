"""What the processes below this one use together. The kernel's own limits hold only for each alone."""

import contextlib
import os
import re
import signal
from collections import defaultdict

_BYTES_PER_INODE = 1024


def read(path: str) -> bytes:
    """Nothing, if the process has gone."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read()
    return b""


def amount(text: bytes, *names: bytes) -> int:
    return sum(int(found[1]) for name in names if (found := re.search(rb"(?m)^%b:\s*(\d+)" % name, text)))


def descendants() -> dict[int, bytes]:
    """Each one's status. Orphans stay among them, since this process adopts them."""
    children, own = defaultdict(list), os.getpid()
    for name in os.listdir("/proc"):
        if name.isdecimal() and int(name) != own and (status := read(f"/proc/{name}/status")):
            children[amount(status, b"PPid")].append((int(name), status))
    found = children.pop(own, [])
    for pid, _ in found:
        found += children.pop(pid, [])
    return dict(found)


def tasks(processes: dict[int, bytes]) -> int:
    return sum(amount(status, b"Threads") for status in processes.values())


def holds_more(processes: dict[int, bytes], most_bytes: int) -> bool:
    resident = {pid: 1024 * amount(status, b"RssAnon", b"RssShmem") for pid, status in processes.items()}
    if sum(resident.values()) <= most_bytes:
        return False
    # That counts a page once for each fork that shares it. The exact figure is slower to get.
    exact = {pid: 1024 * amount(read(f"/proc/{pid}/smaps_rollup"), b"Pss_Anon", b"Pss_Shmem") for pid in processes}
    return sum(exact[pid] or resident[pid] for pid in processes) > most_bytes


def disk_bytes(mounts: list[str]) -> int:
    return sum(
        (each.f_blocks - each.f_bfree) * each.f_frsize + (each.f_files - each.f_ffree) * _BYTES_PER_INODE
        for each in map(os.statvfs, mounts)
    )


def freeze(group: int) -> None:
    """In one blow, so that no process can fork while the others are being killed."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        # To the first process of a namespace, -1 means just that namespace.
        os.kill(-1 if os.getpid() == 1 else -group, signal.SIGSTOP)
