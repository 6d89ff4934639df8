"""Rows that are already in memory: a DataFrame, a `datasets.Dataset` or a list."""

from collections.abc import Iterable, Mapping
from typing import Any

from llm.data.formats.arrow import ArrowRows
from llm.data.schemas.row_schema import RowSchema
from llm.data.sources.source import Source, dataset_source
from llm.data.sources.split_names import SPLIT_NAMES, UNSPLIT
from llm.errors import InputError

_ACCEPTED = "Give a DataFrame, a Dataset or a list of rows, or a dict of those by split"


def memory_splits(data: Any, schema: RowSchema) -> dict[str, Source]:
    """`data` is one table, or a mapping from `train`, `dev` and `test` to tables."""
    if not isinstance(data, Mapping):
        return {UNSPLIT: memory_source(data, "data", schema)}
    splits = {}
    for name, rows in data.items():
        if name not in SPLIT_NAMES or SPLIT_NAMES[name] in splits:
            raise InputError(
                f"data: {name!r:.40} is not a split, or names one twice. {_ACCEPTED}: train, dev "
                "and test."
            )
        splits[SPLIT_NAMES[name]] = memory_source(rows, f"data[{name!r}]", schema)
    return splits


def memory_source(rows: Any, label: str = "data", schema: RowSchema | None = None) -> Source:
    """A source that reads one table. Messages count its rows from 1."""
    schema = schema or RowSchema()
    if hasattr(rows, "with_format"):  # a Dataset or an IterableDataset
        return dataset_source(label, rows, schema)
    if to_rows := getattr(type(rows), "to_dicts", None) or getattr(type(rows), "to_pylist", None):
        return Source(label, (), ArrowRows(map(_record, to_rows(rows))), schema)  # polars or Arrow
    if hasattr(rows, "notna") and hasattr(rows, "columns"):
        rows = _pandas_records(rows, label)
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise InputError(
            f"{label} is of type {type(rows).__name__}. {_ACCEPTED}. For a file, set "
            "dataset_name_or_path."
        )
    return Source(label, (), list(map(_record, rows)), schema)


def _pandas_records(frame: Any, label: str) -> list[dict[Any, Any]]:
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"{label} has two columns named {name!r:.40}. Rename one.")
    if levels := [name for name in frame.index.names if name not in (None, *frame.columns)]:
        frame = frame.reset_index(levels)
    # pandas stores whole numbers as floats once one is missing, and 3 must not be learned as 3.0.
    floats = frame.select_dtypes("float")
    with_gaps = [name for name in floats if floats[name].hasnans]
    whole = [name for name in with_gaps if (floats[name].dropna() % 1 == 0).all()]
    frame = frame.astype(dict.fromkeys(whole, "Int64"), errors="ignore")
    # It also stores a date as midnight of that day.
    for name, times in frame.select_dtypes("datetime").items():
        if times.dt.normalize().equals(times):
            frame[name] = times.dt.date
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _record(row: Any) -> Mapping[Any, Any]:
    if isinstance(row, Mapping):
        return row
    return {"text": row} if isinstance(row, str) else {"messages": row}
