"""Reads predictions files, and pairs the rows of two of them."""

import json
from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llm.errors import InputError

Prediction = dict[str, Any]
Pair = tuple[Prediction, Prediction]

# What `eval` writes, and what a tuning run writes for each split and for its base model.
EVAL_FILE = "predictions.jsonl"
SPLIT_FILES = {split: f"{split}_predictions.jsonl" for split in ("dev", "test", "base")}


def read_predictions(file: Path) -> list[Prediction]:
    """The rows that are right or wrong. A benchmark's get the keys that a user's rows have."""
    predictions = []
    try:
        with file.open("rb") as lines:
            for row in map(json.loads, filter(bytes.strip, lines)):
                if row["task"] != "ppl":
                    predictions.append(_as_task_row(row) if "acc" in row else _checked(row))
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(
            f"{file} is not a predictions file. Give the output_dir of `sculler eval`."
        ) from None
    return predictions


def pair_rows(before: Sequence[Prediction], after: Sequence[Prediction]) -> list[Pair]:
    """Pairs the rows that have the same prompt and reference, in whatever order they are."""
    waiting: dict[tuple[str, ...], deque[Prediction]] = defaultdict(deque)
    for row in before:
        waiting[_key(row)].append(row)
    return [(waiting[_key(row)].popleft(), row) for row in after if waiting[_key(row)]]


def count_changes(pairs: Sequence[Pair]) -> dict[str, Any]:
    """How many rows were fixed and broken, with the p-value of McNemar's exact test."""
    from scipy.stats import binomtest

    fixed = sum(after["correct"] and not before["correct"] for before, after in pairs)
    broken = sum(before["correct"] and not after["correct"] for before, after in pairs)
    p_value = float(binomtest(fixed, fixed + broken).pvalue) if fixed + broken else 1.0
    return {"fixed": fixed, "broken": broken, "p_value": p_value}


def _key(row: Prediction) -> tuple[str, ...]:
    return row["task"], row["prompt"], row["reference"]


def _checked(row: Prediction) -> Prediction:
    texts = {key: str(row[key]) for key in ("task", "prompt", "reference", "prediction")}
    scores = {
        name: value for name, value in row["scores"].items() if isinstance(value, int | float)
    }
    return row | texts | {"scores": scores, "correct": bool(row["correct"])}


def _as_task_row(row: Prediction) -> Prediction:
    choices = (f"{chr(ord('A') + n)}. {text}" for n, text in enumerate(row.get("choices", ())))
    return _checked(
        row
        | {
            "prompt": "\n".join([row["question"], *choices]),
            "reference": row["answer"],
            "prediction": row["prediction"] or "",
            "scores": {name: value for name, value in row.items() if name.startswith("acc")},
            "correct": row["acc"],
        }
    )
