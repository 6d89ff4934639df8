"""PiSSA, on a base that stays as it is.

PiSSA trains each weight's largest components, and takes them out of the base. Here the adapter
has twice the rank: its first half is those components, and its second is their negative, which is
frozen. That is the same function, and an ordinary LoRA adapter for the original model.
"""

from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor

from llm.errors import InputError
from quantization.input_sites import weight_matrix


@torch.no_grad()
def init_factors(model: Any, rounds: int) -> None:
    for layer in _layers(model):
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        rank, base = len(down) // 2, layer.get_base_layer()
        if rank > (size := min(layer.in_features, layer.out_features)):
            raise InputError(f"pissa: a layer has only {size} components. Lower lora_rank to that.")
        if down.is_meta:
            continue
        weight = weight_matrix(base).float()
        if rounds:
            left, values, right = torch.svd_lowrank(weight, rank, niter=rounds)
            right = right.T
        else:
            left, values, right = torch.linalg.svd(weight, full_matrices=False)
        roots = (values[:rank] / layer.scaling["default"]).sqrt()
        left, right = left[:, :rank] * roots, right[:rank] * roots[:, None]
        down.copy_(torch.cat([right, right]))
        up.copy_(torch.cat([left, -left], 1))


def frozen_halves(model: Any) -> Iterator[tuple[Tensor, tuple[slice, slice]]]:
    """Each factor, and the part of it that must not change."""
    for layer in _layers(model):
        second = slice(layer.r["default"] // 2, None)
        yield layer.lora_A["default"].weight, (second, slice(None))
        yield layer.lora_B["default"].weight, (slice(None), second)


def _layers(model: Any) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, lora.Linear)]
