"""The commands that start a guest in namespaces of its own, where it sees programs and libraries and nothing else."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from strop.errors import InputError

GUEST_FOLDER = "/run/strop"
WORKSPACE = "/workspace"
WRITABLE = (WORKSPACE, "/tmp", "/dev/shm")

_OF_THE_SYSTEM = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
_OF_PYTHON = ("bin", "lib", "lib64", "pyvenv.cfg")  # not all of a prefix, which may be a project or a home
_SETTINGS = ("/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime")


def launchers(read_only: Sequence[str]) -> Iterator[list[str]]:
    """In the order in which to try them. There is none if bubblewrap is not installed."""
    if missing := [path for path in read_only if not os.path.exists(path)]:
        raise InputError(f"sandbox.read_only: there is no {missing[0]}")
    if not (bwrap := shutil.which("bwrap")):
        return
    command = [bwrap, "--as-pid-1", "--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts"]
    command += ["--unshare-cgroup-try", "--hostname", "sandbox", "--cap-drop", "ALL", *_mounts(read_only)]
    if os.geteuid() == 0:
        # The kernel puts no limit on root's processes, in any namespace, so the guest becomes a user of its own.
        yield [*command, "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_CHOWN"]
    command += ["--unshare-user", "--uid", "1000", "--gid", "1000"]
    yield [*command, "--disable-userns"]
    yield command  # before bubblewrap 0.8


def _mounts(read_only: Sequence[str]) -> list[str]:
    executable = Path(sys.executable)
    pythons = {Path(sys.prefix), Path(sys.base_prefix), executable.resolve().parents[1]}
    if executable.is_symlink():
        pythons.add((executable.parent / executable.readlink()).parents[1])
    visible = {os.path.join(root, name) for root in ("/", "/usr", "/usr/local") for name in _OF_THE_SYSTEM}
    visible |= {os.path.abspath(Path(root, name)) for root in pythons for name in _OF_PYTHON}
    visible |= {*_SETTINGS, *read_only}
    mounts = ["--proc", "/proc", "--dev", "/dev", *(word for path in WRITABLE for word in ("--tmpfs", path))]
    for path in sorted(filter(os.path.exists, visible)):
        if not any(str(parent) in visible for parent in Path(path).parents):
            mounts += _bind(path, path)
    mounts += _bind(str(Path(__file__).with_name("guest")), f"{GUEST_FOLDER}/guest")
    for name in ("hosts", "passwd"):  # the guest writes them, once it knows who it is
        mounts += ["--symlink", f"{WRITABLE[-1]}/.{name}", f"/etc/{name}"]
    return [*mounts, "--remount-ro", "/dev", "--remount-ro", "/"]


def _bind(source: str, place: str) -> list[str]:
    # The folders on the way would otherwise be made for their owner alone.
    return ["--dir", os.path.dirname(place), "--ro-bind", source, place]
