"""The search box: conditions such as `reward>=1` or `stop=max_tokens`, and words or "phrases" to find."""

import operator
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from strop.errors import InputError, did_you_mean
from strop.serving.viewer.index import SCHEMA, Snapshot

_TERM = re.compile(r'(-?)(?:"([^"]*)"?|([A-Za-z_][\w./@]*)\s*(>=|<=|!=|=|<|>)\s*([^\s<>]+)(?!\S)|(\S+))')
_TESTS = {">=": "ge", "<=": "le", "!=": "ne", "=": "eq", "<": "lt", ">": "gt"}
_NUMBERS = [field.name for field in SCHEMA if pa.types.is_integer(field.type) or pa.types.is_floating(field.type)]
_WORDS = ["stop", "task", "split"]


def select(snapshot: Snapshot, query: str, sort: str) -> pa.Array:
    """The numbers of the rows that match, in order. `sort` is a column, with a minus for the largest first."""
    table, kept = snapshot.table, np.ones(len(snapshot.table), bool)
    for minus, phrase, name, sign, value, word in _TERM.findall(query):
        if name:
            kept &= _holds(table, name, sign, value) != bool(minus)
        elif phrase or word:
            kept &= snapshot.has(phrase or word) != bool(minus)
    if (column := sort.removeprefix("-")) not in (*_NUMBERS, *_WORDS):
        raise InputError(f"There is no column {column!r} to sort by.")
    keys = {column: "descending" if sort.startswith("-") else "ascending"}
    keys |= {name: order for name, order in (("step", "descending"), ("row", "ascending")) if name != column}
    numbers = pa.array(np.flatnonzero(kept))
    return numbers.take(pc.sort_indices(table.select(list(keys)).take(numbers), list(keys.items())))


def _holds(table: pa.Table, name: str, sign: str, value: str) -> Any:
    if name in (*_WORDS, "tool"):
        if sign not in ("=", "!="):
            raise InputError(f"{name} can only be compared with = or !=.")
        return _is_named(table, name, value) == (sign == "=")
    if name.startswith("part."):
        column = pc.map_lookup(table["parts"], name.removeprefix("part."), "first")
        if len(table) and column.null_count == len(table):
            raise InputError(f"No episode has the reward part {name.removeprefix('part.')!r}.")
    elif name in _NUMBERS:
        column = table[name]
    else:
        known = [*_NUMBERS, *_WORDS, "tool", "part.NAME"]
        raise InputError(f"There is no field {name!r}. {did_you_mean(name, known)} To search for it, put it in quotes.")
    try:
        number, values = float(value), column.cast(pa.float64()).to_numpy()
    except ValueError:
        raise InputError(f"{name} is a number, and {value!r} is not.") from None
    return getattr(operator, _TESTS[sign])(values, number) & ~np.isnan(values)


def _is_named(table: pa.Table, name: str, value: str) -> Any:
    if name != "tool":
        return pc.equal(table[name], value).to_numpy()
    owners = pc.list_parent_indices(table["tools"]).filter(pc.equal(pc.list_flatten(table["tools"]), value))
    return np.bincount(owners.to_numpy(), minlength=len(table)) > 0
