"""RoPE, the rotary embedding, as one autograd node for the queries and the keys together."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from llm.modeling.ops.portable import TorchOps

_STOCK = "apply_rotary_pos_emb"


def fused_rope_forward(attention: nn.Module, kernels: TorchOps) -> Callable[..., Any] | None:
    """The module's own forward, calling our rotation. None if it calls no rotation by that name."""
    stock = inspect.unwrap(type(attention).forward)  # its wrapper only renames old keywords
    if _STOCK not in stock.__code__.co_names:
        return None
    # The rotation is a global of the model's file. A copy of the globals leaves other models be.
    names = stock.__globals__ | {_STOCK: functools.partial(_rotate, kernels)}
    own = types.FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)
    own.__kwdefaults__ = stock.__kwdefaults__
    return types.MethodType(own, attention)


def _rotate(
    kernels: TorchOps, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    size = cos.shape[-1]
    if size == query.shape[-1]:
        return _Rotation.apply(kernels, query, key, cos, sin)
    turned = _Rotation.apply(kernels, query[..., :size], key[..., :size], cos, sin)
    pairs = zip(turned, (query, key), strict=True)
    return tuple(torch.cat([start, whole[..., size:]], -1) for start, whole in pairs)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: TorchOps, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.kernels = kernels
        ctx.save_for_backward(cos, sin)
        return kernels.rotate(query, key, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, *ctx.kernels.rotate(grad_query, grad_key, cos, sin, -1), None, None
