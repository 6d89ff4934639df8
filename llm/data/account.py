"""What became of a source's rows: read = kept + dropped, by reason."""

import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from llm.display import printable

logger = logging.getLogger(__name__)

TRUNCATED, TOO_LONG = "shortened to fit", "too long"
_COUNTS = ("read", "kept", "truncated", "examples", "tokens", "supervised")
_MOST_PLACES, _MOST_KEYS = 5, 30
# The run's record lists the rows that are too long, since no key asked to leave them out.
_MOST_LONG_PLACES = 10_000


@dataclass
class RowAccount:
    """It holds only what JSON can, since caches and checkpoints store it."""

    read: int = 0
    kept: int = 0
    truncated: int = 0
    examples: int = 0
    tokens: int = 0
    supervised: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    # What is odd about rows that were kept, or about lines that are no rows.
    remarks: dict[str, int] = field(default_factory=dict)
    shapes: dict[str, int] = field(default_factory=dict)
    # The first places of each reason and remark.
    places: dict[str, list[str]] = field(default_factory=dict)
    unread_keys: list[str] = field(default_factory=list)
    # The keys that `columns` names, and whether any row has had each.
    columns: dict[str, bool] = field(default_factory=dict)
    fallbacks: list[str] = field(default_factory=list)

    def count(self, tally: dict[str, int], what: str, place: str) -> None:
        tally[what] = tally.get(what, 0) + 1
        if len(places := self.places.setdefault(what, [])) < _most_places(what):
            places.append(place)

    def add(self, other: "RowAccount") -> None:
        for name in _COUNTS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in ("dropped", "remarks", "shapes"):
            ours = getattr(self, name)
            for what, count in getattr(other, name).items():
                ours[what] = ours.get(what, 0) + count
        for what, places in other.places.items():
            self.places[what] = (self.places.get(what, []) + places)[: _most_places(what)]
        self.unread_keys = sorted({*self.unread_keys, *other.unread_keys})[:_MOST_KEYS]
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
        for tally, verb in ((self.dropped, "dropped, "), (self.remarks, "")):
            for what, count in tally.items():
                places = self.places.get(what, [])[:_MOST_PLACES]
                more = "; ..." if count > len(places) else ""
                yield f"{verb}{what} ({count:,}): {'; '.join(places)}{more}"
        if absent := [key for key, had in self.columns.items() if not had]:
            yield f"`columns` names keys that no row has: {', '.join(absent)}"
        if self.unread_keys:
            yield f"these keys are not read: {', '.join(self.unread_keys):.200}"

    def report(self, label: str) -> None:
        counted = (f"{count:,} {shape}" for shape, count in self.shapes.items())
        shapes = ", ".join(counted if len(self.shapes) > 1 else self.shapes)
        logger.info(
            f"{label} ({shapes}): {self.balance()}; {self.tokens:,} tokens, "
            f"{self.supervised:,} supervised"
        )
        for warning in self.warnings():
            logger.warning(printable(f"{label}: {warning.replace(f'{label}, ', '')}"))


def _most_places(what: str) -> int:
    return _MOST_LONG_PLACES if what == TOO_LONG else _MOST_PLACES
