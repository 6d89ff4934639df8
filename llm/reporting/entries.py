"""A row of a report, whichever tool's record it comes from."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

TUNING, EXPORT = "Tuning", "Export"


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
    # By column.
    texts: dict[str, str] = field(default_factory=dict)
    measures: dict[str, Measure] = field(default_factory=dict)
    # Steps, with their training loss.
    curve: list[tuple[float, float]] = field(default_factory=list)

    def say(self, **texts: Any) -> None:
        """None is missing, and stays blank."""
        self.texts |= {key: _text(value) for key, value in texts.items() if value is not None}

    def measure(self, key: str, value: Any, protocol: str = "", detail: str = "") -> None:
        if value is not None and math.isfinite(number := float(value)):
            self.measures[key] = Measure(number, protocol, detail)

    def trace(self, history: list[dict[str, Any]]) -> None:
        logs = [log for log in history if log.get("loss") is not None]
        points = ((float(log.get("step", n)), float(log["loss"])) for n, log in enumerate(logs, 1))
        self.curve = [point for point in points if all(map(math.isfinite, point))]


def settings_text(settings: dict[str, Any]) -> str:
    """A switch that is on stands as its name, and one that is off is left out."""
    shown = {
        key: value for key, value in settings.items() if value is not None and value is not False
    }
    return ", ".join(
        key if value is True else f"{key} {_text(value)}" for key, value in shown.items()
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
