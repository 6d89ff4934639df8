"""Compares evaluations row by row: what was fixed, what broke, and whether it is noise."""

import statistics
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from llm.errors import InputError
from llm.reporting.markdown import escaped
from llm.reporting.predictions import (
    EVAL_FILE,
    SPLIT_FILES,
    Pair,
    Prediction,
    count_changes,
    pair_rows,
    read_predictions,
)
from llm.reporting.task_tables import TaskTable, markdown_tables, verdict

_MAX_ROWS_PRINTED, _MAX_CELL_CHARACTERS = 10, 60


def predictions_file(path: Path) -> Path | None:
    """The predictions that a path stands for: its own, an evaluation's or a tuning run's."""
    if path.suffix.lower() == ".jsonl":
        return path
    folder = path if path.is_dir() else path.parent
    names = (SPLIT_FILES["test"], SPLIT_FILES["dev"], EVAL_FILE, f"eval/{EVAL_FILE}")
    return next((folder / name for name in names if (folder / name).is_file()), None)


class PredictionComparison:
    """Compares the second file with the first, on the rows that both have."""

    def __init__(self, first: Path, second: Path) -> None:
        before, after = read_predictions(first), read_predictions(second)
        self.title = f"{second} against {first}"
        self.pairs = list(map(_judged_alike, pair_rows(before, after)))
        if not self.pairs:
            raise InputError(
                f"{first} and {second} have no row in common. Evaluate both models on the same "
                "rows, with the same columns."
            )
        self.unpaired = len(before) - len(self.pairs), len(after) - len(self.pairs)

    def tables(self) -> Iterator[TaskTable]:
        """One for each task. A score's p-value is McNemar's, or a paired t-test's if not 0 or 1."""
        for task in dict.fromkeys(row["task"] for row, _ in self.pairs):
            pairs = [pair for pair in self.pairs if pair[0]["task"] == task]
            names = [name for name in pairs[0][0]["scores"] if name in pairs[0][1]["scores"]]
            note = verdict(count_changes(pairs))
            if any(self.unpaired):
                note += (
                    " Left out: {:,} rows only in the first, and {:,} only in the second.".format(
                        *self.unpaired
                    )
                )
            yield TaskTable(
                f"{task}: {len(pairs):,} rows in common",
                ["score", "first", "second", "difference", "p-value"],
                [_score_row(name, pairs) for name in names],
                note=note,
            )

    def changed_rows(self) -> list[dict[str, Any]]:
        """The rows that broke, and then those that were fixed."""
        changed = [pair for pair in self.pairs if pair[0]["correct"] != pair[1]["correct"]]
        return [
            {
                "change": "fixed" if after["correct"] else "broken",
                **{key: after.get(key) for key in ("id", "source", "prompt", "reference")},
                "first": before["prediction"],
                "second": after["prediction"],
            }
            for before, after in sorted(changed, key=lambda pair: pair[1]["correct"])
        ]

    def __str__(self) -> str:
        tables, columns = list(self.tables()), ["source", "prompt", "reference", "first", "second"]
        for change in ("broken", "fixed"):
            rows = [row for row in self.changed_rows() if row["change"] == change]
            shown = [[_short(row[key]) for key in columns] for row in rows[:_MAX_ROWS_PRINTED]]
            more = f"These are {len(shown)} of {len(rows):,}. Set output_dir to save them all."
            if rows:
                note = more if len(shown) < len(rows) else ""
                tables.append(TaskTable(change.title(), columns, shown, len(columns), note))
        return f"## {escaped(self.title)}\n\n{markdown_tables(tables)}"


def _judged_alike(pair: Pair) -> Pair:
    """`correct` follows each evaluation's first metric. If those differ, a shared score decides."""
    before, after = (row["scores"] for row in pair)
    if list(before)[:1] == list(after)[:1]:
        return pair
    shared = (name for name in after if isinstance(before.get(name), bool))
    name = next(shared, None)
    first, second = (
        row | {"correct": row["scores"][name] == 1 if name else _is_exact(row)} for row in pair
    )
    return first, second


def _is_exact(row: Prediction) -> bool:
    return row["prediction"].strip() == row["reference"].strip()


def _score_row(name: str, pairs: Sequence[Pair]) -> list[str]:
    from scipy.stats import ttest_rel

    values = [(a["scores"].get(name), b["scores"].get(name)) for a, b in pairs]
    before, after = zip(*(pair for pair in values if None not in pair), strict=True)
    if {*before, *after} <= {0, 1}:
        marks = [
            ({"correct": a == 1}, {"correct": b == 1}) for a, b in zip(before, after, strict=True)
        ]
        p_value = f"{count_changes(marks)['p_value']:.2g}"
    elif before == after or len(before) < 2:
        p_value = "1"
    else:
        with warnings.catch_warnings(action="ignore"):  # that all rows changed by the same amount
            p_value = f"{ttest_rel(list(map(float, after)), list(map(float, before))).pvalue:.2g}"
    first, second = statistics.fmean(before), statistics.fmean(after)
    return [name, f"{first:.4f}", f"{second:.4f}", f"{second - first:+.4f}", p_value]


def _short(value: object) -> str:
    """The start and the end of a long text: prompts often start alike, and so do paths."""
    text, half = " ".join(str(value or "").split()), _MAX_CELL_CHARACTERS // 2
    return text if len(text) <= _MAX_CELL_CHARACTERS else f"{text[: half - 3]}...{text[-half:]}"
