"""Each group's tables: their columns, their cells, and which values are best."""

import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llm.reporting.entries import EXPORT, TUNING, Entry


class Column(NamedTuple):
    key: str
    title: str
    # Empty for a column of text.
    number_format: str = ""
    # 1 where more is better, and -1 where less is.
    better: int = 0
    # An optional column is left out if no row has a value for it.
    is_optional: bool = False


class Cell(NamedTuple):
    text: str = ""
    value: float | None = None
    is_best: bool = False
    # A footnote letter for its protocol, if the column's values were measured in several ways.
    mark: str = ""
    protocol: str = ""
    detail: str = ""


_FIRST_COLUMNS = (
    Column("name", "Name"),
    Column("status", "Status", is_optional=True),
    Column("model", "Model"),
)
_INFERENCE = Column("inference", "Inference tokens/s", ",.0f", 1)
_EVAL_LOSS = Column("eval_loss", "Eval loss", ".4f", -1)
_TASK_SCORES = (
    Column("exact_match", "Exact match %", ".1f", 1, is_optional=True),
    Column("token_f1", "Token F1 %", ".1f", 1, is_optional=True),
    Column("label_accuracy", "Label accuracy %", ".1f", 1, is_optional=True),
    Column("macro_f1", "Macro F1 %", ".1f", 1, is_optional=True),
    Column("json_match", "JSON match %", ".1f", 1, is_optional=True),
    Column("valid_json", "Valid JSON %", ".1f", 1, is_optional=True),
    Column("field_f1", "Field F1 %", ".1f", 1, is_optional=True),
    Column("numeric_match", "Numeric match %", ".1f", 1, is_optional=True),
)
SCORES = (
    Column("pairs", "Pairs right %", ".1f", 1, is_optional=True),
    Column("gsm8k", "GSM8K %", ".1f", 1, is_optional=True),
    Column("arc", "ARC %", ".1f", 1, is_optional=True),
    Column("ceval", "C-Eval %", ".1f", 1, is_optional=True),
    Column("mmlu", "MMLU %", ".1f", 1, is_optional=True),
    Column("choice", "Own questions %", ".1f", 1, is_optional=True),
    Column("ppl", "Perplexity", ".2f", -1, is_optional=True),
    *_TASK_SCORES,
)
COLUMNS = {
    TUNING: (
        *_FIRST_COLUMNS,
        Column("data", "Data set"),
        Column("mix", "Mix ratio"),
        Column("tuner", "Tuner"),
        Column("settings", "Settings"),
        Column("trained", "Trained, M", ",.2f"),
        Column("share", "Trained %", ".2f"),
        Column("flash", "Flash attention"),
        Column("recompute", "Recompute"),
        Column("rate", "Learning rate", ".3g"),
        Column("epochs", "Epochs", ".3g"),
        Column("memory", "Memory, GiB", ".2f", -1),
        Column("samples", "Samples/s", ",.2f", 1),
        Column("tokens", "Tokens/s", ",.0f", 1, is_optional=True),
        _INFERENCE,
        Column("train_loss", "Train loss", ".4f", -1),
        _EVAL_LOSS,
        *SCORES,
    ),
    EXPORT: (
        *_FIRST_COLUMNS,
        Column("data", "Calibration data"),
        Column("method", "Method"),
        Column("bits", "Bits", "g"),
        Column("format", "Format", is_optional=True),
        Column("size", "Size, MB", ",.1f", -1, is_optional=True),
        # Not ranked, since each export may have its own source model and text.
        Column("kl", "KL from source", ".3g", is_optional=True),
        _INFERENCE,
        _EVAL_LOSS._replace(is_optional=True),
        *SCORES,
    ),
}


@dataclass
class Table:
    group: str
    kind: str
    entries: list[Entry]

    def __post_init__(self) -> None:
        self.notes: list[str] = []
        known = {key for entry in self.entries for key in (*entry.texts, *entry.measures)}
        self.columns = [c for c in COLUMNS[self.kind] if c.key in known or not c.is_optional]
        # Scores on the user's own task matter most, so they follow the name.
        self.columns.sort(key=lambda c: (c not in _FIRST_COLUMNS, c not in _TASK_SCORES))
        self.rows = list(zip(*map(self._cells, self.columns), strict=True))

    @property
    def title(self) -> str:
        return f"{self.group}: {self.kind.lower()}" if self.group else self.kind

    def _cells(self, column: Column) -> Iterator[Cell]:
        if not column.number_format:
            texts = ({"name": entry.name, **entry.texts} for entry in self.entries)
            yield from (Cell(each.get(column.key, "")) for each in texts)
            return
        found = [entry.measures.get(column.key) for entry in self.entries]
        counts = Counter(measure.protocol for measure in found if measure)
        marks = {
            protocol: _letters(n) if len(counts) > 1 else "" for n, protocol in enumerate(counts)
        }
        signed_values = {
            protocol: {column.better * m.value for m in found if m and m.protocol == protocol}
            for protocol in counts
        }
        # If all values are equal, none is marked as best.
        best = {protocol: max(each) for protocol, each in signed_values.items() if len(each) > 1}
        if len(counts) > 1:
            kinds = "; ".join(f"[{mark}] {protocol}" for protocol, mark in marks.items())
            self.notes.append(f"{column.title} is ranked only within each of: {kinds}.")
        elif counts and column in SCORES:
            self.notes.append(f"{column.title}: {next(iter(counts))}.")
        for measure in found:
            if measure is None:
                yield Cell()
                continue
            value, protocol, detail = measure
            is_best = column.better * value == best.get(protocol)
            yield Cell(
                format(value, column.number_format),
                value,
                is_best,
                marks[protocol],
                protocol,
                detail,
            )


def tables_of(entries: Sequence[Entry]) -> list[Table]:
    groups: dict[tuple[str, str], list[Entry]] = {}
    for entry in entries:
        groups.setdefault((entry.group, entry.kind), []).append(entry)
    order = sorted(groups, key=lambda key: (key[0], key[1] != TUNING))
    return [Table(*key, groups[key]) for key in order]


def _letters(number: int) -> str:
    """Counts a, b, ..., z, aa, ab and so on."""
    rest, last = divmod(number, 26)
    return (_letters(rest - 1) if rest else "") + string.ascii_lowercase[last]
