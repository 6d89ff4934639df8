"""The part of a weight that one rank holds, and its position in the full weight."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class WeightShard:
    name: str
    weight: Any
    # The full weight's shape, and where this shard starts in each of its dimensions.
    shape: torch.Size
    offsets: tuple[int, ...]
    # False if a lower rank has the same shard. Such copies are not saved or counted in a norm.
    is_first: bool = True

    def cut(self, whole: Tensor) -> Tensor:
        """This shard's slice of a tensor that has the full weight's shape."""
        sizes = zip(self.offsets, local_tensor(self.weight).shape, strict=True)
        return whole[tuple(slice(start, start + size) for start, size in sizes)]


def local_tensor(tensor: Any) -> Tensor:
    """What this rank holds of a tensor that may be sharded. Writing to it changes the tensor."""
    with torch.no_grad():
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()
