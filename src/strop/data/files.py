"""Reads rows from JSONL, JSON, CSV, TSV and Parquet files, as editors and spreadsheets save them."""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from strop.data.values import MAX_NESTING, MAX_ROW_BYTES, TOO_LARGE, without_padding
from strop.errors import InputError

Rows = Iterator[tuple[str, Any]]
"""Each row after its origin, such as `train.csv line 7`, which error messages name."""


def read(path: Path) -> Rows:
    """Yield a file's rows, in the format that its suffix names. A fault raises an InputError that names the line."""
    if not path.is_file():
        raise InputError(f"data: there is no file {path}")
    reader = READERS.get(_suffix(path))
    if not reader:
        raise InputError(f"data: {path} is not a {', '.join(READERS)} file")
    try:
        yield from reader(path)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"data: cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _lines(path: Path) -> Iterator[str]:
    """Yield the lines of a Unicode text file, which may be gzipped, with their line endings."""
    max_chars = -1 if _suffix(path) == ".json" else MAX_ROW_BYTES + 1  # one line may hold all of a JSON array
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


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    line = first_line
    try:
        return json.loads(text.rstrip(), object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        problem = f"not valid JSON ({error.msg}, at column {error.colno})"
    except RecursionError:
        problem = f"nested more than {MAX_NESTING} deep"
    except ValueError as error:
        problem = str(error)
    raise InputError(f"{path.name} line {line}: {problem}")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        repeated = min(key for key in counts if counts[key] > 1)
        raise ValueError(f"an object has the key {repeated!r} twice")
    return value


def _json_lines(path: Path) -> Rows:
    for number, line in enumerate(_lines(path), 1):
        text = line.removeprefix("\ufeff").strip()  # files that were concatenated keep their byte order marks
        if text:
            yield f"{path.name} line {number}", _parse_json(text, path, number)


def _json(path: Path) -> Rows:
    """Read a `.json` file, which holds either a list of rows or one row on each line."""
    text = "".join(_lines(path))
    if not text.lstrip().startswith("["):
        if text.lstrip().partition("\n")[0].strip() == "{":
            raise InputError(f"{path.name}: expected a list of rows, or one row on each line")
        yield from _json_lines(path)
        return
    for number, row in enumerate(_parse_json(text, path, 1), 1):
        yield f"{path.name} row {number}", row


def _table(path: Path) -> Rows:
    """Read a CSV or TSV file, whose first line with any text is the header. Every cell is a string."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    first_line = next((line for line in _lines(path) if line.strip()), "")
    lines = _lines(path)
    if declaration := re.fullmatch(r"sep=(.)\r?\n", first_line):  # Excel's way to name the delimiter
        delimiter = declaration[1]
        lines = itertools.chain(["\n"], itertools.islice(lines, 1, None))  # blanked, to keep the lines' numbers
    elif _suffix(path) == ".tsv":
        delimiter = "\t"
    else:
        # The one that gives the header most columns. csv.Sniffer fails on a single column, and takes the comma in
        # `prompt;answer;cost, EUR` for the delimiter.
        delimiter = max(",;\t", key=lambda candidate: len(next(csv.reader([first_line], delimiter=candidate), [])))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    origin = f"{path.name} line 1"
    try:
        for cells in reader:
            has_text = any(cell.strip() for cell in cells)
            if has_text and not header:
                header = _header(cells, origin)
            elif has_text:
                if len(cells) != len(header):
                    raise InputError(f"{origin}: {len(cells)} cells, where the header has {len(header)}")
                yield origin, {name: cell for name, cell in zip(header, cells, strict=True) if name or cell}
            origin = f"{path.name} line {reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(f"{origin}: not valid CSV ({error})") from None


def _header(cells: list[str], origin: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    for name in names:
        if name and names.count(name) > 1:
            raise InputError(f"{origin}: two columns are called {name!r}")
    return names


def _parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
        rows = itertools.chain.from_iterable(batch.to_pylist(maps_as_pydicts="strict") for batch in batches)
        for number, row in enumerate(rows, 1):
            yield f"{path.name} row {number}", without_padding(row)
    except (pyarrow.ArrowException, KeyError, UnicodeError) as error:
        raise InputError(f"{path.name}: not a readable Parquet file ({error})") from None


READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
}
