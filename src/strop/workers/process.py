"""Starts a worker process for the user's code, sends it jobs, and kills it when one runs out of time."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import cloudpickle

from strop.errors import InputError, Outage
from strop.workers.child import HEADER
from strop.workers.code import UserCode
from strop.workers.guarded import GuardedProcess
from strop.workers.host import Job, Outcome
from strop.workers.output import Relay

_START_LIMIT_S = 300
_INTERRUPT_GRACE_S = 1.0
_MAX_PRINTED_BYTES = 20_000
"""How much of what one call prints is shown."""
_DIED_IDLE = Outcome("killed", cause="its worker ended between two calls")
_ROOT = str(Path(__file__).parents[2])
_MAIN = f"import sys; sys.path.append({_ROOT!r}); from strop.workers.child import main; main()"


class SubprocessWorker:
    """The owner's handle on a worker process, which runs one job at a time. `child.py` is the other end."""

    def __init__(self, keeps_state: bool) -> None:
        self._keeps_state = keeps_state
        self._environment = {"OMP_NUM_THREADS": "1", **os.environ}
        self._socket, worker_socket = socket.socketpair()
        self._socket.setblocking(False)
        with worker_socket:
            self._process = GuardedProcess(
                [sys.executable, "-P", "-u", "-c", _MAIN],
                environment=self._environment,
                stdout=worker_socket.fileno(),
                stderr=subprocess.PIPE,
                # The socket becomes standard input. Prints go to standard error, or they would end up in our JSON.
                redirections="<&1 >&2",
            )
        self._output = Relay(self._process.popen.stderr, _MAX_PRINTED_BYTES)
        self._is_loaded = False
        self._is_closed = False
        self.has_worked = False
        self.ran_out_of_memory = False
        self.held_share = 0.0
        """That of its last call's outcome."""
        self.first_held_share: float | None = None
        """That of its first whole use, in which code often loads what it keeps on purpose."""

    @property
    def alive(self) -> bool:
        return not self._is_closed and self._process.popen.poll() is None

    async def load(self, code: UserCode, max_memory_mb: int, imports: Sequence[str]) -> None:
        """Load the code in the worker, or raise an InputError that says why not, or an Outage if it was killed.

        `imports` are the modules that jobs will need. Importing them now keeps that out of a call's time limit.
        """
        cure = "Set in_process: true to run it in the trainer's own process."
        try:
            pickled_code = cloudpickle.dumps(code)
        except Exception as error:
            raise InputError(f"{code.name} cannot be sent to a worker ({error}). {cure}") from None
        setup = pickle.dumps((sys.path, self._environment, max_memory_mb, imports))
        outcome = await self._exchange([setup, pickled_code], _START_LIMIT_S)
        if outcome.status == "killed":
            raise Outage(f"{code.name}: {outcome.cause}")
        if outcome.status != "ok":
            if outcome.status == "error" and not outcome.traceback:  # it was an InputError
                raise InputError(outcome.cause)
            detail = outcome.traceback or outcome.cause or outcome.status
            raise InputError(f"{code.name} does not load in a worker. {cure}\n{detail}")
        self._is_loaded = True

    async def run(self, job: Job, timeout_s: float) -> Outcome:
        """Run one job. A timeout or a crash is an outcome, after which the worker may not be `alive`."""
        if self._is_closed:
            return Outcome("error", cause="its state was lost in an earlier call")
        if not self.alive:
            self.kill()
            return _DIED_IDLE
        self._output.renew()
        outcome = await self._exchange([cloudpickle.dumps(job)], timeout_s)
        self.has_worked = True
        self.held_share = outcome.held_share
        if outcome.status == "memory":
            self.ran_out_of_memory = True
        return outcome

    async def _exchange(self, messages: list[bytes], timeout_s: float) -> Outcome:
        answer = asyncio.ensure_future(self._ask(messages))
        try:
            await asyncio.wait([answer], timeout=timeout_s)
            if answer.done():
                return answer.result()
            await self._stop(answer)
            return Outcome("timeout", seconds=timeout_s)
        except asyncio.CancelledError:
            await self._stop(answer)
            raise

    async def _stop(self, answer: "asyncio.Future[Outcome]") -> None:
        """End the running call. A worker with state to keep and to close is interrupted before it is killed."""
        try:
            if self._keeps_state:
                self._process.popen.send_signal(signal.SIGUSR1)
                await asyncio.wait([answer], timeout=_INTERRUPT_GRACE_S)
        finally:
            if not answer.done():
                answer.cancel()
                self.kill()

    async def _ask(self, messages: list[bytes]) -> Outcome:
        try:
            for data in messages:
                await asyncio.get_running_loop().sock_sendall(self._socket, HEADER.pack(len(data)) + data)
            [size] = HEADER.unpack(await self._read(HEADER.size))
            outcome: Outcome = pickle.loads(await self._read(size))
            return outcome
        except (ConnectionError, EOFError) as error:
            self.kill()
            # A dead worker looks alive until its guard has tidied up. A socket that is closed with the job still unread
            # is reset and not just ended, which shows that the job was not what killed the worker.
            if self._is_loaded and isinstance(error, ConnectionError):
                return _DIED_IDLE
            status = self._process.popen.returncode
            if status in (-signal.SIGKILL, -signal.SIGTERM):
                return Outcome("killed", cause=f"its worker was killed from outside (status {status})")
            return Outcome("crashed", cause=f"its process ended with status {status}")

    async def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            part = await asyncio.get_running_loop().sock_recv(self._socket, size - len(data))
            if not part:
                raise EOFError
            data += part
        return data

    def kill(self) -> None:
        """Kill the worker and every process that it started."""
        if not self._is_closed:
            self._is_closed = True
            self._process.kill()
            self._process.popen.wait()
            self._output.finish()
            # The next socket may get this one's number, so the loop must forget it first.
            asyncio.get_running_loop().remove_reader(self._socket)
            asyncio.get_running_loop().remove_writer(self._socket)
            self._socket.close()
