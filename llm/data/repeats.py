"""Finds rows that a split has twice, or shares with another split."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm.data.examples import Examples


class Found(NamedTuple):
    rows: int
    first_places: list[str]

    def __str__(self) -> str:
        more = "; ..." if self.rows > len(self.first_places) else ""
        return f"{self.rows:,} ({'; '.join(self.first_places)}{more})" if self.rows else "0"


def duplicates(split: Examples) -> Found:
    """The rows whose text an earlier row has too."""
    keys = row_keys(split)
    is_repeat = np.ones(len(keys), bool)
    is_repeat[np.unique(keys, return_index=True)[1]] = False
    return _found(split, is_repeat)


def overlap(split: Examples, other: Examples) -> Found:
    """The rows of `split` whose text `other` has too."""
    return _found(split, np.isin(row_keys(split), row_keys(other)))


def row_keys(split: Examples) -> NDArray[Any]:
    return np.concatenate([part.first_of_each_row()["key"] for part in split.parts])


def _found(split: Examples, marks: NDArray[np.bool_]) -> Found:
    places, start = [], 0
    for part in split.parts if marks.any() else ():
        rows = part.first_of_each_row()
        places += [part.where(row) for row in rows[marks[start : start + len(rows)]][:3]]
        start += len(rows)
    return Found(int(marks.sum()), places[:3])
