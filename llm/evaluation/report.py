"""An evaluation's results: as numbers, as tables, and as files."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm.arguments.metrics import CUSTOM_TASK
from llm.arguments.tasks import TASK_SCORES
from llm.display import format_table, printable
from llm.reporting.predictions import EVAL_FILE
from llm.reporting.record import to_json
from llm.reporting.task_tables import markdown_tables, score_tables


@dataclass
class Report:
    """What `evaluate` returns. Printing it shows the tables."""

    # For each task: its source, protocol, counts and scores, and those of subjects and categories.
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)
    predictions: list[dict[str, Any]] = field(default_factory=list, repr=False)
    usage: dict[str, float] = field(default_factory=dict)
    fallbacks: list[str] = field(default_factory=list)

    @property
    def results(self) -> dict[str, float]:
        """Each task's overall scores, as in `mmlu_acc` and `mmlu_macro_acc_stderr`."""
        return {
            f"{task}_{name}": value
            for task, summary in self.tasks.items()
            for name, value in summary["scores"].items()
            if name != "questions"
        }

    def __str__(self) -> str:
        return "\n\n".join("\n".join(_lines(*task)) for task in self.tasks.items())

    def write(self, folder: Path) -> None:
        (folder / "report.txt").write_text(f"{self}\n", "utf-8")
        with (folder / EVAL_FILE).open("w", encoding="utf-8") as file:
            file.writelines(to_json(each, indent=None) for each in self.predictions)


def _lines(task: str, summary: dict[str, Any]) -> Iterator[str]:
    if task == CUSTOM_TASK:
        yield printable(f"{task}: {summary['source']}") + "\n"
        yield markdown_tables(score_tables(summary))
    elif task == "ppl":
        yield from _perplexity_lines(summary)
    else:
        yield from _question_lines(task, summary)


def _title(task: str, summary: dict[str, Any]) -> str:
    protocol = summary["protocol"]
    split = f", {protocol['split']} split" if protocol["split"] else ""
    return printable(f"{task}: {summary['source']}{split}")


def _perplexity_lines(summary: dict[str, Any]) -> Iterator[str]:
    protocol, counts = summary["protocol"], summary["counts"]
    yield _title("ppl", summary)
    yield (
        f"{counts['tokens_scored']:,} of {counts['tokens']:,} tokens, in {counts['windows']:,} "
        f"windows of {protocol['window']:,}; {protocol['scoring']}"
    )
    yield f"perplexity {summary['scores']['perplexity']:.4f}"


def _question_lines(task: str, summary: dict[str, Any]) -> Iterator[str]:
    protocol, counts, names = summary["protocol"], summary["counts"], TASK_SCORES[task]
    yield _title(task, summary)
    form = "in the chat template" if protocol["chat_template"] else "without a chat template"
    limit = f", each subject's first {protocol['limit']}" if protocol["limit"] else ""
    yield f"{protocol['num_fewshot']}-shot{limit}, {form}: {protocol['question']!r}"
    yield f"Scoring: {protocol['scoring']}"
    if odd := [f"{n:,} {k.replace('_', ' ')}" for k, n in counts.items() if n and k != "questions"]:
        yield f"Of {counts['questions']:,} questions: {', '.join(odd)}"

    def row(label: str, kind: str, scores: dict[str, Any], macro: str = "") -> list[str]:
        cells = [_percent(scores[macro + name], scores[f"{macro}{name}_stderr"]) for name in names]
        return [printable(label), printable(kind), f"{scores['questions']:,}", *cells]

    def averaged(label: str, scores: dict[str, Any]) -> list[list[str]]:
        if f"macro_{names[0]}" not in scores:
            return [row(label, "", scores)]
        return [row(label, "weighted", scores), row(label, "macro", scores, "macro_")]

    subjects = [
        row(name, each["category"] or "", each) for name, each in summary["subjects"].items()
    ]
    blocks = [
        [["", "", "questions", *(f"{name}, %" for name in names)]],
        subjects if len(subjects) > 1 or task != "gsm8k" else [],
        [each for name, scores in summary["categories"].items() for each in averaged(name, scores)],
        averaged("all", summary["scores"]),
    ]
    lines = format_table([row for block in blocks for row in block], labels=2)
    for block in filter(None, blocks):
        yield "" if block is blocks[0] else "-" * len(lines[0])
        yield from (lines.pop(0) for _ in block)


def _percent(share: float, error: float) -> str:
    return f"{100 * share:.2f}" + (" " * 9 if math.isnan(error) else f" +- {100 * error:5.2f}")
