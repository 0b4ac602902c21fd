"""Reads what a child process prints, so that one that prints without end fills neither a disk nor a log."""

import contextlib
import os
import threading
from typing import IO

_BLOCK_BYTES = 2**16
_LAST_READ_S = 1.0


class _Reader:
    """Reads a pipe to its end on a thread of its own."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        assert pipe
        self._thread = threading.Thread(target=self._read, args=(pipe,), daemon=True)
        self._thread.start()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while block := os.read(pipe.fileno(), _BLOCK_BYTES):
                self._take(block)

    def _take(self, block: bytes) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Wait for what is still in the pipe. Call it once the process has ended."""
        self._thread.join(_LAST_READ_S)


class Tail(_Reader):
    """Keeps the last `max_bytes` of a pipe."""

    def __init__(self, pipe: IO[bytes] | None, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._kept = b""
        self._total_bytes = 0
        super().__init__(pipe)

    def _take(self, block: bytes) -> None:
        self._kept = (self._kept + block)[-self._max_bytes :]
        self._total_bytes += len(block)

    def text(self) -> str:
        """Return what was kept, after a note of how much was not. Call it once the process has ended."""
        self.finish()
        text = self._kept.decode(errors="replace").strip()
        skipped = self._total_bytes - len(self._kept)
        return f"[{skipped:,} bytes cut]\n{text}" if skipped else text


class Relay(_Reader):
    """Copies a pipe to this process's standard error, up to `max_bytes` after each `renew`."""

    def __init__(self, pipe: IO[bytes] | None, max_bytes: int) -> None:
        self._max_bytes = self._bytes_left = max_bytes
        super().__init__(pipe)

    def renew(self) -> None:
        """Allow another `max_bytes`."""
        self._bytes_left = self._max_bytes

    def _take(self, block: bytes) -> None:
        bytes_left = self._bytes_left
        if bytes_left < 0:
            return
        self._bytes_left -= len(block)
        if len(block) > bytes_left:
            block = block[:bytes_left] + f"\n[This call's output is cut after {self._max_bytes:,} bytes.]\n".encode()
        with contextlib.suppress(OSError):  # nobody may be reading any more, which is no failure of the child's
            os.write(2, block)
