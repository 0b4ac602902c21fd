"""Standard error as a stream that outlives its reader, so that a closed pipe or terminal cannot keep a run unsaved."""

import os
import sys
from collections.abc import Callable
from typing import Any


class LastingStderr:
    """Writes to standard error. Once that has failed, it discards what is written, and calls `on_lost` each time."""

    def __init__(self, on_lost: Callable[[], None]) -> None:
        self._on_lost = on_lost
        self._is_lost = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def _stream(self) -> Any:
        # During a live view, rich puts a proxy in its place, which would send our text back to us.
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            self._is_lost = True
            # Other code prints too, and Python flushes both streams as it exits.
            lost = [descriptor for descriptor in (1, 2) if os.path.sameopenfile(descriptor, 2)]
            with open(os.devnull, "wb") as nowhere:
                for descriptor in lost:
                    os.dup2(nowhere.fileno(), descriptor)
        if self._is_lost:
            self._on_lost()
