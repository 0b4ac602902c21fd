"""Reads rows from Excel workbooks. Every cell is text, and a number has all the digits that are stored."""

import datetime
import logging
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from strop.data.files.tables import named_cells
from strop.data.files.text import Rows
from strop.errors import InputError

log = logging.getLogger(__name__)


def workbook_rows(path: Path) -> Rows:
    """Read the one visible sheet that has any cells."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not know
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        try:
            sheets = {sheet.title: list(_cells(sheet, path)) for sheet in workbook if sheet.sheet_state == "visible"}
        finally:
            workbook.close()
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, TypeError) as error:
        raise InputError(f"{path.name}: not a readable Excel workbook ({error})") from None
    filled = [title for title, rows in sheets.items() if rows]
    if len(filled) > 1:
        raise InputError(f"{path.name} has several sheets: {', '.join(filled)}. Save the one that you mean by itself.")
    rows = sheets[filled[0]] if filled else []
    width = max((len(cells) for _, cells in rows), default=0)
    return named_cells((origin, cells + [""] * (width - len(cells))) for origin, cells in rows)


def _cells(sheet: Any, path: Path) -> Iterator[tuple[str, list[str]]]:
    sheet.reset_dimensions()  # some programs state too small a size, which would cut rows off
    has_warned = False
    for number, row in enumerate(sheet.iter_rows(), 1):
        for cell in row:
            if cell.data_type == "e":
                raise InputError(f"{path.name} cell {cell.coordinate}: its formula has failed with {cell.value}")
            if cell.data_type == "d" and not has_warned:
                has_warned = True
                log.warning(
                    "%s cell %s is the date or time %s. If it was typed as something else, such as 3/4, format its "
                    "column as text and type it again.",
                    path.name,
                    cell.coordinate,
                    _as_text(cell),
                )
        cells = list(map(_as_text, row))
        if any(cells):
            yield f"{path.name} row {number}", cells


def _as_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    if cell.number_format.endswith("%"):
        return f"{100 * value:.15g}%"
    if isinstance(value, int):
        return str(value).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    return f"{value:.15g}"  # as many digits as Excel keeps
