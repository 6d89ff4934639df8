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
# Their optimizers treat each weight by itself. Another might count its calls, or sum over all.
_KNOWN_PACKAGES = ("torch", "transformers", "bitsandbytes")

# A parameter group's list of weights, a place in it, and the piece that is there.
_Place = tuple[list[Tensor], int, WeightShard]


@torch.no_grad()
def step_in_fp32(optimizer: Any, pieces: Sequence[WeightShard], number: int) -> None:
    """`number` is the step's, and seeds the rounding, so a resumed run rounds alike."""
    if _package(optimizer) not in _KNOWN_PACKAGES:
        optimizer.step()
        return
    narrow = {p.weight: p for p in pieces if p.weight.dtype == torch.bfloat16}
    places = [
        (group["params"], index, narrow[weight])
        for group in optimizer.param_groups
        for index, weight in enumerate(group["params"])
        if weight in narrow and weight.grad is not None
    ]
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    gradients = {weight: weight.grad for weight in weights}
    try:
        # An optimizer skips the weights that have no gradient.
        for _, _, piece in places:
            piece.weight.grad = None
        optimizer.step()
        for weight in weights:
            weight.grad = None
        for bucket in _buckets(places):
            _step_widened(optimizer, bucket, gradients, number)
    finally:
        for weight, gradient in gradients.items():
            weight.grad = gradient


def _buckets(places: Sequence[_Place]) -> Iterator[list[_Place]]:
    """By the whole weights' sizes, so that all ranks cut alike."""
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
    """An fp32 copy of each weight takes its place in the optimizer, and its state."""
    for weights, index, piece in bucket:
        weights[index] = wide = piece.weight.detach().float()
        wide.grad = gradients[piece.weight].float()
        optimizer.state[wide] = state = optimizer.state[piece.weight]
        for name, value in state.items():
            if torch.is_tensor(value) and value.dtype == torch.bfloat16:
                state[name] = value.float()
    optimizer.step()
    for weights, index, piece in bucket:
        wide, weights[index] = weights[index], piece.weight
        wide.grad, state = None, optimizer.state.pop(wide)
        _narrow(wide, piece.weight, piece, f"{piece.name} {number}")
        # torch keeps its moments in the weight's dtype. The other packages choose their own.
        for name, value in state.items():
            if _package(optimizer) == "torch" and torch.is_tensor(value) and value.ndim:
                state[name] = torch.empty_like(value, dtype=torch.bfloat16)
                _narrow(value, state[name], piece, f"{piece.name} {number} {name}")


def _narrow(wide: Tensor, into: Tensor, piece: WeightShard, seed: str) -> None:
    place = (piece.shape, piece.offsets) if wide.shape == piece.weight.shape else ()
    local_tensor(into).copy_(round_stochastically(local_tensor(wide), torch.bfloat16, seed, *place))


def _package(optimizer: Any) -> str:
    return type(optimizer).__module__.partition(".")[0]
