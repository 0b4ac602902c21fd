"""The language of the viewer's search box.

A query has conditions such as `reward>=1` or `stop=max_tokens`, and words or "phrases" to find. An episode must match
all of them, and a minus before one negates it.
"""

import operator
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from strop.errors import InputError, did_you_mean
from strop.serving.viewer.index import SCHEMA, Snapshot

_TERM = re.compile(r'(-?)(?:"([^"]*)"?|([A-Za-z_][\w./@]*)\s*(>=|<=|!=|=|<|>)\s*([^\s<>]+)(?!\S)|(\S+))')
_COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_NUMBER_COLUMNS = [
    field.name for field in SCHEMA if pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
]
_TEXT_COLUMNS = ["stop", "task", "split"]


def select(snapshot: Snapshot, query: str, sort: str) -> pa.Array:
    """Return the numbers of the rows that match, in order. `sort` is a column, with a minus for the largest first."""
    table = snapshot.table
    kept = np.ones(len(table), bool)
    for minus, phrase, name, sign, value, word in _TERM.findall(query):
        if name:
            matches = _holds(table, name, sign, value)
        elif phrase or word:
            matches = snapshot.contains(phrase or word)
        else:
            continue
        kept &= ~matches if minus else matches
    column = sort.removeprefix("-")
    if column not in (*_NUMBER_COLUMNS, *_TEXT_COLUMNS):
        raise InputError(f"There is no column {column!r} to sort by.")
    orders = {column: "descending" if sort.startswith("-") else "ascending"}
    orders.setdefault("step", "descending")
    orders.setdefault("row", "ascending")
    numbers = pa.array(np.flatnonzero(kept))
    sort_columns = table.select(list(orders)).take(numbers)
    return numbers.take(pc.sort_indices(sort_columns, list(orders.items())))


def _holds(table: pa.Table, name: str, sign: str, value: str) -> Any:
    """Return for each row whether the condition holds. One on a number that the episode lacks never does."""
    if name in (*_TEXT_COLUMNS, "tool"):
        if sign not in ("=", "!="):
            raise InputError(f"{name} can only be compared with = or !=.")
        matches = _calls_tool(table, value) if name == "tool" else pc.equal(table[name], value).to_numpy()
        return matches == (sign == "=")
    if name.startswith("part."):
        part = name.removeprefix("part.")
        column = pc.map_lookup(table["parts"], part, "first")
        if len(table) and column.null_count == len(table):
            raise InputError(f"No episode has the reward part {part!r}.")
    elif name in _NUMBER_COLUMNS:
        column = table[name]
    else:
        known = [*_NUMBER_COLUMNS, *_TEXT_COLUMNS, "tool", "part.NAME"]
        raise InputError(f"There is no field {name!r}. {did_you_mean(name, known)} To search for it, put it in quotes.")
    try:
        number = float(value)
        values = column.cast(pa.float64()).to_numpy()
    except ValueError:
        raise InputError(f"{name} is a number, and {value!r} is not.") from None
    return _COMPARISONS[sign](values, number) & ~np.isnan(values)


def _calls_tool(table: pa.Table, tool: str) -> Any:
    is_that_tool = pc.equal(pc.list_flatten(table["tools"]), tool)
    rows = pc.list_parent_indices(table["tools"]).filter(is_that_tool)
    return np.bincount(rows.to_numpy(), minlength=len(table)) > 0
