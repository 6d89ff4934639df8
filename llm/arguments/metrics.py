"""The task metrics that the `metrics` key may name, and the scores that each one gives."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from llm.arguments.parsing import values
from llm.arguments.paths import resolve_path

# The task of `sculler eval` that scores the user's own rows.
CUSTOM_TASK = "custom"
# Each metric's scores. All run from 0 to 1, and higher is better.
METRIC_SCORES = {
    "exact_match": ("exact_match",),
    "token_f1": ("token_f1",),
    "classification": ("label_accuracy", "macro_f1"),
    "json": ("json_match", "valid_json", "field_f1"),
    "numeric": ("numeric_match",),
}
# The `json` metric adds this score when `json_schema` is set.
VALID_SCHEMA = "valid_schema"
METRICS_HELP = (
    f"Generate an answer to each row and score it: {', '.join(f'`{m}`' for m in METRIC_SCORES)}, "
    "or your own function as `file.py:name`."
)


class PythonMetric(str):
    """A function given in Python. It is text, so that the arguments can still be saved as JSON."""

    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        name = getattr(function, "__name__", type(function).__name__)
        metric = cls(f"python:{name if name.isidentifier() else 'score'}")
        metric.function = function
        return metric

    def __str__(self) -> str:
        return self  # converting an argument to text must not lose the function

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self[:],)  # a worker process needs only the name


def read_metrics(value: Any) -> list[str]:
    """Reads the value of `metrics`. Each Python function in it becomes a `PythonMetric`."""
    if callable(value) or isinstance(value, PythonMetric):
        value = [value]
    if isinstance(value, list | tuple):
        value = [PythonMetric.of(each) if callable(each) else each for each in value]
    return values.convert(value, list[str])


def metric_faults(metrics: list[str] | None) -> Iterator[str]:
    if metrics and len(set(metrics)) < len(metrics):
        yield "metrics names one metric twice. Keep one."
    for metric in metrics or ():
        if metric in METRIC_SCORES or isinstance(metric, PythonMetric):
            continue
        file, _, name = metric.rpartition(":")
        owners = [owner for owner, scores in METRIC_SCORES.items() if metric in scores]
        if owners:
            yield f"metrics: {metric} is a score of the metric {owners[0]}. Use that name."
        elif file == "python":
            yield f"metrics: {name} was a Python function. Pass it again, or give file.py:name."
        elif not (file.endswith(".py") and name.isidentifier()):
            yield (
                f"metrics: there is no metric {metric!r:.60}. Use {', '.join(METRIC_SCORES)}, or "
                "your own function as file.py:name."
            )
        elif not resolve_path(file).is_file():
            yield f"metrics: there is no file {file}. Paths are relative to the working directory."


def score_names(metrics: Iterable[str]) -> list[str]:
    """The scores of the built-in metrics among these. A user's function names its own."""
    return [name for metric in metrics for name in METRIC_SCORES.get(metric, ())]
