"""A run's checks of what it relies on, and its fallbacks. `run.json` lists them all."""

import logging
from dataclasses import dataclass, field
from typing import Literal

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckResult:
    """After a failed check, the run falls back to a path that is right, or it refuses to go on."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    # Why it failed or was skipped, as a clause.
    detail: str = ""
    # What was measured, and the tolerances.
    measured: dict[str, float] = field(default_factory=dict)


def record_fallback(fallbacks: list[str], fallback: str) -> None:
    """Warns of a fallback once, and keeps it for the run's record."""
    if fallback not in fallbacks:
        logger.warning(fallback)
        fallbacks.append(fallback)
