"""One row of a report's table, made from a Sculler record or an ms-swift one."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llm.reporting.task_details import TaskDetails

TUNING, EXPORT = "Tuning", "Export"
# Each label with its argument, which ms-swift names as we do.
GALORE_SETTINGS = {
    "GaLore rank": "galore_rank",
    "per parameter": "galore_optim_per_parameter",
    "with embeddings": "galore_with_embedding",
}


class Measure(NamedTuple):
    value: float
    # How it was measured. Only values of one protocol are ranked against each other.
    protocol: str = ""
    detail: str = ""


@dataclass
class Entry:
    name: str
    group: str
    kind: str
    # Both are keyed by `Column.key`.
    texts: dict[str, str] = field(default_factory=dict)
    measures: dict[str, Measure] = field(default_factory=dict)
    # Steps, with their training loss.
    curve: list[tuple[float, float]] = field(default_factory=list)
    details: list[TaskDetails] = field(default_factory=list)

    def set_texts(self, **texts: Any) -> None:
        """A value of None leaves its cell blank."""
        self.texts |= {key: _text(value) for key, value in texts.items() if value is not None}

    def set_measure(self, key: str, value: Any, protocol: str = "", detail: str = "") -> None:
        if value is not None and math.isfinite(number := float(value)):
            self.measures[key] = Measure(number, protocol, detail)

    def set_loss_curve(self, history: list[dict[str, Any]]) -> None:
        logs = [log for log in history if log.get("loss") is not None]
        points = ((float(log.get("step", n)), float(log["loss"])) for n, log in enumerate(logs, 1))
        self.curve = [point for point in points if all(map(math.isfinite, point))]


def settings_text(settings: dict[str, Any]) -> str:
    """Lists settings in one cell. True shows only the name, and False or None is left out."""
    return ", ".join(
        key if value is True else f"{key} {_text(value)}"
        for key, value in settings.items()
        if value is not None and value is not False
    )


def work_text(count: Any, unit: str, seconds: Any) -> str:
    return (
        "" if None in (count, seconds) else f"{float(count):,.0f} {unit} in {float(seconds):,.1f} s"
    )


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return " ".join(map(_text, value))
    return f"{value:g}" if isinstance(value, float) else str(value)
