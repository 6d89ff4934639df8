"""A run's task scores and its comparison with the base model: as records, files and tables."""

from typing import TYPE_CHECKING, Any

from llm.data import Examples
from llm.evaluation.task_rows import held_out_rows
from llm.outputs.row_files import json_lines
from llm.reporting.predictions import SPLIT_FILES
from llm.reporting.task_tables import before_after_table, markdown_tables, score_tables

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer

VALIDATION_ROWS_FILE = "validation_rows.jsonl"


def task_record(trainer: "SFTTrainer") -> dict[str, Any]:
    """The keys for `run.json`."""
    results = trainer.generation_evaluator.task_results()
    return {
        "task_scores": {split: result.summary for split, result in results.items()},
        "base_comparison": trainer.base_comparison.summary,
    }


def task_files(trainer: "SFTTrainer") -> dict[str, str]:
    """The predictions, and the list of the rows that `val_size` held out, by file name."""
    results = trainer.generation_evaluator.task_results()
    files = {SPLIT_FILES[split]: result.predictions for split, result in results.items()}
    files[SPLIT_FILES["base"]] = trainer.base_comparison.base_predictions
    if isinstance(dev := trainer.splits.get("dev"), Examples) and dev.args.val_size:
        files[VALIDATION_ROWS_FILE] = list(held_out_rows(dev))
    return {name: json_lines(rows) for name, rows in files.items() if rows}


def task_tables(trainer: "SFTTrainer") -> str:
    """What is printed at the end of the run."""
    blocks = [
        f"## The {split} split\n\n{markdown_tables(score_tables(result.summary))}"
        for split, result in trainer.generation_evaluator.task_results().items()
    ]
    if summary := trainer.base_comparison.summary:
        blocks.append(markdown_tables([before_after_table(summary)], "##"))
    return "\n\n".join(blocks)
