"""Reads rows from CSV and TSV files, and gives any table's cells the names in its header. Every cell is text."""

import csv
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from strop.data.files.text import Rows, lines_of, suffix_of
from strop.data.values import MAX_ROW_BYTES
from strop.errors import InputError, shorten

log = logging.getLogger(__name__)

_DELIMITERS = "\t;,|"
"""In the order of preference. A column's name or a cell has a comma far more often than a semicolon."""
_SAMPLE_ROWS = 100


def delimited_rows(path: Path) -> Rows:
    """Read a CSV or TSV file."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = _lines(path)
    if declaration := re.fullmatch(r"sep=(.)\r?\n", next(lines_of(path), "")):  # Excel's way to name the delimiter
        delimiter = declaration[1]
        lines = itertools.chain(["\n"], itertools.islice(lines, 1, None))  # blanked, to keep the lines' numbers
    else:
        delimiter = "\t" if suffix_of(path) == ".tsv" else _delimiter_of(path)
    is_quoted = delimiter != "\t" or _quotes_are_markup(path)
    reader = _reader(lines, delimiter, is_quoted)

    def cells_by_origin() -> Iterator[tuple[str, list[str]]]:
        origin = f"{path.name} line 1"
        try:
            for cells in reader:
                yield origin, cells
                origin = f"{path.name} line {reader.line_num + 1}"
        except csv.Error as error:
            raise InputError(f"{origin}: not valid CSV ({error})") from None

    return named_cells(cells_by_origin())


def named_cells(table: Iterable[tuple[str, list[str]]]) -> Rows:
    """Yield a table's rows as dicts. Its first row with any text is the header, which joined files may repeat."""
    header: list[str] = []
    names: list[str] = []
    for origin, cells in table:
        if not "".join(cells).strip():
            continue
        stripped = [cell.strip() for cell in cells]
        if not header:
            header = stripped
            check_names(header, origin)
            names = sorted(map(str.lower, header))
        elif stripped == header:
            continue
        elif len(header) > 1 and sorted(map(str.lower, stripped)) == names:  # the rows after it are in doubt too
            raise InputError(f"{origin}: this is the header again, in another order or case. Keep the files apart.")
        elif len(cells) != len(header):
            hint = f". If {header[0]!r} is a title, delete it: the header must come first" if len(header) == 1 else ""
            yield origin, InputError(f"{len(cells)} cells, where the header has {len(header)}{hint}")
        else:
            yield origin, {name: cell for name, cell in zip(header, cells, strict=True) if name or cell}


def check_names(names: Sequence[str], origin: str) -> None:
    """Raise an InputError if two columns have one name, since one of them would be lost."""
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise InputError(f"{origin}: two columns are called {name!r}")
        seen.add(name)


def _lines(path: Path) -> Iterator[str]:
    return (line.removeprefix("\ufeff") for line in lines_of(path))  # joined files keep their byte order marks


def _reader(lines: Iterable[str], delimiter: str, is_quoted: bool = True) -> Any:
    quoting = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]


def _delimiter_of(path: Path) -> str:
    """Return the first delimiter that splits the header and the first rows alike, or else that gives most columns.

    csv.Sniffer fails on a single column, and takes the comma in `prompt;answer (m, s)` for the delimiter.
    """
    header = next((line for line in _lines(path) if line.strip()), "")
    header = re.sub(r"\([^()]*\)", "", header)  # what is in brackets belongs to one name
    for delimiter in filter(header.__contains__, _DELIMITERS):
        widths = _widths(itertools.islice(_reader(_lines(path), delimiter), _SAMPLE_ROWS))
        if len(widths) == 1 and widths != {1}:
            return delimiter
    return max(";\t," if ";" in header or "\t" in header else ",", key=header.count)


def _widths(rows: Iterable[list[str]]) -> set[int]:
    """Return the numbers of cells that the rows have, or none if they do not parse."""
    try:
        return {len(cells) for cells in rows if "".join(cells).strip()}
    except csv.Error:
        return set()


def _quotes_are_markup(path: Path) -> bool:
    """Tell a TSV file that a spreadsheet or a CSV writer has quoted from one whose quotes are part of its text."""
    quoted_widths = _widths(_reader(_lines(path), "\t"))
    literal_widths = _widths(_reader(_lines(path), "\t", is_quoted=False))
    if len(quoted_widths) != 1 or len(literal_widths) != 1:
        return len(literal_widths) != 1 and bool(quoted_widths)
    # It parses either way. A writer quotes every cell with a quote in it, and others only for a reason.
    rows = filter(None, _reader(_lines(path), "\t", is_quoted=False))
    if any(name.startswith('"') for name in next(rows)):
        return True
    has_reason = has_bare_comma = has_quoted_comma = False
    quoted = ""
    for cell in itertools.chain.from_iterable(rows):
        if not cell.startswith('"'):
            if '"' in cell and quoted_widths != {1}:
                return False
            has_bare_comma |= "," in cell
        else:
            has_reason |= '""' in cell or not cell.endswith('"')
            has_quoted_comma |= "," in cell
            quoted = quoted or cell
    if has_reason or (has_quoted_comma and not has_bare_comma):  # Excel also quotes every cell with a comma
        return True
    if quoted:
        log.warning(
            "%s has cells in quotes that need none, such as %s. The quotes are kept as part of their text. If they are "
            "not, put the header's names in quotes too.",
            path.name,
            shorten(quoted, 60),
        )
    return False
