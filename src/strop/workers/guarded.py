"""Child processes that die with their owner, together with everything that they have started."""

import asyncio
import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import IO

# The guard is a background shell in the command's process group. It reads a pipe whose other end only the owner holds.
# However the owner ends, the system closes that end, and the guard kills the group. A thread in the child would not do:
# code that is stuck in C while holding the interpreter lock would never let it run. The guard lets go of the command's
# output, so that a reader of that output sees its end when the command exits.
_START_GUARD = "exec 3<&0; (exec >/dev/null 2>&1; read _ <&3; kill -9 0) &"


class GuardedProcess:
    """A command in a process group of its own, which is killed when this process ends, even by SIGKILL.

    Worker processes, agent commands and inference servers are all started this way. Always call `kill` in the end,
    since the guard and any background processes outlive the command.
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
            ["/bin/sh", "-c", f'{_START_GUARD} exec "$@" {redirections} 3<&-', "sh", *command],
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
        """Kill the command and the rest of its process group, without waiting for them."""
        guard_pipe = self.popen.stdin
        if guard_pipe and not guard_pipe.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.popen.pid, signal.SIGKILL)
            guard_pipe.close()
