"""What the readers share: the form of their rows, and the lines of a text file."""

import gzip
import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from strop.data.values import MAX_ROW_BYTES, TOO_LARGE
from strop.errors import InputError

Rows = Iterator[tuple[str, Any]]
"""Each row after its origin, such as `train.csv line 7`, which error messages name.

A row that cannot be read is an InputError that says why, so that the rows after it can still be read.
"""


def suffix_of(path: Path) -> str:
    """Return the suffix that names a file's format, whatever its case and compression."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def lines_of(path: Path) -> Iterator[str]:
    """Yield the lines of a Unicode text file, which may be gzipped, with their line endings."""
    max_chars = -1 if suffix_of(path) == ".json" else MAX_ROW_BYTES + 1  # one line may hold all of a JSON array
    with gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        # It tells UTF-8, UTF-16 and UTF-32 apart by the first bytes, and never guesses a code page such as cp1252.
        encoding = json.detect_encoding(file.peek(4))
        text = io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="")
        for number in itertools.count(1):
            try:
                line = text.readline(max_chars)
                line.encode()  # bad bytes were escaped and fail only here, so that the error names the right line
            except UnicodeError:
                raise InputError(f"{path.name} line {number}: it is not UTF-8 text. Save the file as UTF-8.") from None
            if not line:
                return
            if len(line) == max_chars:
                raise InputError(f"{path.name} line {number}: {TOO_LARGE}")
            yield line
