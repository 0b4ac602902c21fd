"""Reads rows from data files, as editors, spreadsheets and data frames save them. `READERS` lists the formats."""

import glob
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from strop.data.files.json_rows import json_document, json_lines
from strop.data.files.parquet import parquet_rows
from strop.data.files.tables import delimited_rows
from strop.data.files.text import Rows, suffix_of
from strop.data.files.workbooks import workbook_rows
from strop.errors import InputError

__all__ = ["READERS", "Rows", "folder_of", "holds_only_text", "read"]

READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": json_lines,
    ".ndjson": json_lines,
    ".json": json_document,
    ".csv": delimited_rows,
    ".tsv": delimited_rows,
    ".xlsx": workbook_rows,
    ".parquet": parquet_rows,
}
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|val|dev|eval|h[eo]ld.?out)(?:ing|id|idation|uation)?(?![a-z])")


def read(place: Path) -> Rows:
    """Yield the rows of a file, of a folder of shards, or of the files that a pattern such as `train-*` matches."""
    for path in _files_at(place):
        try:
            yield from READERS[suffix_of(path)](path)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"data: cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def folder_of(place: Path) -> Path:
    """Return the folder from which the paths in a source's rows start."""
    return next(folder for folder in (place, *place.parents) if folder.is_dir())


def holds_only_text(place: Path) -> bool:
    """Return whether the source is a table, all of whose cells are read as text."""
    return READERS[suffix_of(_files_at(place)[0])] in (delimited_rows, workbook_rows)


def _files_at(place: Path) -> list[Path]:
    kinds = ", ".join(READERS)
    if place.is_file():
        if suffix_of(place) not in READERS:
            raise InputError(f"data: {place} is not a {kinds} file")
        return [place]
    folder = folder_of(place)
    pattern = "*" if place.is_dir() else str(place.relative_to(folder))
    # Like a shell, `glob` leaves out hidden files. Excel keeps a file that begins with ~$ beside one that is open.
    matches = [folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True)]
    files = [path for path in matches if path.is_file() and suffix_of(path) in READERS and path.name[:2] != "~$"]
    if not files:
        raise InputError(f"data: {place} has no {kinds} file" if place.is_dir() else f"data: there is no file {place}")
    if place.is_dir():
        _check_are_shards(place, files)
    return sorted(files, key=_natural_order)


def _check_are_shards(folder: Path, files: list[Path]) -> None:
    """Refuse a folder that holds several splits or formats, where held-out rows or copies would be trained on."""
    splits = {split for path in files for split in _SPLIT_NAME.findall(path.name.lower()) or ["other"]}
    for mixed in (splits, set(map(suffix_of, files))):
        if len(mixed) > 1:
            raise InputError(
                f"data: {folder} has {' and '.join(sorted(mixed))} files. Name those that you mean by a pattern, "
                f"such as {folder.name}/train*{suffix_of(files[0])}."
            )


def _natural_order(path: Path) -> list[str]:
    """Put shard 2 before shard 10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), str(path)]
