"""A run's task scores in detail: its tables, and the rows that it got wrong."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm.arguments.metrics import CUSTOM_TASK
from llm.errors import InputError
from llm.reporting.predictions import EVAL_FILE, SPLIT_FILES, read_predictions
from llm.reporting.task_tables import TaskTable, before_after_table, score_tables

logger = logging.getLogger(__name__)


@dataclass
class TaskDetails:
    title: str
    tables: list[TaskTable]
    predictions_file: Path

    def wrong_rows(self) -> list[dict[str, Any]]:
        try:
            predictions = read_predictions(self.predictions_file)
        except InputError as error:
            logger.warning(f"The wrong rows of {self.title} are not shown. {error}")
            return []
        return [
            {key: row.get(key) for key in ("id", "source", "prompt", "reference", "prediction")}
            | {"probability": _top_probability(row)}
            for row in predictions
            if row["task"] == CUSTOM_TASK and not row["correct"]
        ]


def task_details(record: dict[str, Any], folder: Path) -> Iterator[TaskDetails]:
    """One for each split of a tuning run that has task scores, and one for the custom task."""
    for split, summary in (record.get("task_scores") or {}).items():
        tables = list(score_tables(summary))
        if split == "dev" and (comparison := record.get("base_comparison")):
            tables.insert(0, before_after_table(comparison))
        yield TaskDetails(f"{record['name']}: {split} split", tables, folder / SPLIT_FILES[split])
    if summary := (record.get("tasks") or {}).get(CUSTOM_TASK):
        title = f"{record['name']}: {Path(summary['source']).name}"
        yield TaskDetails(title, list(score_tables(summary)), folder / EVAL_FILE)


def _top_probability(row: dict[str, Any]) -> float | None:
    probabilities = row.get("label_probabilities")
    return round(max(probabilities.values()), 3) if probabilities else None
