"""The built-in `sql`: read-only queries on the row's SQLite database."""

from functools import partial
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from strop.sandbox.sandbox import Sandbox
from strop.services.database import DatabaseSettings, QueryError, QueryTimeout, select
from strop.settings import refuse_unused
from strop.tools.functions import FunctionProvider
from strop.tools.provider import Context, ToolSettings
from strop.tools.result import Observation
from strop.workers.code import UserCode

_SKYRL_CHARS = 9000
_SKYRL_ROWS = 50
_GRACE_S = 5.0


class SqlSettings(DatabaseSettings, ToolSettings):
    """The tool `sql`: each call runs one read-only query on the row's SQLite database."""

    timeout_s: PositiveFloat = 5.0
    """How long one query may run, in seconds."""
    max_rows: PositiveInt = 50
    """How many rows the model is shown, below the columns' names. It cannot be set with `tool_format: sql`, which cuts
    tables as SkyRL-SQL does."""


class Sql(FunctionProvider):
    """Runs the policy's queries in a worker. With `tool_format: sql`, tables and errors look like SkyRL-SQL's."""

    def __init__(self, settings: SqlSettings, context: Context) -> None:
        self._databases = settings
        query: Any
        if context.tool_format == "sql":
            circumstance = "with `tool_format: sql`, which cuts tables as its checkpoints expect"
            refuse_unused(settings.changed() & {"max_rows"}, circumstance)
            query = _query_as_skyrl
        else:
            query = partial(_query, max_rows=settings.max_rows)
        function = partial(query, timeout_s=settings.timeout_s, database=None)
        # A query stops itself in time. The worker is killed only if one step of it does not end.
        worker_settings = settings.model_copy(update={"timeout_s": settings.timeout_s + _GRACE_S})
        super().__init__(worker_settings, UserCode("sql", function))

    def hidden_arguments(self, row: dict[str, Any], workspace: Sandbox | None) -> dict[str, Any]:
        return {"database": self._databases.database_of(row)}


# The model is shown the docstrings of these two functions, so a change to them changes every prompt.
def _query(query: str, database: Path, timeout_s: float, max_rows: int) -> Observation:
    """Run one SQLite query on the task's database, which is read-only."""
    try:
        table = select(database, query, max_rows, timeout_s)
    except QueryError as error:
        return Observation(f"Error: {error}", status="timeout" if isinstance(error, QueryTimeout) else "error")
    lines = []
    for row in (table.columns, *table.rows):
        lines.append(" | ".join("NULL" if cell is None else str(cell) for cell in row))
    if table.has_more:
        lines.append(f"[only the first {max_rows} rows]")
    elif not table.rows:
        lines.append("[no rows]")
    return Observation("\n".join(lines), truncated=table.has_more)


def _query_as_skyrl(query: str, database: Path, timeout_s: float) -> Observation:
    """Run one SQLite query on the task's database, which is read-only."""
    import pandas

    try:
        # A row takes at least a character, so further rows could never be shown.
        frame = pandas.DataFrame(select(database, query, _SKYRL_CHARS, timeout_s).rows)
    except QueryTimeout:
        return Observation(f"SQL Timeout:\n{query}", status="timeout")
    except QueryError as error:
        return Observation(str(error), status="error")
    text = frame.to_string(index=False)
    if len(text) <= _SKYRL_CHARS:
        return Observation(text)
    head = frame.head(_SKYRL_ROWS).to_string(index=False)
    return Observation(f"Truncated to {_SKYRL_ROWS} lines since returned response too long: {head}", truncated=True)
