"""Scores answers that should be JSON: whether they are valid, and F1 for each field."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

# What `parse` returns for text that is not JSON. None would be JSON's null.
INVALID: Any = object()
_MAX_DEPTH = 100

# A value's place and the value. A list's items share one place, as in `items[].name`.
Leaf = tuple[str, Any]


def parse(text: str) -> Any:
    """Parses the whole text as strict JSON: a code fence, a remark or NaN makes it invalid."""
    try:
        value = json.loads(text, parse_constant=_refuse)
        return INVALID if _is_too_deep(value, _MAX_DEPTH) else value
    except (ValueError, RecursionError):
        return INVALID


def is_same(first: Any, second: Any) -> bool:
    """Key order does not matter, list order does, 1.0 is 1, and true is not 1."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(is_same(first[k], second[k]) for k in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(is_same, first, second))
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)


def field_report(predictions: Sequence[Any], references: Sequence[Any]) -> dict[str, Any]:
    """Returns `field_f1` over all values, and each field's scores. Both sides are parsed JSON."""
    right, predicted, expected = Counter[str](), Counter[str](), Counter[str]()
    for prediction, reference in zip(predictions, references, strict=True):
        ours, theirs = Counter(_leaves(prediction)), Counter(_leaves(reference))
        for counts, leaves in ((right, ours & theirs), (predicted, ours), (expected, theirs)):
            counts.update(field for field, _ in leaves.elements())
    # An untuned model invents many keys, which would drown the real fields in the table.
    for field in predicted.keys() - expected.keys():
        predicted["(other fields)"] += predicted.pop(field)
    fields = {
        field: _scores(right[field], predicted[field], expected[field])
        for field in dict.fromkeys([*expected, *predicted])
    }
    return {
        "field_f1": _scores(right.total(), predicted.total(), expected.total())["f1"],
        "fields": fields,
    }


def _scores(right: int, predicted: int, expected: int) -> dict[str, float]:
    return {
        "precision": right / max(predicted, 1),
        "recall": right / max(expected, 1),
        "f1": 2 * right / max(predicted + expected, 1),
        "support": expected,
    }


def _leaves(value: Any, field: str = "") -> Iterator[Leaf]:
    """A null counts as a missing value, so leaving a field empty earns nothing."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{field}.{key}" if field else key)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, f"{field}[]")
    elif value is not None and value is not INVALID:
        # In Python, True equals 1.
        yield field or "(value)", (isinstance(value, bool), value)


def _is_too_deep(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not depth or any(_is_too_deep(item, depth - 1) for item in items)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)
