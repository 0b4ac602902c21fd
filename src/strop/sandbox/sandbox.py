"""The Sandbox seam: run a program, read a file, write a file."""

import abc
import base64
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Limit = Literal["time", "memory", "output", "processes", "disk"]

GRACE_S = 30.0
"""A sandbox keeps a program's time itself. If it is silent for this much longer, it has stalled."""
MAX_FILE_BYTES = 40 * 2**20

_WRITE = """
import base64, json, os, sys
for path, data in json.load(sys.stdin).items():
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        file.write(data := base64.b64decode(data))
    if data.startswith(b"#!"):
        os.chmod(path, 0o755)
"""
_READ = """
import base64, os, sys
if os.path.exists(path := sys.stdin.read()) and not os.path.isfile(path):
    sys.exit(f"{path} is not a file")
with open(path, "rb") as file:
    print(base64.b64encode(file.read()).decode())
"""


@dataclass(frozen=True)
class Program:
    code: str
    language: Literal["python", "bash"] = "python"
    stdin: str = ""
    echo: bool = False
    """Print the value of a last line that is an expression."""
    keep_state: bool = False
    """Run in the sandbox's Python kernel, whose variables last."""
    timeout_s: float = 30.0
    max_memory_mb: int = 1024
    max_output_bytes: int = 2**20


@dataclass(frozen=True)
class Execution:
    stdout: str
    stderr: str
    exit_code: int
    """Negative for a signal."""
    stopped_by: Limit | None = None
    seconds: float = 0.0
    state_lost: bool = False

    @property
    def ok(self) -> bool:
        return not self.exit_code and not self.stopped_by

    @property
    def limit(self) -> Limit | None:
        """Also where a program was refused memory, and ended by itself."""
        refused = self.exit_code and re.match(r"[\w.]*MemoryError\b", self.last_error)
        return self.stopped_by or ("memory" if refused else None)

    @property
    def last_error(self) -> str:
        return self.stderr.rstrip().rpartition("\n")[2]


class FileError(Exception):
    """A file cannot be read or written. That is no fault of the sandbox."""


class Sandbox(abc.ABC):
    """Files last until it is closed, and processes until their program ends. Its own failures raise Outage."""

    is_clean = False
    """Whether nothing is left of earlier programs, so that it can serve someone else."""

    @abc.abstractmethod
    async def run(self, program: Program) -> Execution: ...

    @abc.abstractmethod
    async def aclose(self) -> None: ...

    # Files go through `run`, so that a path or a link is followed only inside, and under a program's limits.
    async def read(self, path: str) -> bytes:
        try:
            return base64.b64decode(await self.output_of(_READ, path))
        except ValueError:
            raise FileError(f"{path} cannot be read") from None

    async def write(self, files: Mapping[str, bytes]) -> None:
        await self.output_of(_WRITE, json.dumps({path: base64.b64encode(files[path]).decode() for path in files}))

    async def output_of(self, code: str, stdin: str) -> str:
        """Of a script of our own, which must not import the policy's files."""
        script = f"import sys; sys.path[:] = filter(None, sys.path[1:])\n{code}"
        memory_mb = 512 + 8 * len(stdin) // 2**20
        program = Program(script, stdin=stdin, max_memory_mb=memory_mb, max_output_bytes=MAX_FILE_BYTES * 4 // 3)
        if (done := await self.run(program)).limit:
            raise FileError({"time": "it took too long", "disk": "the disk is full"}.get(done.limit, "it is too large"))
        if not done.ok:
            raise FileError(done.last_error)
        return done.stdout
