"""Child processes that die with their owner, together with everything that they have started."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import IO

_GUARD = [sys.executable, "-I", "-S", str(Path(__file__).with_name("guard.py"))]


class GuardedProcess:
    """A command under a guard (`guard.py`), which kills it when this process ends, even by SIGKILL.

    Worker processes, agent commands and inference servers are all started this way. `popen` is the guard, which ends
    with the command's status once nothing that the command started is left. Always call `kill` in the end.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        environment: Mapping[str, str],
        stdout: int | IO[bytes],
        stderr: int | IO[bytes] | None = None,
        folder: str | None = None,
        redirections: str = "</dev/null",
    ) -> None:
        """`redirections` are in the shell's syntax, and must give the command its standard input."""
        self.popen = subprocess.Popen(
            [*_GUARD, "/bin/sh", "-c", f'exec "$@" {redirections}', "sh", *command],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            cwd=folder,
            env=environment,
            start_new_session=True,
        )

    async def wait(self) -> int:
        """Wait until the command has ended, and return its exit status."""
        if self.popen.returncode is not None:
            return self.popen.returncode
        status: Future[int] = Future()
        status.set_running_or_notify_cancel()
        # Not the default executor: a few long commands would take all of its threads.
        threading.Thread(target=lambda: status.set_result(self.popen.wait()), daemon=True).start()
        return await asyncio.wrap_future(status)

    def kill(self) -> None:
        """Have the guard kill the command and all that it has started, without waiting for them."""
        guard_pipe = self.popen.stdin
        if guard_pipe and not guard_pipe.closed:
            with guard_pipe, contextlib.suppress(BrokenPipeError):
                os.write(guard_pipe.fileno(), b"\n")  # closing is not enough if a fork of this process has the pipe too
            self.popen.send_signal(signal.SIGCONT)
