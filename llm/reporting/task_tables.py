"""Task scores as small tables, which the terminal, Markdown and the HTML page all show."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from llm.reporting.markdown import escaped, grid

# With more classes, the matrix is too wide to read, and its commonest mistakes are listed.
_MAX_MATRIX_CLASSES, _MAX_CONFUSIONS = 20, 20
_SIGNIFICANCE = 0.05


class TaskTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    # How many columns, from the left, hold text. The others hold numbers.
    text_columns: int = 1
    note: str = ""
    is_matrix: bool = False


def score_tables(summary: dict[str, Any]) -> Iterator[TaskTable]:
    """`summary` is one evaluation's part of `run.json`: its counts, scores, classes and fields."""
    counts = summary["counts"]
    note = f"{counts['correct']:,} of {counts['rows']:,} answers are right."
    if counts["answers_cut"]:
        note += f" {counts['answers_cut']:,} were cut off at the token limit."
    rows = [[name, _decimal(value)] for name, value in summary["scores"].items()]
    yield TaskTable("Scores", ["score", "value"], rows, note=note)
    for key, kind in (("classes", "class"), ("fields", "field")):
        rows = [
            [
                name,
                *(_decimal(each[k]) for k in ("precision", "recall", "f1")),
                f"{each['support']:,}",
            ]
            for name, each in summary.get(key, {}).items()
        ]
        if rows:
            yield TaskTable(f"By {kind}", [kind, "precision", "recall", "F1", "support"], rows)
    if confusion := summary.get("confusion"):
        yield _confusion_table(confusion)


def before_after_table(comparison: dict[str, Any]) -> TaskTable:
    """`comparison` is `base_comparison` in a tuning run's `run.json`."""
    before, after = comparison["base"], comparison["tuned"]
    rows = [[name, _decimal(value), _decimal(after.get(name))] for name, value in before.items()]
    return TaskTable(
        f"Before and after tuning, on {comparison['rows']:,} dev rows",
        ["score", "base", "tuned"],
        rows,
        note=verdict(comparison["changes"]) if comparison.get("changes") else "",
    )


def verdict(changes: dict[str, Any]) -> str:
    """Says how many rows changed, and whether that is more than chance would give."""
    fixed, broken, p_value = changes["fixed"], changes["broken"], changes["p_value"]
    if not fixed + broken:
        return "No row changed between right and wrong."
    if p_value >= _SIGNIFICANCE:
        meaning = "The difference could be noise"
    else:
        meaning = f"The {'gain' if fixed > broken else 'loss'} is more than noise"
    return f"Fixed: {fixed:,}. Broken: {broken:,}. {meaning} (McNemar's test, p = {p_value:.2g})."


def markdown_tables(tables: Iterable[TaskTable], heading: str = "###") -> str:
    blocks = []
    for table in tables:
        blocks.append(f"{heading} {escaped(table.title)}")
        header, *rows = (list(map(escaped, row)) for row in (table.header, *table.rows))
        if rows:
            blocks.append(grid(header, rows, [n >= table.text_columns for n in range(len(header))]))
        if table.note:
            blocks.append(escaped(table.note))
    return "\n\n".join(blocks)


def _confusion_table(confusion: dict[str, dict[str, int]]) -> TaskTable:
    chosen = list(
        dict.fromkeys([*confusion, *(c for counts in confusion.values() for c in counts)])
    )
    if len(chosen) <= _MAX_MATRIX_CLASSES:
        rows = [[right, *(f"{n.get(c, 0):,}" for c in chosen)] for right, n in confusion.items()]
        return TaskTable(
            "Confusion matrix",
            ["reference", *chosen],
            rows,
            note="Each row is a reference label, and each column a predicted label.",
            is_matrix=True,
        )
    mistakes = [
        (right, wrong, count)
        for right, counts in confusion.items()
        for wrong, count in counts.items()
        if wrong != right
    ]
    mistakes.sort(key=lambda mistake: -mistake[2])
    return TaskTable(
        "Commonest confusions",
        ["reference", "predicted", "rows"],
        [[right, wrong, f"{count:,}"] for right, wrong, count in mistakes[:_MAX_CONFUSIONS]],
        text_columns=2,
        note="run.json has the whole confusion matrix.",
    )


def _decimal(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"
