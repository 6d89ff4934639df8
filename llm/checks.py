"""The result of a check that a run makes of what it relies on. `run.json` lists them all."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class CheckResult:
    """After a failed check, the run falls back to a path that is right, or it refuses to go on."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    # Why it failed or was skipped, as a clause.
    detail: str = ""
    # What was measured, and the tolerances.
    measured: dict[str, float] = field(default_factory=dict)
