"""A LoRA layer as one autograd node, which adds the update into the base product in place."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from llm.modeling.precision import compute_dtype


def fused_lora_forward(layer: Any) -> Callable[..., Tensor] | None:
    """The forward to give this PEFT layer, or None where it is more than plain LoRA."""
    if type(layer) is not lora.Linear or len(layer.lora_A) != 1 or layer.lora_variant:
        return None
    (adapter,) = layer.lora_A
    base, down, up = layer.base_layer, layer.lora_A[adapter], layer.lora_B[adapter]
    # Reading raw weights is right only where nothing quantizes, shards or hooks them.
    is_plain = all(
        type(part) in (nn.Linear, Conv1D)
        and type(part.weight) is nn.Parameter
        and not (part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part))
        for part in (base, down, up)
    )
    if is_plain and _is_frozen(base) and up.bias is None:
        return functools.partial(_forward, layer, adapter)
    return None


def _is_frozen(base: Any) -> bool:
    return not (base.weight.requires_grad or (base.bias is not None and base.bias.requires_grad))


def _forward(layer: Any, adapter: str, x: Tensor) -> Tensor:
    base = layer.base_layer
    is_on = layer.active_adapters == [adapter] and not (layer.disable_adapters or layer.merged)
    if not (is_on and _is_frozen(base)):  # either may change in the middle of a run
        return lora.Linear.forward(layer, x)
    weight = base.weight.T if isinstance(base, Conv1D) else base.weight
    dtype = compute_dtype(x)
    rows = x.reshape(-1, x.shape[-1]).to(dtype)
    dropped = layer.lora_dropout[adapter](rows)
    output = _Lora.apply(
        rows,
        None if dropped is rows else dropped,
        weight.to(dtype),
        None if base.bias is None else base.bias.to(dtype),
        layer.lora_A[adapter].weight.to(dtype),
        layer.lora_B[adapter].weight.to(dtype),
        layer.scaling[adapter],
    )
    return output.view(*x.shape[:-1], -1)


class _Lora(torch.autograd.Function):
    """x W' + bias + scale (x A') B'. All tensors have one dtype, so autocast changes nothing."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
    ) -> Tensor:
        source = x if dropped is None else dropped
        low = F.linear(source, down).mul_(scale)
        ctx.save_for_backward(source, low, weight, down, up)
        ctx.scale, ctx.has_dropout = scale, dropped is not None
        return F.linear(x, weight, bias).addmm_(low, up.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        source, low, weight, down, up = ctx.saved_tensors
        grad_low = (grad @ up).mul_(ctx.scale)
        grad_x = grad_dropped = None
        if ctx.needs_input_grad[0]:
            grad_x = grad @ weight
            if ctx.has_dropout:
                grad_dropped = grad_low @ down
            else:
                grad_x.addmm_(grad_low, down)
        return grad_x, grad_dropped, None, None, grad_low.T @ source, grad.T @ low, None
