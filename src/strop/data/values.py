"""Turns rows from any source into plain JSON values of bounded size, and reads their fields."""

import datetime
import decimal
import json
import re
from collections.abc import Mapping
from typing import Any

from strop.episodes.image_files import as_url, is_pillow_image, looks_like_an_image
from strop.errors import InputError, did_you_mean, shorten

MAX_ROW_BYTES = 16_000_000
MAX_NESTING = 32
TOO_LARGE = (
    f"the row is larger than {MAX_ROW_BYTES // 1_000_000} MB. Keep large content in files, and name them in the row."
)


def plain_row(value: Any) -> dict[str, Any]:
    """Return the row as plain JSON values: dates and decimals become strings, images data URLs, and arrays lists."""
    if not isinstance(value, Mapping):
        raise InputError(f"a row is an object with named fields, not {shorten(repr(value), 60)}")
    row: dict[str, Any] = _plain(value, MAX_NESTING)
    try:
        size = len(json.dumps(row, ensure_ascii=False).encode())
    except UnicodeEncodeError:
        raise InputError("the row holds half of a surrogate pair, which is not text") from None
    if size > MAX_ROW_BYTES:
        raise InputError(TOO_LARGE)
    return row


def _plain(value: Any, depth: int) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if not depth:
        raise InputError(f"nested more than {MAX_NESTING} deep")
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return str(value)
    if is_pillow_image(value) or (isinstance(value, bytes) and looks_like_an_image(value)):
        return as_url(value)
    if hasattr(value, "tolist"):  # numpy
        return _plain(value.tolist(), depth)
    raise InputError(f"a value of type {type(value).__name__} has no JSON form")


def without_padding(value: Any) -> Any:
    """Drop null fields at every depth. Arrow gives every row every field, and fills those it lacks with null."""
    if isinstance(value, dict):
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    return [without_padding(item) for item in value] if isinstance(value, list) else value


def required(row: dict[str, Any], name: str, key: str) -> Any:
    """Return a row's field, or raise an InputError if it is missing or empty. `key` is the recipe key that names it.

    A name with dots reaches into nested fields, as `reward_model.ground_truth` does.
    """
    outer, _, inner = name.partition(".")
    if name not in row and inner and isinstance(row.get(outer), dict):
        return required(row[outer], inner, key)
    if name not in row:
        raise InputError(f"the row has no field {name!r} (`{key}` names it). {did_you_mean(name, row)}")
    if row[name] in (None, []) or (isinstance(row[name], str) and not row[name].strip()):
        raise InputError(f"the field {name!r} is empty")
    return row[name]


def optional(row: dict[str, Any], name: str | None, key: str) -> Any:
    """Return a row's field, or None if it has no such field or `name` is None.

    A field that differs from `name` only in case or punctuation raises an InputError, rather than pass for absent.
    """
    if not name:
        return None
    if name not in row and _normalized(name) in map(_normalized, row):
        return required(row, name, key)
    return row.get(name)


def _normalized(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
