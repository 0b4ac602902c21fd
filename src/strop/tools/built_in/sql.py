"""The built-in `sql`: read-only queries on the row's SQLite database."""

from functools import partial
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from strop.errors import InputError
from strop.sandbox.sandbox import Sandbox
from strop.services.database import DatabaseSettings, QueryError, QueryTimeout, select
from strop.tools.functions import Functions
from strop.tools.provider import Context, ToolSettings
from strop.tools.result import Observation
from strop.workers.code import UserCode

_SKYRL_CHARS, _SKYRL_ROWS = 9000, 50
_STOP_S = 5.0


class SqlSettings(DatabaseSettings, ToolSettings):
    timeout_s: PositiveFloat = 5.0
    max_rows: PositiveInt = 50


class Sql(Functions):
    def __init__(self, settings: SqlSettings, context: Context) -> None:
        self._databases = settings
        if context.tool_format == "sql" and "max_rows" in settings.changed():
            raise InputError("tools: `tool_format: sql` cuts tables as its checkpoints expect; remove `max_rows`")
        query: Any = _as_skyrl if context.tool_format == "sql" else partial(_query, max_rows=settings.max_rows)
        function = partial(query, timeout_s=settings.timeout_s, database=None)
        # A query stops itself in time. The worker is killed only if one step of it does not end.
        patient = settings.model_copy(update={"timeout_s": settings.timeout_s + _STOP_S})
        super().__init__(patient, UserCode("sql", function))

    def hidden_arguments(self, row: dict[str, Any], workspace: Sandbox | None) -> dict[str, Any]:
        return {"database": self._databases.database_of(row)}


def _query(query: str, database: Path, timeout_s: float, max_rows: int) -> Observation:
    """Run one SQLite query on the task's database, which is read-only."""
    try:
        table = select(database, query, max_rows, timeout_s)
    except QueryError as error:
        return Observation(f"Error: {error}", status="timeout" if isinstance(error, QueryTimeout) else "error")
    lines = [" | ".join("NULL" if cell is None else str(cell) for cell in row) for row in (table.columns, *table.rows)]
    end = f"\n[only the first {max_rows} rows]" if table.has_more else "" if table.rows else "\n[no rows]"
    return Observation("\n".join(lines) + end, truncated=table.has_more)


def _as_skyrl(query: str, database: Path, timeout_s: float) -> Observation:
    """Run one SQLite query on the task's database, which is read-only."""
    import pandas

    try:
        frame = pandas.DataFrame(select(database, query, _SKYRL_CHARS, timeout_s).rows)  # a row takes a character
    except QueryTimeout:
        return Observation(f"SQL Timeout:\n{query}", status="timeout")
    except QueryError as error:
        return Observation(str(error), status="error")
    if len(text := frame.to_string(index=False)) <= _SKYRL_CHARS:
        return Observation(text)
    head = frame.head(_SKYRL_ROWS).to_string(index=False)
    return Observation(f"Truncated to {_SKYRL_ROWS} lines since returned response too long: {head}", truncated=True)
