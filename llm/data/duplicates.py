"""Finds rows that a split has twice, and takes those of another split out of it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm.data.examples import DatasetPart, Examples
from llm.data.sources.source import Source, first_rows
from llm.data.token_blocks import row_key

IN_TRAIN, IN_HELD_OUT = "also in train", "also in dev or test"


class RowMatches(NamedTuple):
    rows: int
    first_places: list[str]

    def __str__(self) -> str:
        more = "; ..." if self.rows > len(self.first_places) else ""
        return f"{self.rows:,} ({'; '.join(self.first_places)}{more})" if self.rows else "0"


def find_duplicates(split: Examples) -> RowMatches:
    """The rows whose text an earlier row has too."""
    keys = row_keys(split.parts)
    is_repeat = np.ones(len(keys), bool)
    is_repeat[np.unique(keys, return_index=True)[1]] = False
    return _found(split, is_repeat)


def row_keys(parts: Iterable[DatasetPart]) -> NDArray[np.uint64]:
    keys = (part.first_of_each_row()["key"] for part in parts)
    return np.concatenate([np.empty(0, np.uint64), *keys])


def source_keys(source: Source, encoding: str | None) -> NDArray[np.uint64]:
    """The same, without tokenizing."""
    rows = source.rows(encoding)
    keys = (row_key(source, row) for row in first_rows(rows, source.limit or -1))
    return np.fromiter(filter(None, keys), np.uint64)


def drop_rows(part: DatasetPart, keys: NDArray[np.uint64], reason: str) -> DatasetPart:
    """Drops the rows that have these keys, and counts them."""
    rows, index = part.first_of_each_row(), part.block.index
    if not len(rows := rows[np.isin(rows["key"], keys)]):
        return part
    account = part.block.account.copy()
    for row in rows:
        account.count(account.dropped, reason, part.where(row))
    return part.with_index(index[~np.isin(index["key"], rows["key"])], account)


def _found(split: Examples, marks: NDArray[np.bool_]) -> RowMatches:
    places, start = [], 0
    for part in split.parts if marks.any() else ():
        rows = part.first_of_each_row()
        places += [part.where(row) for row in rows[marks[start : start + len(rows)]][:3]]
        start += len(rows)
    return RowMatches(int(marks.sum()), places[:3])
