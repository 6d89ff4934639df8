"""Finds duplicate rows within a split, and removes the rows that another split has too."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm.data.account import first_places
from llm.data.chains import stock_openings
from llm.data.examples import DatasetPart, Examples
from llm.data.sources.source import Source, first_rows
from llm.data.token_blocks import ParsedRow, parse_row

IN_TRAIN, IN_HELD_OUT = "also in train", "also in dev or test"
CHAINED_TO_HELD_OUT = "the start or a continuation of a dev or test row"


class RowMatches(NamedTuple):
    rows: int
    first_places: list[str]

    def __str__(self) -> str:
        return f"{self.rows:,} ({first_places(self.first_places, self.rows)})" if self.rows else "0"


def find_duplicates(split: Examples) -> RowMatches:
    """The rows whose text an earlier row has too."""
    keys = row_keys(split.parts)
    repeated = np.delete(np.arange(len(keys)), np.unique(keys, return_index=True)[1])
    places, start = [], 0
    for part in split.parts:
        rows = part.first_of_each_row()
        own = repeated[(repeated >= start) & (repeated < start + len(rows))]
        places += [part.where(row) for row in rows[own[:3] - start]]
        start += len(rows)
    return RowMatches(len(repeated), places[:3])


def row_keys(parts: Iterable[DatasetPart]) -> NDArray[np.uint64]:
    """A hash of each row's text."""
    keys = (part.first_of_each_row()["key"] for part in parts)
    return np.concatenate([np.empty(0, np.uint64), *keys])


def contained_keys(parts: Sequence[DatasetPart]) -> NDArray[np.uint64]:
    """`row_keys`, and hashes of the shorter conversations that the rows start with."""
    return np.concatenate([row_keys(parts), *(part.history()["said"] for part in parts)])


def drop_held_out(part: DatasetPart, held_out: Sequence[DatasetPart]) -> DatasetPart:
    """Drops the rows that a held-out row equals or starts with, and those that start with one."""
    history, none = part.block.history, np.empty(0, np.uint64)
    said = np.concatenate([none, *(each.block.index["said"] for each in held_out)])
    continuing = history["key"][
        np.isin(history["said"], np.setdiff1d(said, stock_openings(history)))
    ]
    part = drop_rows(part, row_keys(held_out), IN_HELD_OUT)
    return drop_rows(part, np.append(contained_keys(held_out), continuing), CHAINED_TO_HELD_OUT)


def source_keys(source: Source, encoding: str | None) -> NDArray[np.uint64]:
    """Like `contained_keys`, for a source that has not been tokenized."""
    parsed = (
        parse_row(source, row) for row in first_rows(source.rows(encoding), source.limit or -1)
    )
    rows = (row for row in parsed if isinstance(row, ParsedRow))
    keys = (key for row in rows for key in (row.key, *(row.chat.said[:-1] if row.chat else ())))
    return np.fromiter(keys, np.uint64)


def drop_rows(part: DatasetPart, keys: NDArray[np.uint64], reason: str) -> DatasetPart:
    """Drops the rows that have these keys, by their text or their conversation, and counts them."""
    rows, index = part.first_of_each_row(), part.block.index
    if not len(rows := rows[np.isin(rows["key"], keys) | np.isin(rows["said"], keys)]):
        return part
    account = part.block.account.copy()
    for row in rows:
        account.count(account.dropped, reason, part.where(row))
    return part.with_index(index[~np.isin(index["key"], rows["key"])], account)
