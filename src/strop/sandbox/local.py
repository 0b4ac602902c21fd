"""A sandbox on this machine: a warm interpreter, the guest, that forks for each program."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from strop.errors import InputError, Outage, shorten
from strop.sandbox import bubblewrap
from strop.sandbox.sandbox import GRACE_S, Execution, Program, Sandbox
from strop.sandbox.settings import SandboxSettings
from strop.workers.tasks import uninterrupted

_MAIN = "import sys; sys.path[0] = sys.argv[1]; from guest.supervisor import main; main(sys.argv[2])"
_ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",  # so that a set prints the same in every run
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONNOUSERSITE": "1",
    "PYTHONUNBUFFERED": "1",  # what a program printed must outlive its being stopped
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MPLBACKEND": "Agg",
}
_TRIAL = Program("import subprocess, sys; subprocess.run([sys.executable, '-c', 'import json'], check=True)")
_CHOICES = """Choose one:
  - install bubblewrap (`apt install bubblewrap`), on a system that allows user namespaces;
  - run the code on another machine: sandbox.use=sandbox_fusion sandbox.url=http://HOST:PORT;
  - sandbox=unisolated, which lets the model's code read your files and use your network."""


@dataclass(frozen=True)
class Launcher:
    command: list[str]
    environment: dict[str, str]

    @classmethod
    def that_works(cls, settings: SandboxSettings) -> "Launcher":
        is_isolated, problem = settings.use == "bubblewrap", "bubblewrap is not installed"
        options = settings.model_dump(include={"preload", "max_processes", "max_disk_mb"})
        options["writable"] = bubblewrap.WRITABLE if is_isolated else None
        place = bubblewrap.GUEST_FOLDER if is_isolated else str(Path(__file__).parent)
        libraries = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
        for prefix in bubblewrap.launchers(settings.read_only) if is_isolated else [[]]:
            launcher = cls([*prefix, sys.executable, "-c", _MAIN, place, json.dumps(options)], _ENVIRONMENT | libraries)
            if not (problem := launcher._problem()):
                return launcher
        if problem.startswith("sandbox.preload") or not is_isolated:
            raise InputError(problem)
        raise InputError(f"sandbox: the model's code cannot be isolated here ({problem}). {_CHOICES}")

    def _problem(self) -> str:
        ours, theirs = socket.socketpair()
        with ours, self.start(theirs, subprocess.PIPE) as process, contextlib.closing(ours):
            ours.settimeout(_TRIAL.timeout_s + GRACE_S)
            with contextlib.suppress(OSError, ValueError), ours.makefile("rb") as answers:
                ours.sendall(_order(_TRIAL))
                done = _execution(answers.readline())[0]
                return "" if done.ok else f"Python does not start in it: {done.last_error or done.limit}"
            ours.close()
            _reap(process)
            said = process.stderr.read().decode(errors="replace") if process.stderr else ""
            return shorten(said.strip().rpartition("\n")[2], 300) or "it did not start"

    def start(self, channel: socket.socket, errors: int = subprocess.DEVNULL) -> "subprocess.Popen[bytes]":
        with channel:
            # A session of its own has no terminal, which a program could otherwise type into.
            options = {"env": self.environment, "cwd": "/", "start_new_session": True}
            return subprocess.Popen(self.command, stdin=channel, stdout=subprocess.DEVNULL, stderr=errors, **options)  # type: ignore[call-overload,no-any-return]


class LocalSandbox(Sandbox):
    """It starts with its first program. The guest ends, with all that it started, when our end of the socket closes."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._process: subprocess.Popen[bytes] | None = None
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._is_ready = self.is_clean = True

    async def run(self, program: Program) -> Execution:
        if not self._is_ready:
            raise Outage("the sandbox was lost in an earlier call")
        self._is_ready = self.is_clean = False
        try:
            async with asyncio.timeout(program.timeout_s + GRACE_S):
                reader, writer = self._streams or await self._start()
                writer.write(_order(program))
                done, self.is_clean = _execution(await reader.readline())
        except TimeoutError:
            raise Outage("the sandbox has stalled") from None
        except (OSError, ValueError) as error:
            raise Outage(f"the sandbox has failed: {error if isinstance(error, OSError) else 'it ended'}") from None
        self._is_ready = True
        return done

    async def _start(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        ours, theirs = socket.socketpair()
        self._streams = await asyncio.open_unix_connection(sock=ours, limit=2**30)
        self._process = self._launcher.start(theirs)
        return self._streams

    async def aclose(self) -> None:
        self._is_ready = self.is_clean = False
        if self._streams:
            self._streams[1].transport.abort()
        if self._process:
            await uninterrupted(asyncio.to_thread(_reap, self._process))


def _order(program: Program) -> bytes:
    return json.dumps(vars(program)).encode() + b"\n"


def _execution(line: bytes) -> tuple[Execution, bool]:
    answer = json.loads(line)
    is_clean = answer.pop("is_clean")
    return Execution(**answer), is_clean


def _reap(process: "subprocess.Popen[bytes]") -> None:
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
