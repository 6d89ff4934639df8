"""The rotary embedding as one autograd node, which turns each half in place of copying it."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_STOCK = "apply_rotary_pos_emb"


def fused_rope_forward(attention: nn.Module) -> Callable[..., Any] | None:
    """The module's own forward, calling our rotation. None if it calls no rotation by that name."""
    stock = inspect.unwrap(type(attention).forward)  # its wrapper only renames old keywords
    if _STOCK not in stock.__code__.co_names:
        return None
    # The rotation is a global of the model's file. A copy of the globals leaves other models be.
    names = stock.__globals__ | {_STOCK: _rotate_both}
    own = types.FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)
    own.__kwdefaults__ = stock.__kwdefaults__
    return types.MethodType(own, attention)


def _rotate_both(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    size = cos.shape[-1]
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)[..., : size // 2]

    def rotate(x: Tensor) -> Tensor:
        if size == x.shape[-1]:
            return _Rotation.apply(x, cos, sin)
        return torch.cat([_Rotation.apply(x[..., :size], cos, sin), x[..., size:]], -1)

    return rotate(query), rotate(key)


def _turn(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    turned = x * cos
    (first, second), (new_first, new_second) = x.chunk(2, -1), turned.chunk(2, -1)
    new_first.addcmul_(second, sin, value=-sign)
    new_second.addcmul_(first, sin, value=sign)
    return turned


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, sin, -1), None, None
