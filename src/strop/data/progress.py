"""Says how far the reading and checking of many rows has got."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

_EVERY_S = 5.0


def with_progress(rows: Iterable[T], done: str, total: int | None = None) -> Iterator[T]:
    """Yield the rows, and log every few seconds how many have been `done`, which is a word such as "read"."""
    due = time.monotonic() + _EVERY_S
    for count, row in enumerate(rows):
        if time.monotonic() > due:
            log.info("%s rows have been %s.", f"{count:,} of {total:,}" if total else f"{count:,}", done)
            due = time.monotonic() + _EVERY_S
        yield row
