"""Sums gradients over data-parallel ranks, in fp32 buckets, while the backward pass still runs.

torch's DistributedDataParallel averages in the weights' dtype and expects one backward pass for
each forward pass. Here a rank may have no micro-batch at all, and a shared prefix has its own pass.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from llm.parallel.ranks import Ranks

# With three or more ranks, the buckets' borders affect the rounding of the sums.
_BUCKET_BYTES = 2**26
# The bucket that starts last overlaps with nothing, so even an adapter's gradients make several.
_SMALL_BUCKETS = 8
# Each bucket that is being summed is an fp32 copy, so this limits the extra memory.
_MOST_IN_FLIGHT = 2


class GradientSum:
    """One step's sum. Every rank starts the same buckets in the same order: the last one first."""

    def __init__(self, weights: Sequence[Tensor], ranks: Ranks, device: torch.device) -> None:
        self.weights, self.ranks, self.device = weights, ranks, device
        size = min(_BUCKET_BYTES, sum(weight.nbytes for weight in weights) // _SMALL_BUCKETS)
        self._unstarted = list(_buckets(weights, size))
        self._in_flight: deque[_BucketSum] = deque()
        # The gradients of the started buckets. Their weights have none until `finish`.
        self._sums: dict[Tensor, Tensor] = {}
        self._reached: set[Tensor] = set()
        # The weights that the running backward pass has yet to reach.
        self._awaited: set[Tensor] | None = None
        self._hooks: list[Any] = []

    def overlap_next_backward(self) -> None:
        """Starts each bucket as soon as the next backward pass is done with its weights."""
        self._hooks = [w.register_post_accumulate_grad_hook(self._on_grad) for w in self.weights]

    def finish(self) -> None:
        """Gives each weight its summed gradient. One that no rank has reached gets None."""
        self.remove_hooks()
        while self._unstarted:
            self._start_next()
        while self._in_flight:
            self._in_flight.popleft().wait()
        count = len(self.weights)
        flags = [weight in self._reached for weight in self.weights]
        totals = self.ranks.total(flags + [weight.grad is not None for weight in self.weights])
        # A further backward pass, as in a user's hook, adds to buckets that have started already.
        late = list(itertools.compress(self.weights, totals[count:]))
        all_reduce_sum(None, gradients_of(late), self.device)
        for weight, was_reached in zip(self.weights, totals[:count], strict=True):
            if was_reached:
                summed = self._sums[weight]
                weight.grad = summed if weight.grad is None else summed.add_(weight.grad)

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _on_grad(self, weight: Tensor) -> None:
        if self._awaited is None:
            will_run = torch._C._will_engine_execute_node
            self._awaited = {w for w in self.weights if will_run(get_gradient_edge(w).node)}
        self._awaited.discard(weight)
        while self._unstarted and self._awaited.isdisjoint(self._unstarted[-1]):
            self._start_next()

    def _start_next(self) -> None:
        if len(self._in_flight) == _MOST_IN_FLIGHT:
            self._in_flight.popleft().wait()
        bucket = self._unstarted.pop()
        self._reached.update(weight for weight in bucket if weight.grad is not None)
        gradients = gradients_of(bucket)
        for weight, gradient in zip(bucket, gradients, strict=True):
            self._sums[weight], weight.grad = gradient, None
        self._in_flight.append(_BucketSum(None, gradients, self.device))


def all_reduce_sum(group: Any, tensors: Sequence[Tensor], device: torch.device) -> None:
    """Sums each tensor over the group's ranks, in place, one bucket after another."""
    for bucket in _buckets(tensors, _BUCKET_BYTES):
        _BucketSum(group, bucket, device).wait()


def gradients_of(weights: Sequence[Tensor]) -> list[Tensor]:
    """The weights' gradients. A weight that has none gets zeros."""
    for weight in weights:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
    return [weight.grad for weight in weights if weight.grad is not None]


class _BucketSum:
    """Starts an all-reduce of these tensors. `wait` writes the sums into them."""

    def __init__(self, group: Any, tensors: Sequence[Tensor], device: torch.device) -> None:
        self.tensors = tensors
        self.flat = torch.cat([each.flatten() for each in tensors]).to(device, torch.float32)
        self.work: Any = dist.all_reduce(self.flat, group=group, async_op=True)

    def wait(self) -> None:
        self.work.wait()
        parts = self.flat.split([each.numel() for each in self.tensors])
        sums = [part.view_as(each) for part, each in zip(parts, self.tensors, strict=True)]
        torch._foreach_copy_(list(self.tensors), sums)


def _buckets(tensors: Sequence[Tensor], size: int) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    filled = 0
    for tensor in tensors:
        bucket.append(tensor)
        filled += tensor.nbytes
        if filled >= size or tensor is tensors[-1]:
            yield bucket
            bucket, filled = [], 0
