"""Named figures that add up over micro-batches, steps and ranks."""

from collections.abc import Iterable, Mapping
from typing import Any


class Metrics(dict[str, Any]):
    """Numbers or scalar tensors. Each is a sum, unless its name starts with `min_` or `max_`."""

    def __missing__(self, name: str) -> int:
        return 0

    @classmethod
    def combining(cls, parts: Iterable[Mapping[str, Any]]) -> "Metrics":
        total = cls()
        for part in parts:
            total.add(part)
        return total

    def add(self, other: Mapping[str, Any]) -> None:
        for name, value in other.items():
            if name in self and is_extreme(name):
                self[name] = (min if name.startswith("min_") else max)(self[name], value)
            else:
                self[name] = self[name] + value


def is_extreme(name: str) -> bool:
    return name.startswith(("min_", "max_"))
