"""Reads rows from Parquet files."""

import itertools
from pathlib import Path

from strop.data.files.tables import check_names
from strop.data.files.text import Rows
from strop.data.values import without_padding
from strop.errors import InputError


def parquet_rows(path: Path) -> Rows:
    """Read the rows a few at a time, without the nulls that pad them."""
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        check_names(file.schema_arrow.names, path.name)
        batches = file.iter_batches(batch_size=256)
        rows = itertools.chain.from_iterable(batch.to_pylist(maps_as_pydicts="strict") for batch in batches)
        for number, row in enumerate(rows, 1):
            yield f"{path.name} row {number}", without_padding(row)
    except (pyarrow.ArrowException, KeyError, UnicodeError) as error:
        raise InputError(f"{path.name}: not a readable Parquet file ({error})") from None
