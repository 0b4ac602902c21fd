"""The process of an inference server that strop has started. It listens on loopback, and dies with its owner."""

import os
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence

from strop.errors import shorten
from strop.workers.guarded import GuardedProcess

_LOG_TAIL_BYTES = 2**16
_LAST_LINES = 8


def free_port() -> int:
    """Return a port on loopback that nothing is listening on."""
    with socket.create_server(("127.0.0.1", 0)) as trial:
        return int(trial.getsockname()[1])


class ServerProcess:
    """A running vLLM or SGLang command. Its output is kept in a temporary file, to explain a failure."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = GuardedProcess(
            command,
            environment={"DO_NOT_TRACK": "1", **os.environ, **environment},
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def ending(self) -> str | None:
        """Return a sentence on how the server ended, or None while it runs."""
        status = self._process.popen.poll()
        return None if status is None else f"it ended with status {status}. {self.log_tail()}"

    def log_tail(self) -> str:
        """Return the end of the server's log, for an error message."""
        log = self._log.fileno()
        start = max(os.fstat(log).st_size - _LOG_TAIL_BYTES, 0)
        lines = os.pread(log, _LOG_TAIL_BYTES, start).decode(errors="replace").splitlines()
        first_errors = [line for line in lines[:-_LAST_LINES] if "Error:" in line][:2]  # the cause comes long before
        return "Its last words:\n" + "\n".join(shorten(line, 400) for line in [*first_errors, *lines[-_LAST_LINES:]])

    async def aclose(self) -> None:
        """Kill the server and every process that it started."""
        self._process.kill()
        await self._process.wait()
        self._log.close()
