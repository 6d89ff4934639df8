"""Rows of typed tables: Parquet files, and data sets of the `datasets` library."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from llm.data.formats import rows
from llm.data.formats.rows import Row, RowError, TooLarge
from llm.errors import InputError, first_line

_BATCH = 256


def parquet_rows(path: Path, file: Any) -> Iterator[Row]:
    def records() -> Iterator[dict[str, Any]]:
        from pyarrow.parquet import ParquetFile

        for batch in ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(_BATCH):
            yield from batch.to_pylist()

    return typed_rows(str(path), records())


def typed_rows(name: str, records: Iterable[dict[str, Any]]) -> Iterator[Row]:
    try:
        for item, record in enumerate(records, 1):
            yield Row(0, _checked(record), item)
    except ImportError as error:
        raise InputError(f"Reading {name} needs {error.name}. Install it with pip.") from None
    except Exception as error:  # Arrow, the file systems and the hub share no base class
        raise InputError(f"Cannot read {name}: {first_line(error)}. Fetch it again.") from None


def _checked(record: dict[str, Any]) -> dict[str, Any] | RowError:
    try:
        rows.check_depth(record)
    except RowError as error:
        return error
    size = 0

    def plain(value: Any) -> Any:
        nonlocal size
        # A table gives each row every other row's keys, as nulls.
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items() if item is not None}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        size += len(value) if isinstance(value, str) else 1
        return None if isinstance(value, float) and value != value else value

    record = plain(record)
    return record if size <= rows.MAX_CHARACTERS else TooLarge()
