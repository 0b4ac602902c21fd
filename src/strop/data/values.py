"""Rows are plain JSON values of bounded size, wherever they come from."""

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
        return {str(key): _plain(each, depth - 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, depth - 1) for each in value]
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
    """Arrow gives every row every field, and fills those that a row lacks with null."""
    if isinstance(value, dict):
        return {key: without_padding(each) for key, each in value.items() if each is not None}
    return [without_padding(each) for each in value] if isinstance(value, list) else value


def required(row: dict[str, Any], name: str, key: str) -> Any:
    """A name with dots reaches into a field, as `reward_model.ground_truth` does."""
    outer, _, inner = name.partition(".")
    if name not in row and inner and isinstance(row.get(outer), dict):
        return required(row[outer], inner, key)
    if name not in row:
        raise InputError(f"the row has no field {name!r} (`{key}` names it). {did_you_mean(name, row)}")
    if row[name] in (None, []) or (isinstance(row[name], str) and not row[name].strip()):
        raise InputError(f"the field {name!r} is empty")
    return row[name]


def optional(row: dict[str, Any], name: str | None, key: str) -> Any:
    """A field that is only spelt otherwise must not pass for an absent one."""
    if (
        name
        and name not in row
        and any(re.sub(r"[\W_]", "", each.lower()) == re.sub(r"[\W_]", "", name.lower()) for each in row)
    ):
        return required(row, name, key)
    return row.get(name) if name else None
