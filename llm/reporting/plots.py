"""Draws a run's curves."""

import logging
import math
import re
import statistics
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

Curve = dict[int, float]

# A smoothed point is the mean of about this share of the log.
_SMOOTHING = 0.05


def plot_loss(history: list[dict[str, Any]], folder: Path) -> None:
    """Writes a picture of the training loss, and one each of the dev loss and accuracy."""
    if not any("train_loss" in entry or "loss" in entry for entry in history):
        return
    if loss := _curve(history, "loss"):
        curves = {"logged": loss} | _smoothed(loss)
        _draw(curves, "training loss", folder / "training_loss.png", fades_first=len(curves) > 1)
    else:
        logger.warning("plot_loss has no training loss to draw. Lower logging_steps.")
    keys = dict.fromkeys(key for entry in history for key in entry)
    for metric in ("loss", "accuracy"):
        found = filter(None, (re.fullmatch(rf"eval_(?:(.+)_)?{metric}", key) for key in keys))
        if curves := {key[1] or "all dev data": _curve(history, key[0]) for key in found}:
            _draw(curves, f"dev {metric}", folder / f"training_eval_{metric}.png")


def _curve(history: list[dict[str, Any]], key: str) -> Curve:
    """A value that is not finite leaves a gap."""
    points = {entry["step"]: entry[key] for entry in history if key in entry}
    return {
        step: y if y is not None and math.isfinite(y) else math.nan for step, y in points.items()
    }


def _smoothed(curve: Curve) -> dict[str, Curve]:
    """A centred mean, which does not lag behind the curve. A short log gets none."""
    steps = [step for step, value in curve.items() if not math.isnan(value)]
    if not (radius := min(round(len(steps) * _SMOOTHING / 2), 100)):
        return {}
    losses = [curve[step] for step in steps]
    means = {
        steps[index]: statistics.fmean(losses[index - radius : index + radius + 1])
        for index in range(radius, len(steps) - radius)
    }
    return {f"mean of {2 * radius + 1} logs": means}


def _draw(curves: dict[str, Curve], label: str, path: Path, fades_first: bool = False) -> None:
    # A bare Figure needs no display, and leaves pyplot's global state alone.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for number, (name, curve) in enumerate(curves.items()):
        style: dict[str, Any] = {"marker": "o", "markersize": 4} if len(curve) <= 20 else {}
        if fades_first:
            style |= {"color": "C0", "alpha": 1 if number else 0.3}
        axes.plot(list(curve), list(curve.values()), label=name, **style)
    axes.set(xlabel="step", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if len(curves) > 1:
        axes.legend(frameon=False)
    figure.savefig(path, dpi=150)
