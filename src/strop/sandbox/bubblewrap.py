"""Builds the bubblewrap commands that isolate a sandbox, so that it sees programs and libraries and nothing else."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from strop.errors import InputError

CODE_FOLDER = "/run/strop"
"""The folder inside the sandbox in which the package `guest` is mounted."""
WORKSPACE = "/workspace"
WRITABLE = (WORKSPACE, "/tmp", "/dev/shm")

_SYSTEM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
_PYTHON_ENTRIES = ("bin", "lib", "lib64", "pyvenv.cfg")  # not all of a prefix, which may be a project or a home
_SYSTEM_SETTINGS = ("/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime")


def launchers(read_only: Sequence[str]) -> Iterator[list[str]]:
    """Yield the command prefixes that may work here, in the order in which to try them, or none without bubblewrap.

    `read_only` are further paths that the sandbox may read.
    """
    if missing := [path for path in read_only if not os.path.exists(path)]:
        raise InputError(f"sandbox.read_only: there is no {missing[0]}")
    bwrap = shutil.which("bwrap")
    if not bwrap:
        return
    command = [bwrap, "--as-pid-1", "--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts"]
    command += ["--unshare-cgroup-try", "--hostname", "sandbox", "--cap-drop", "ALL", *_mounts(read_only)]
    if os.geteuid() == 0:
        # The kernel puts no limit on root's processes, in any namespace, so the supervisor becomes another user.
        yield [*command, "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_CHOWN"]
    command += ["--unshare-user", "--uid", "1000", "--gid", "1000"]
    yield [*command, "--disable-userns"]
    yield command  # before bubblewrap 0.8


def _mounts(read_only: Sequence[str]) -> list[str]:
    executable = Path(sys.executable)
    python_prefixes = {Path(sys.prefix), Path(sys.base_prefix), executable.resolve().parents[1]}
    if executable.is_symlink():
        python_prefixes.add((executable.parent / executable.readlink()).parents[1])
    visible = {*_SYSTEM_SETTINGS, *read_only}
    for root in ("/", "/usr", "/usr/local"):
        visible.update(os.path.join(root, name) for name in _SYSTEM_FOLDERS)
    for prefix in python_prefixes:
        visible.update(os.path.abspath(prefix / name) for name in _PYTHON_ENTRIES)

    mounts = ["--proc", "/proc", "--dev", "/dev"]
    for path in WRITABLE:
        mounts += ["--tmpfs", path]
    for path in sorted(filter(os.path.exists, visible)):
        if not any(str(parent) in visible for parent in Path(path).parents):
            mounts += _bind(path, path)
    mounts += _bind(str(Path(__file__).with_name("guest")), f"{CODE_FOLDER}/guest")
    for name in ("hosts", "passwd"):  # the supervisor writes them, once it knows which user it is
        mounts += ["--symlink", f"{WRITABLE[-1]}/.{name}", f"/etc/{name}"]
    return [*mounts, "--remount-ro", "/dev", "--remount-ro", "/"]


def _bind(source: str, place: str) -> list[str]:
    # The folders on the way would otherwise be made for their owner alone.
    return ["--dir", os.path.dirname(place), "--ro-bind", source, place]
