"""Reads rows from JSON Lines, and from JSON documents in the shapes that people and pandas write."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from strop.data.files.tables import check_names
from strop.data.files.text import Rows, lines_of
from strop.data.values import MAX_NESTING
from strop.errors import InputError


def json_lines(path: Path) -> Rows:
    """Read one row from each line."""
    name = path.name
    for number, line in enumerate(lines_of(path), 1):
        text = line.removeprefix("\ufeff").strip()  # files that were concatenated keep their byte order marks
        if text:
            row, _ = _parse(text)
            yield f"{name} line {number}", row


def json_document(path: Path) -> Rows:
    """Read a `.json` file, which holds a list of rows, a data frame, or one row on each line."""
    text = "".join(lines_of(path))
    first_line, _, rest = text.strip().partition("\n")
    if not first_line or (rest and isinstance(_parse(first_line)[0], dict)):
        yield from json_lines(path)
        return
    document, line = _parse(text.rstrip())
    if isinstance(document, InputError):
        raise InputError(f"{path.name} line {line}: {document}")
    rows = _rows_of(document, path.name)
    if rows is None and not rest:
        yield from json_lines(path)
    elif rows is None:
        raise InputError(f"{path.name}: expected a list of rows, a table from pandas, or one row on each line")
    else:
        for number, row in enumerate(rows, 1):
            yield f"{path.name} row {number}", row


def _rows_of(document: Any, origin: str) -> list[Any] | None:
    """Return the rows of a list, or of what `DataFrame.to_json` writes, or else None.

    An object of objects is taken for columns, as by default, unless its keys are row numbers.
    """
    match document:
        case [*rows]:
            return rows
        case {"columns": [*names], "data": [*rows]} if all(isinstance(row, list) for row in rows):
            check_names(list(map(str, names)), origin)
            return [_without_nulls(dict(zip(map(str, names), row, strict=False))) for row in rows]
        case {"schema": {"fields": _}, "data": [*rows]}:
            return [_without_nulls(row) for row in rows]
        case {} if document and all(isinstance(inner, dict) and inner for inner in document.values()):
            if all(label.isdecimal() for label in document):
                return [_without_nulls(row) for row in document.values()]
            labels, *others = (column.keys() for column in document.values())
            if all(other == labels for other in others):
                return [_without_nulls({name: cells[label] for name, cells in document.items()}) for label in labels]
    return None


def _without_nulls(row: Any) -> Any:
    """pandas gives every row every column, and fills those that it lacks with null."""
    return {name: cell for name, cell in row.items() if cell is not None} if isinstance(row, dict) else row


def _parse(text: str) -> tuple[Any, int]:
    """Return the text's value, or an InputError with the line of its fault."""
    try:
        return _DECODER.decode(text), 1
    except json.JSONDecodeError as error:
        return InputError(f"not valid JSON ({error.msg}, at column {error.colno})"), error.lineno
    except RecursionError:
        return InputError(f"nested more than {MAX_NESTING} deep"), 1
    except ValueError as error:
        return InputError(str(error)), 1


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        repeated = min(key for key in counts if counts[key] > 1)
        raise ValueError(f"an object has the key {repeated!r} twice")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)
