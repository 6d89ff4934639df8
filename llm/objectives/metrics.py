"""Named figures that add up over micro-batches, steps and ranks."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch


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
                # Python's own `min` would make the host wait for a tensor's device.
                low, high = (torch.fmin, torch.fmax) if torch.is_tensor(value) else (min, max)
                self[name] = (low if name.startswith("min_") else high)(self[name], value)
            else:
                self[name] = self[name] + value


def is_extreme(name: str) -> bool:
    return name.startswith(("min_", "max_"))
