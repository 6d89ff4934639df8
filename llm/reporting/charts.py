"""The page's charts, as SVG: loss curves, and quality plotted against speed, memory and size."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape

from llm.reporting.tables import SCORES, Column, Table

Point = tuple[float, float]

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 380, 270, 56, 16, 12, 44
_MAX_POINTS = 150
_QUALITY = ("eval_loss", *(column.key for column in SCORES), "train_loss")
# Speed, memory and size. Each is plotted from the first of its columns that has values.
_COSTS = (("tokens", "samples", "inference"), ("memory",), ("size", "trained"))
COLORS = 10


def charts_of(table: Table) -> Iterator[tuple[str, str]]:
    """Yields the title of the score that each chart plots ("" for the loss curves), and its SVG."""
    curves = {n: _downsampled(entry.curve) for n, entry in enumerate(table.entries) if entry.curve}
    if curves:
        yield "", _figure(table, curves, "Step", "Training loss", "")
    columns = {column.key: column for column in table.columns}
    known = {key for entry in table.entries for key in entry.measures} & columns.keys()
    costs = filter(None, (next((key for key in keys if key in known), None) for keys in _COSTS))
    for cost in costs:
        for quality in (key for key in _QUALITY if key in known):
            if figure := _scatter(table, columns[cost], columns[quality]):
                yield columns[quality].title, figure


def _scatter(table: Table, cost: Column, quality: Column) -> str:
    pairs = {
        number: (entry.measures[cost.key], entry.measures[quality.key])
        for number, entry in enumerate(table.entries)
        if {cost.key, quality.key} <= entry.measures.keys()
    }
    if not pairs:
        return ""
    commonest = Counter((x.protocol, y.protocol) for x, y in pairs.values()).most_common(1)[0][0]
    points = {
        n: [(x.value, y.value)]
        for n, (x, y) in pairs.items()
        if (x.protocol, y.protocol) == commonest
    }
    others = len(pairs) - len(points)
    caption = f"Not shown: {others} measured in another way." if others else ""
    return _figure(table, points, cost.title, quality.title, caption)


def _downsampled(curve: Sequence[Point]) -> list[Point]:
    size = math.ceil(len(curve) / _MAX_POINTS)
    runs = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(run[-1][0], statistics.fmean(loss for _, loss in run)) for run in runs]


def _figure(
    table: Table, series: dict[int, list[Point]], x_label: str, y_label: str, caption: str
) -> str:
    xs, ys = (
        _ticks([point[axis] for each in series.values() for point in each]) for axis in (0, 1)
    )
    bottom, right = _HEIGHT - _BOTTOM, _WIDTH - _RIGHT

    def x_of(value: float) -> float:
        return round(_LEFT + (value - xs[0]) / (xs[-1] - xs[0]) * (right - _LEFT), 1)

    def y_of(value: float) -> float:
        return round(bottom - (value - ys[0]) / (ys[-1] - ys[0]) * (bottom - _TOP), 1)

    parts = [f'<path class="grid" d="M{_LEFT} {y_of(y)}H{right}"/>' for y in ys]
    parts += [f'<text class="y" x="{_LEFT - 6}" y="{y_of(y) + 4}">{y:,.6g}</text>' for y in ys]
    parts += [f'<text x="{x_of(x)}" y="{bottom + 16}">{x:,.7g}</text>' for x in xs]
    parts.append(f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 8}">{x_label}</text>')
    parts.append(
        f'<text transform="translate(11 {(_TOP + bottom) / 2}) rotate(-90)">{y_label}</text>'
    )
    for number, points in series.items():
        tag = f'class="c{number % COLORS}" data-run="{number}"'
        title, (x, y) = escape(table.entries[number].name), points[0]
        if points[1:]:
            path = " ".join(f"{x_of(x)},{y_of(y)}" for x, y in points)
            parts.append(f'<polyline {tag} points="{path}"><title>{title}</title></polyline>')
        else:
            place = f'cx="{x_of(x)}" cy="{y_of(y)}" r="5"'
            parts.append(f"<circle {tag} {place}><title>{title}: {x:.4g}, {y:.4g}</title></circle>")
    box = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{y_label} against {x_label}"'
    return f"<svg {box}>{''.join(parts)}</svg><figcaption>{caption}</figcaption>"


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that span the values."""
    low, high = min(values), max(values)
    span = max(high - low, abs(high) * 1e-3) or 1.0
    unit = 10 ** math.floor(math.log10(span / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 5)
    first = math.floor(low / step)
    return [number * step for number in range(first, max(math.ceil(high / step), first + 1) + 1)]
