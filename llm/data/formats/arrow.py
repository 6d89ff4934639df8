"""Rows of typed tables: Parquet files, `datasets` data sets, and lists of Python objects."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from llm.data.formats import rows
from llm.data.formats.rows import Row, RowError, RowTooLargeError
from llm.errors import InputError, first_line

_BATCH = 256


class ArrowRows(list[Any]):
    """The rows of an Arrow or polars table, whose nulls stand for other rows' keys."""


def parquet_rows(path: Path, file: Any) -> Iterator[Row]:
    def records() -> Iterator[dict[str, Any]]:
        from pyarrow.parquet import ParquetFile

        for batch in ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(_BATCH):
            yield from batch.to_pylist()

    return _typed_rows(str(path), records())


def dataset_rows(name: str, table: Any) -> Iterator[Row]:
    """A class label is read as its name, and not as its number."""
    if isinstance(table, list):
        return _typed_rows(name, table, drops_nulls=isinstance(table, ArrowRows))
    labels = {key: f.names for key, f in (table.features or {}).items() if hasattr(f, "int2str")}

    def records() -> Iterator[dict[str, Any]]:
        for record in table:
            for key, names in labels.items():
                record[key] = names[record[key]] if record[key] not in (None, -1) else None
            yield record

    return _typed_rows(name, records())


def _typed_rows(
    name: str, records: Iterable[dict[str, Any]], drops_nulls: bool = True
) -> Iterator[Row]:
    try:
        for item, record in enumerate(records, 1):
            yield Row(0, plain_record(record, drops_nulls), item)
    except ImportError as error:
        raise InputError(f"Reading {name} needs {error.name}. Install it with pip.") from None
    except Exception as error:  # Arrow, the file systems and the hub share no base class
        raise InputError(f"Cannot read {name}: {first_line(error)}. Fetch it again.") from None


def plain_record(record: dict[str, Any], drops_nulls: bool) -> dict[str, Any] | RowError:
    """The record with Python's own types, and None for each way to mark a missing value."""
    try:
        rows.check_depth(record)
    except RowError as error:
        return error
    size = 0

    def plain(value: Any) -> Any:
        nonlocal size
        if hasattr(value, "tolist") and not isinstance(value, str):  # numpy's and torch's values
            value = value.tolist()
        if isinstance(value, Mapping):
            # Arrow gives each object every other row's keys, as nulls.
            kept = (pair for pair in value.items() if pair[1] is not None or not drops_nulls)
            return {str(key): plain(item) for key, item in kept}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if type(value).__name__ in ("NAType", "NaTType"):  # pandas', which may not be installed
            return None
        size += len(value) if isinstance(value, str) else 1
        return _number(value) if isinstance(value, float) else value

    record = {str(key): plain(value) for key, value in record.items()}
    return record if size <= rows.MAX_CHARACTERS else RowTooLargeError()


def _number(value: float) -> float | None:
    """NaN is missing, and a 32-bit 0.1 is not 0.10000000149011612."""
    if value != value:
        return None
    is_widened = len(repr(value)) > 15 and abs(value) < 1e9 and float(np.float32(value)) == value
    return float(str(np.float32(value))) if is_widened else value
