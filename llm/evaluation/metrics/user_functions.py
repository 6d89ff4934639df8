"""Loads and calls the user's own metric functions."""

import inspect
import math
import runpy
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from llm.arguments.metrics import PythonMetric
from llm.arguments.paths import resolve_path
from llm.errors import InputError, first_line


class UserMetric:
    """Wraps `function(prediction, reference)`, which may also take the data's own `row`.

    The function returns a number, a bool, or a dict of those with a key for each score.
    """

    def __init__(self, metric: str) -> None:
        self.metric, self.name = metric, metric.rpartition(":")[2]
        self.function = load_function(metric, "metrics")
        try:
            signature = inspect.signature(self.function)
            self.takes_row = "row" in signature.parameters
            signature.bind("", "", **({"row": {}} if self.takes_row else {}))
        except (TypeError, ValueError):
            raise InputError(
                f"metrics: {metric} must take (prediction, reference), and optionally row."
            ) from None

    def __call__(self, prediction: str, reference: str, row: Any, place: str) -> dict[str, float]:
        try:
            result = self.function(
                prediction, reference, **({"row": row} if self.takes_row else {})
            )
        except Exception as error:  # the user's code may raise anything
            raise InputError(
                f"metrics: {self.metric} failed on {place}, with the answer {prediction!r:.60}: "
                f"{type(error).__name__}: {first_line(error)}. Fix the function."
            ) from None
        scores = result if isinstance(result, Mapping) else {self.name: result}
        with suppress(TypeError, ValueError, OverflowError):
            if scores and all(math.isfinite(value) for value in scores.values()):
                return {str(name): _plain(value) for name, value in scores.items()}
        raise InputError(
            f"metrics: {self.metric} returned {result!r:.60} for {place}. It must return a finite "
            "number, a bool, or a dict of those."
        )


def _plain(value: Any) -> float:
    """NumPy's and torch's numbers become Python's. A bool stays one: it marks a row as right."""
    value = value.item() if hasattr(value, "item") else value
    return value if isinstance(value, bool) else float(value)


def load_function(entry: str, key: str) -> Callable[..., Any]:
    """The function that an entry of the argument `key` stands for, such as `file.py:name`."""
    if isinstance(entry, PythonMetric):
        return entry.function
    file, _, name = entry.rpartition(":")
    try:
        function = runpy.run_path(str(resolve_path(file))).get(name)
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"{key}: {file} does not run: {type(error).__name__}: {first_line(error)}."
        ) from None
    if not callable(function):
        raise InputError(f"{key}: {file} has no function named {name}.")
    return function
