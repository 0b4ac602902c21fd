"""Runs a policy's SQL query on a SQLite file. The query can neither change that file nor open another."""

import contextlib
import sqlite3
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strop.data.values import required
from strop.errors import InputError, Outage
from strop.settings import LocalPath, Settings

_MAX_VALUE_BYTES = 10 * 2**20
_READ_ACTIONS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
_SCHEMA_PRAGMAS = {"table_info", "table_xinfo", "table_list", "foreign_key_list", "index_list", "index_info"}
_OUTAGE_CODES = ("SQLITE_IOERR", "SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_CANTOPEN", "SQLITE_BUSY")


class DatabaseSettings(Settings):
    """The keys that say where each row's SQLite database is."""

    databases: LocalPath | None = None
    """One SQLite file for all rows, or the folder that holds the rows' databases. Without it, the folder is the
    working directory."""
    database_field: str = "database"
    """The row's field with the path of its database in that folder. A name such as `pets` also finds `pets.sqlite`,
    `pets.db` and `pets/pets.sqlite`."""

    def database_of(self, row: dict[str, Any]) -> Path:
        """Return the row's database file, or raise an InputError if it is missing or is not SQLite's."""
        path = Path(self.databases or ".")
        if not path.is_file():
            path = self._find_in(path, row)
        with path.open("rb") as file:
            if file.read(16) != b"SQLite format 3\0":
                raise InputError(f"{path} is not a SQLite database")
        return path.resolve()

    def _find_in(self, folder: Path, row: dict[str, Any]) -> Path:
        if not isinstance(row.get(self.database_field), str):
            raise InputError(f"the field {self.database_field!r} (`database_field`) must name the row's database")
        name = required(row, self.database_field, "database_field")
        for stem in (name, f"{name}/{name}"):  # the second is Spider's and BIRD's layout
            for suffix in ("", ".sqlite", ".db"):
                path = folder / f"{stem}{suffix}"
                if path.is_file():
                    return path
        raise InputError(f"there is no database {name!r} in {folder.resolve()}. `databases` names the folder.")


class QueryError(Exception):
    """A query failed through its own fault, such as a syntax error or an attempt to write."""


class QueryTimeout(QueryError):
    """A query ran past its time limit."""


@dataclass(frozen=True)
class Table:
    """The result of a query."""

    columns: list[str]
    rows: list[tuple[Any, ...]]
    has_more: bool
    """Whether the query had more rows than were asked for."""


def select(database: Path, query: str, max_rows: int, timeout_s: float) -> Table:
    """Run one read-only query. A fault of the query raises a QueryError, and one of the file an Outage."""
    deadline = time.monotonic() + timeout_s
    # Immutable, so that it needs no lock and no file beside it, unless that would hide rows that are still in its log.
    mode = "mode=ro" if Path(f"{database}-wal").exists() else "mode=ro&immutable=1"
    try:
        with contextlib.closing(sqlite3.connect(f"{database.as_uri()}?{mode}", uri=True)) as connection:
            connection.text_factory = lambda data: data.decode(errors="replace")
            connection.execute("PRAGMA temp_store = MEMORY")  # so that the worker's memory limit covers it
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_VALUE_BYTES)
            connection.set_authorizer(_authorize)
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
            cursor = connection.execute(query)
            if cursor.description is None:
                raise QueryError("it is not a query")
            rows = cursor.fetchmany(max_rows + 1)
            return Table([column[0] for column in cursor.description], rows[:max_rows], len(rows) > max_rows)
    except (sqlite3.Error, sqlite3.Warning, ValueError) as error:
        code = getattr(error, "sqlite_errorname", "")
        if code.startswith(_OUTAGE_CODES):
            raise Outage(f"{database}: {error}") from None
        if code == "SQLITE_INTERRUPT":
            raise QueryTimeout(f"the query ran for more than {timeout_s:g} s") from None
        raise QueryError("the database is read-only" if code == "SQLITE_AUTH" else str(error)) from None


def _authorize(action: int, subject: str | None, *_: str | None) -> int:
    describes = action == sqlite3.SQLITE_PRAGMA and (subject or "").lower() in _SCHEMA_PRAGMAS
    # SQLite asks this when it first sets up a table function such as json_each. The file is open for reading only.
    sets_up = action == sqlite3.SQLITE_UPDATE and subject == "sqlite_master"
    return sqlite3.SQLITE_OK if action in _READ_ACTIONS or describes or sets_up else sqlite3.SQLITE_DENY
