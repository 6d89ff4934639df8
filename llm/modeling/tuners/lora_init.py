"""PiSSA, OLoRA and LoRA-GA, on a base that stays as it is.

Each starts LoRA's factors at values whose product is not zero, and takes that product out of the
base. Here the adapter has twice the rank: its first half is those factors, and its second is their
negative, which is frozen. That is the same function, and an ordinary adapter for the original base.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor

from llm.arguments import ModelArgument
from llm.errors import InputError
from quantization.input_sites import weight_matrix


@torch.no_grad()
def init_from_weights(model: Any, args: ModelArgument) -> None:
    """PiSSA's or OLoRA's start. LoRA-GA's needs data, so only its rank is checked here."""
    for layer in _layers(model):
        rank, size = _rank(layer), min(layer.in_features, layer.out_features)
        if rank > (most := size // 2 if args.lora_ga else size):
            raise InputError(
                f"{args.lora_init}: a layer has only {size} components. Lower lora_rank to {most}."
            )
        if args.lora_ga or layer.lora_A["default"].weight.is_meta:
            continue
        weight = weight_matrix(layer.get_base_layer()).float()
        if args.olora:
            left, right = torch.linalg.qr(weight)
            _set_factors(layer, left[:, :rank], right[:rank])
            continue
        if args.pissa_iter:
            left, values, right = torch.svd_lowrank(weight, rank, niter=args.pissa_iter)
            right = right.T
        else:
            left, values, right = torch.linalg.svd(weight, full_matrices=False)
        roots = (values[:rank] / layer.scaling["default"]).sqrt()
        _set_factors(layer, left[:, :rank] * roots, right[:rank] * roots[:, None])


def init_from_gradients(model: Any, backward: Callable[[], None], gamma: float) -> None:
    """LoRA-GA's start, from the gradient that the base's weights would get in `backward`.

    A has the gradient's first right singular vectors, and B its next left ones.
    """
    gradients: dict[Any, Tensor] = {}  # in host memory, since they are as large as the model

    def add(layer: Any, inputs: Tensor, output_gradient: Tensor) -> None:
        outputs = output_gradient.flatten(0, -2)
        gradient = (outputs.T @ inputs.flatten(0, -2).to(outputs.dtype)).cpu()
        gradients[layer] = gradients.get(layer, 0) + gradient

    def watch(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        output.register_hook(functools.partial(add, layer, inputs[0].detach()))

    with ExitStack() as hooks:
        for layer in _layers(model):
            hooks.enter_context(layer.register_forward_hook(watch))
        backward()
    while gradients:
        layer, gradient = gradients.popitem()
        if not gradient.isfinite().all():
            raise InputError("lora_ga: the gradient is not finite. Use bf16 or fp32, not fp16.")
        gradient, rank = gradient.to(layer.lora_A["default"].weight.device).float(), _rank(layer)
        left, _, right = torch.svd_lowrank(gradient, min(4 * rank, *gradient.shape), niter=4)
        scale = layer.out_features**0.25 / gamma**0.5
        _set_factors(layer, left[:, rank : 2 * rank] * scale, right.T[:rank] * scale)


def frozen_halves(model: Any) -> Iterator[tuple[Tensor, tuple[slice, slice]]]:
    """Each factor, and the part of it that must not change."""
    for layer in _layers(model):
        second = slice(_rank(layer), None)
        yield layer.lora_A["default"].weight, (second, slice(None))
        yield layer.lora_B["default"].weight, (slice(None), second)


@torch.no_grad()
def _set_factors(layer: Any, left: Tensor, right: Tensor) -> None:
    layer.lora_A["default"].weight.copy_(torch.cat([right, right]))
    layer.lora_B["default"].weight.copy_(torch.cat([left, -left], 1))


def _rank(layer: Any) -> int:
    return layer.r["default"] // 2


def _layers(model: Any) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, lora.Linear)]
