"""Data parallelism under torchrun: each rank has the whole model and a part of each step."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from llm.errors import ScullerError

T = TypeVar("T")

_BUCKET_BYTES = 2**26


class Ranks:
    """What the processes of a run do together. In a single process, it is all trivial."""

    def __init__(self, device: torch.device) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.device = device
        self.rank = dist.get_rank() if joined else 0
        self.size = dist.get_world_size() if joined else 1

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def total(self, numbers: Sequence[float]) -> list[float]:
        return [sum(column) for column in zip(*self.gather(numbers), strict=True)]

    def on_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 alone. Every rank waits, and gets its result or its error."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = work()
            except (ScullerError, OSError) as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor.data, 0)

    def sum_gradients(self, weights: Sequence[Tensor]) -> None:
        if self.size == 1:
            return
        # A rank may have had no example in this step, or none that reached some weight.
        reached = self.total([weight.grad is not None for weight in weights])
        bucket: list[Tensor] = []
        filled = 0
        for weight, count in zip(weights, reached, strict=True):
            if count:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                bucket.append(weight.grad)
                filled += weight.grad.nbytes
            if bucket and (filled >= _BUCKET_BYTES or weight is weights[-1]):
                flat = torch.cat([gradient.flatten() for gradient in bucket]).float()
                dist.all_reduce(flat)
                parts = flat.split([gradient.numel() for gradient in bucket])
                for gradient, part in zip(bucket, parts, strict=True):
                    gradient.copy_(part.view_as(gradient))
                bucket, filled = [], 0
