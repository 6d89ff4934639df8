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


class Gate(NamedTuple):
    activation: Callable[[Tensor], Tensor]
    values: Tensor


def product(
    x: Tensor,
    weight: Callable[[torch.dtype], Tensor],
    bias: Tensor | None,
    update: Update | None = None,
    trained: Sequence[Tensor] = (),
    gate: Gate | None = None,
) -> Tensor:
    """x W' + bias + scale (x A') B'. `trained` are W's blocks of rows, if it needs a gradient.

    A gate multiplies x first, and that product is made again for the backward pass, not kept.
    """
    dtype = compute_dtype(x)
    rows = x.reshape(-1, x.shape[-1]).to(dtype)
    dropped = down = up = None
    if update:
        down, up, dropped = update.down.to(dtype), update.up.to(dtype), update.dropout(rows)
    output = _Product.apply(
        weight,
        update.scale if update else 1.0,
        gate and gate.activation,
        rows,
        gate and gate.values.reshape(rows.shape).to(dtype),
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
        activation: Any,
        x: Tensor,
        gate: Tensor | None,
        dropped: Tensor | None,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        *trained: Tensor,
    ) -> Tensor:
        rows = x if gate is None else activation(gate).mul_(x)
        output, low = F.linear(rows, weight(x.dtype), bias), None
        if down is not None and up is not None:
            low = F.linear(rows if dropped is None else dropped, down).mul_(scale)
            output.addmm_(low, up.T)
        ctx.reads_rows = bool(trained) or (low is not None and dropped is None)
        is_kept = ctx.reads_rows or gate is not None
        ctx.save_for_backward(x if is_kept else None, gate, dropped, low, down, up)
        ctx.weight, ctx.scale, ctx.activation = weight, scale, activation
        ctx.heights = [len(block) for block in trained]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, dropped, low, down, up = ctx.saved_tensors
        rows = x
        if gate is not None:
            with torch.enable_grad():
                opened = ctx.activation(gate := gate.detach().requires_grad_())
            rows = opened * x if ctx.reads_rows else None
        grad_x = grad @ ctx.weight(grad.dtype) if any(ctx.needs_input_grad[3:5]) else None
        grad_bias = grad.sum(0) if ctx.needs_input_grad[6] else None
        grad_gate = grad_dropped = grad_down = grad_up = None
        if low is not None:
            grad_low = (grad @ up).mul_(ctx.scale)
            grad_down, grad_up = grad_low.T @ (rows if dropped is None else dropped), grad.T @ low
            if grad_x is not None and dropped is not None:
                grad_dropped = grad_low @ down
            elif grad_x is not None:
                grad_x.addmm_(grad_low, down)
        blocks = (grad.T @ rows).split(ctx.heights) if ctx.heights else ()
        if gate is not None and grad_x is not None:
            (grad_gate,) = torch.autograd.grad(opened, gate, grad_x * x)
            grad_x.mul_(opened)
        gradients = (grad_x, grad_gate, grad_dropped, grad_bias, grad_down, grad_up, *blocks)
        return None, None, None, *gradients
