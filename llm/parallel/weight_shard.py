"""A rank's piece of a weight, and where it lies in the whole."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class WeightShard:
    name: str
    weight: Any
    # Of the whole weight.
    shape: torch.Size
    offsets: tuple[int, ...]
    # Whether no lower rank has the same piece. Only those count in a norm, and are saved.
    is_first: bool = True

    @classmethod
    def whole(cls, name: str, weight: Tensor, is_first: bool = True) -> "WeightShard":
        return cls(name, weight, weight.shape, (0,) * weight.ndim, is_first)

    def cut(self, whole: Tensor) -> Tensor:
        """Our part of a tensor of the whole weight's shape."""
        sizes = zip(self.offsets, local_tensor(self.weight).shape, strict=True)
        return whole[tuple(slice(start, start + size) for start, size in sizes)]


def local_tensor(tensor: Any) -> Tensor:
    """What this rank holds of a tensor that may be sharded. Writing to it changes the tensor."""
    with torch.no_grad():
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()
