"""The optimizer's step under `pure_bf16`.

bf16 has 8 bits of precision, so it would lose most updates of a weight, and Adam's second moment
could never decay. A few weights at a time are stepped in fp32, and rounded back stochastically.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from llm.modeling.stochastic_rounding import round_stochastically
from llm.parallel.weight_shard import WeightShard, local_tensor

_WEIGHTS_AT_ONCE = 2**25
# These packages' optimizers treat each weight separately, so they can be stepped in buckets.
_KNOWN_PACKAGES = ("torch", "transformers", "bitsandbytes", "apollo_torch")
_NARROW_STATE = ("torch", "apollo_torch")

# A parameter group's list of weights, an index into it, and the weight shard at that index.
_Place = tuple[list[Tensor], int, WeightShard]


@torch.no_grad()
def step_in_fp32(optimizer: Any, shards: Sequence[WeightShard], number: int) -> None:
    """The step's `number` seeds the rounding, so that a resumed run rounds in the same way."""
    if _package(optimizer) not in _KNOWN_PACKAGES:
        optimizer.step()
        return
    in_bf16 = {p.weight: p for p in shards if p.weight.dtype == torch.bfloat16}
    places = [
        (group["params"], index, in_bf16[weight])
        for group in optimizer.param_groups
        for index, weight in enumerate(group["params"])
        if weight in in_bf16 and weight.grad is not None
    ]
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    gradients = {weight: weight.grad for weight in weights}
    try:
        # An optimizer skips the weights that have no gradient.
        for _, _, shard in places:
            shard.weight.grad = None
        optimizer.step()
        for weight in weights:
            weight.grad = None
        for bucket in _buckets(places):
            _step_widened(optimizer, bucket, gradients, number)
    finally:
        for weight, gradient in gradients.items():
            weight.grad = gradient


def _buckets(places: Sequence[_Place]) -> Iterator[list[_Place]]:
    """Groups by the unsharded sizes, so that all ranks make the same buckets."""
    bucket: list[_Place] = []
    size = 0
    for place in places:
        if bucket and size + place[2].shape.numel() > _WEIGHTS_AT_ONCE:
            yield bucket
            bucket, size = [], 0
        bucket.append(place)
        size += place[2].shape.numel()
    if bucket:
        yield bucket


def _step_widened(
    optimizer: Any, bucket: Sequence[_Place], gradients: dict[Tensor, Tensor], number: int
) -> None:
    """Steps fp32 copies of these weights, which replace them in the optimizer meanwhile."""
    for weights, index, shard in bucket:
        weights[index] = wide = shard.weight.detach().float()
        wide.grad = gradients[shard.weight].float()
        optimizer.state[wide] = state = optimizer.state[shard.weight]
        for name, value in state.items():
            if torch.is_tensor(value) and value.dtype == torch.bfloat16:
                state[name] = value.float()
    optimizer.step()
    for weights, index, shard in bucket:
        wide, weights[index] = weights[index], shard.weight
        wide.grad, state = None, optimizer.state.pop(wide)
        _round_into(wide, shard.weight, shard, f"{shard.name} {number}")
        # torch keeps its moments in the weight's dtype. The other packages choose their own.
        for name, value in state.items():
            if _package(optimizer) in _NARROW_STATE and torch.is_tensor(value) and value.ndim:
                state[name] = torch.empty_like(value, dtype=torch.bfloat16)
                _round_into(value, state[name], shard, f"{shard.name} {number} {name}")


def _round_into(wide: Tensor, into: Tensor, shard: WeightShard, seed: str) -> None:
    place = (shard.shape, shard.offsets) if wide.shape == shard.weight.shape else ()
    local_tensor(into).copy_(round_stochastically(local_tensor(wide), torch.bfloat16, seed, *place))


def _package(optimizer: Any) -> str:
    """The package of its class. For a subclass of ours, it is that of the parent."""
    packages = (cls.__module__.partition(".")[0] for cls in type(optimizer).__mro__)
    return next(package for package in packages if package != "llm")
