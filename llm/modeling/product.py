"""A linear layer and any low-rank update as one autograd node, which keeps no copy of the weight.

The weight comes from a function, once in each pass, so it may be unpacked or joined on the way.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from llm.modeling.precision import compute_dtype


class Update(NamedTuple):
    down: Tensor
    up: Tensor
    scale: float
    dropout: Callable[[Tensor], Tensor]


def product(
    x: Tensor,
    weight: Callable[[torch.dtype], Tensor],
    bias: Tensor | None,
    update: Update | None = None,
    trained: Sequence[Tensor] = (),
) -> Tensor:
    """x W' + bias + scale (x A') B'. `trained` are W's blocks of rows, if it needs a gradient."""
    dtype = compute_dtype(x)
    rows = x.reshape(-1, x.shape[-1]).to(dtype)
    dropped = down = up = None
    if update:
        down, up, dropped = update.down.to(dtype), update.up.to(dtype), update.dropout(rows)
    output = _Product.apply(
        weight,
        update.scale if update else 1.0,
        rows,
        None if dropped is rows else dropped,
        None if bias is None else bias.to(dtype),
        down,
        up,
        *trained,
    )
    return output.view(*x.shape[:-1], -1)


class _Product(torch.autograd.Function):
    """All operands have one dtype, so autocast changes nothing. Sums are made in place."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: Callable[[torch.dtype], Tensor],
        scale: float,
        x: Tensor,
        dropped: Tensor | None,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        *trained: Tensor,
    ) -> Tensor:
        output, source, low = F.linear(x, weight(x.dtype), bias), None, None
        if down is not None and up is not None:
            source = x if dropped is None else dropped
            low = F.linear(source, down).mul_(scale)
            output.addmm_(low, up.T)
        ctx.save_for_backward(x if trained else None, source, low, down, up)
        ctx.weight, ctx.scale, ctx.has_dropout = weight, scale, dropped is not None
        ctx.heights = [len(block) for block in trained]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, source, low, down, up = ctx.saved_tensors
        grad_x = grad @ ctx.weight(grad.dtype) if ctx.needs_input_grad[2] else None
        grad_bias = grad.sum(0) if ctx.needs_input_grad[4] else None
        grad_dropped = grad_down = grad_up = None
        if low is not None:
            grad_low = (grad @ up).mul_(ctx.scale)
            grad_down, grad_up = grad_low.T @ source, grad.T @ low
            if grad_x is not None and ctx.has_dropout:
                grad_dropped = grad_low @ down
            elif grad_x is not None:
                grad_x.addmm_(grad_low, down)
        blocks = (grad.T @ x).split(ctx.heights) if ctx.heights else ()
        return None, None, grad_x, grad_dropped, grad_bias, grad_down, grad_up, *blocks
