"""Counts what happened to a source's rows: rows read = rows kept + rows dropped, by reason."""

import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from llm.display import printable

logger = logging.getLogger(__name__)

TRUNCATED, TOO_LONG, PAST_LIMIT = "shortened to fit", "too long", "past max_samples"
_COUNTS = ("read", "kept", "truncated", "examples", "tokens", "supervised")
_MAX_PLACES, _MAX_KEYS = 5, 30
# run.json lists the rows that are too long, because the user never asked to drop them.
_MAX_PLACES_OF = {TOO_LONG: 10_000}


@dataclass
class RowAccount:
    """Caches and checkpoints store this as JSON, so the names of its fields must not change."""

    read: int = 0
    kept: int = 0
    truncated: int = 0
    examples: int = 0
    tokens: int = 0
    supervised: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    # Warnings about rows that were kept, or about lines that are not rows, with their counts.
    remarks: dict[str, int] = field(default_factory=dict)
    # How many rows have each schema, such as `instruction/output`.
    shapes: dict[str, int] = field(default_factory=dict)
    # The file and line of the first few rows of each drop reason and each remark.
    places: dict[str, list[str]] = field(default_factory=dict)
    unread_keys: list[str] = field(default_factory=list)
    # The keys that `columns` names, and whether any row has had each.
    columns: dict[str, bool] = field(default_factory=dict)
    fallbacks: list[str] = field(default_factory=list)

    def count(self, tally: dict[str, int], what: str, place: str) -> None:
        """Adds one row to `tally`, which is `self.dropped` or `self.remarks`."""
        tally[what] = tally.get(what, 0) + 1
        if len(places := self.places.setdefault(what, [])) < _MAX_PLACES_OF.get(what, _MAX_PLACES):
            places.append(place)

    def add(self, other: "RowAccount") -> None:
        for name in _COUNTS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in ("dropped", "remarks", "shapes"):
            ours, theirs = getattr(self, name), getattr(other, name)
            ours.update({what: ours.get(what, 0) + count for what, count in theirs.items()})
        for what, places in other.places.items():
            self.places[what] = (self.places.get(what, []) + places)[
                : _MAX_PLACES_OF.get(what, _MAX_PLACES)
            ]
        self.unread_keys = sorted({*self.unread_keys, *other.unread_keys})[:_MAX_KEYS]
        self.columns |= {k: had or self.columns.get(k, False) for k, had in other.columns.items()}
        self.fallbacks = sorted({*self.fallbacks, *other.fallbacks})

    def copy(self) -> "RowAccount":
        return RowAccount(**dataclasses.asdict(self))

    def summary(self) -> dict[str, Any]:
        return {
            "rows_read": self.read,
            "rows_kept": self.kept,
            "rows_truncated": self.truncated,
            "rows_dropped": dict(self.dropped),
            **({"rows_too_long": self.places[TOO_LONG]} if TOO_LONG in self.places else {}),
            "remarks": {what: count for what, count in self.remarks.items() if what != TRUNCATED},
            "examples": self.examples,
            "tokens": self.tokens,
            "supervised_tokens": self.supervised,
        }

    def balance(self) -> str:
        reasons = ", ".join(f"{count:,} {why}" for why, count in self.dropped.items())
        dropped = f"{sum(self.dropped.values()):,} dropped" + (f" ({reasons})" if reasons else "")
        return f"{self.read:,} rows read = {self.kept:,} kept + {dropped}"

    def warnings(self) -> Iterator[str]:
        # The user asked to leave out the rows past max_samples, and `balance` counts them.
        unasked = {why: count for why, count in self.dropped.items() if why != PAST_LIMIT}
        for tally, verb in ((unasked, "dropped, "), (self.remarks, "")):
            for what, count in tally.items():
                yield f"{verb}{what} ({count:,}): {first_places(self.places.get(what, []), count)}"
        if absent := [key for key, had in self.columns.items() if not had]:
            yield f"`columns` names keys that no row has: {', '.join(absent)}"
        if self.unread_keys:
            yield f"these keys are not read: {', '.join(self.unread_keys):.200}"

    def report(self, label: str, prompt_tokens: int | None = None) -> None:
        """`prompt_tokens` is for rows whose replies only stand in for sampled ones."""
        counted = (f"{count:,} {shape}" for shape, count in self.shapes.items())
        shapes = ", ".join(counted if len(self.shapes) > 1 else self.shapes)
        tokens = f"{self.tokens:,} tokens, {self.supervised:,} supervised"
        if prompt_tokens is not None:
            tokens = f"{prompt_tokens:,} prompt tokens"
        logger.info(f"{label} ({shapes}): {self.balance()}; {tokens}")
        self.warn(label)

    def warn(self, label: str) -> None:
        for warning in self.warnings():
            logger.warning(printable(f"{label}: {warning.replace(f'{label}, ', '')}"))


def first_places(places: list[str], count: int) -> str:
    """The locations of the first few of `count` rows, for a message."""
    shown = places[:_MAX_PLACES]
    return "; ".join([*shown, "..."] if count > len(shown) else shown)
