"""Draws a run's curves."""

from pathlib import Path
from typing import Any


def plot_loss(history: list[dict[str, Any]], folder: Path) -> None:
    """Writes a picture of each curve in the log."""
