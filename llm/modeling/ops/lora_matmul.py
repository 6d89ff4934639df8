"""Linear layers that read one input, with their low-rank updates, as one autograd node.

The node saves no copy of a weight. It calls a function for each weight, in the forward pass and
again in the backward pass, so the weight may be dequantized, concatenated or cast on the way.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llm.modeling.ops.portable import TORCH_OPS, Activation, TorchOps
from llm.modeling.precision import compute_dtype


class LoraUpdate(NamedTuple):
    """LoRA's A as [rank, inputs], and its B as [outputs, rank]."""

    down: Tensor
    up: Tensor
    scale: float


class Projection(NamedTuple):
    """x W' + bias + scale (x A') B'. `weight` gives W as [outputs, inputs].

    It is told the compute dtype, to dequantize to. A float weight may keep its own dtype.
    """

    weight: Callable[[torch.dtype], Tensor]
    bias: Tensor | None = None
    update: LoraUpdate | None = None
    # If W is trained: the parameters that make up its rows, in order.
    trained: Sequence[Tensor] = ()


class Gate(NamedTuple):
    activation: Activation
    values: Tensor


class NormInput(NamedTuple):
    """What an RMS norm was given. The norm saves it anyway, so its output need not be saved too."""

    x: Tensor
    gain: Tensor
    epsilon: float

    def attach_to(self, output: Tensor) -> None:
        vars(output)["norm_input"] = self, output._version

    @staticmethod
    def of(output: Tensor) -> "NormInput | None":
        """None if it is not a norm's output, or was changed in place since."""
        found, version = vars(output).get("norm_input", (None, None))
        return found if found and version == output._version else None


def project(
    x: Tensor,
    projections: Sequence[Projection],
    ops: TorchOps = TORCH_OPS,
    gate: Gate | None = None,
    dropped: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Each projection of `x`, from [..., inputs] to [..., outputs]. All updates have one scale.

    With a `gate`, the input is `activation(gate.values) * x`, which the backward pass recomputes.
    If `dropped` is given, it is `x` after dropout, and the LoRA updates read it instead.
    """
    updates = [each.update for each in projections if each.update]
    return _Projections.apply(
        projections,
        ops,
        gate and gate.activation,
        x,
        gate and gate.values,
        dropped,
        *[each.bias for each in projections],
        *[update.down for update in updates],
        *[update.up for update in updates],
        *[block for each in projections for block in each.trained],
    )


class _Projections(torch.autograd.Function):
    """The casts and reshapes are inside, since each would otherwise be a node of its own.

    The LoRA A matrices are stacked, so that one matrix multiplication serves them all.
    """

    @staticmethod
    def forward(
        ctx: Any,
        projections: Sequence[Projection],
        ops: TorchOps,
        activation: Activation | None,
        x: Tensor,
        gate: Tensor | None,
        dropped: Tensor | None,
        *_: Tensor | None,
    ) -> tuple[Tensor, ...]:
        ctx.projections, ctx.ops, ctx.activation = projections, ops, activation
        ctx.shape, dtype, norm = x.shape, compute_dtype(x), NormInput.of(x)
        rows = x = _as_rows(x, dtype)
        if activation and gate is not None:
            gate = _as_rows(gate, dtype)
            rows = ops.gate(activation, gate, x)
        if dropped is not None:
            dropped = _as_rows(dropped, dtype)

        down = low = None
        ups: list[Tensor] = []
        if updates := [each.update for each in projections if each.update]:
            down, ups = _factors(updates, updates[0].down.dtype if ops.has_own_matmul else dtype)
            low = rows.new_empty(rows.shape[0], down.shape[0])
            ops.matmul(
                low, [(rows if dropped is None else dropped, down.T)], None, updates[0].scale
            )
        factors = zip(_by_rank(low, ups), ups, strict=True)

        outputs = []
        for each in projections:
            weight = each.weight(dtype)
            # Not a view, since a model may change it in place.
            outputs.append(rows.new_empty(*ctx.shape[:-1], weight.shape[0]))
            terms = [(rows, weight.T)]
            if each.update:
                own_low, up = next(factors)
                terms.append((own_low, up.T))
            ops.matmul(outputs[-1].view(-1, weight.shape[0]), terms, each.bias)

        is_read = any(each.trained for each in projections) or (updates and dropped is None)
        kept = x if is_read or gate is not None else None
        gain = None
        if norm and kept is not None:
            kept, gain, ctx.epsilon = norm
        ctx.save_for_backward(kept, gain, gate, dropped, low, down, *ups)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, gain, gate, dropped, low, down, *ups = ctx.saved_tensors
        projections, ops = ctx.projections, ctx.ops
        if gain is not None:
            rows = _as_rows(ops.rms_norm(rows, gain, ctx.epsilon)[0], grads[0].dtype)
        grads = tuple(grad.reshape(-1, grad.shape[-1]) for grad in grads)
        pairs = list(zip(projections, grads, strict=True))

        adapted = [(each.update, grad) for each, grad in pairs if each.update]
        if adapted:
            grad_low = torch.empty_like(low)
            for (update, grad), up, own in zip(adapted, ups, _by_rank(grad_low, ups), strict=True):
                ops.matmul(own, [(grad, up)], None, update.scale)

        grad_x = grad_gate = grad_dropped = None
        if ctx.needs_input_grad[3] or ctx.needs_input_grad[4]:
            grad_x = grads[0].new_empty(len(grads[0]), ctx.shape[-1])
            through_base = ((grad, each.weight(grad.dtype)) for each, grad in pairs)
            through_lora = [(grad_low, down)] if adapted else []
            if through_lora and dropped is not None:
                grad_dropped, through_lora = ops.matmul(torch.empty_like(grad_x), through_lora), []
            ops.matmul(grad_x, chain(through_base, through_lora))

        if gate is not None and grad_x is not None:
            rows, grad_gate, grad_x = ops.gate_backward(ctx.activation, gate, rows, grad_x)
        elif gate is not None:
            rows = ops.gate(ctx.activation, gate, rows)

        grad_inputs = [
            g if g is None else g.view(ctx.shape) for g in (grad_x, grad_gate, grad_dropped)
        ]
        needs_bias = ctx.needs_input_grad[6 : 6 + len(grads)]
        grad_weights = [
            g.sum(0) if needs else None for g, needs in zip(grads, needs_bias, strict=True)
        ]
        if adapted:
            read, dtype = rows if dropped is None else dropped, adapted[0][0].down.dtype
            grad_down = ops.weight_gradient(grad_low, read, dtype)
            grad_weights += _by_rank(grad_down, ups, dim=0)
            for (update, grad), own in zip(adapted, _by_rank(low, ups), strict=True):
                grad_weights.append(ops.weight_gradient(grad, own, update.up.dtype))
        for each, grad in pairs:
            if each.trained:
                whole = ops.weight_gradient(grad, rows, each.trained[0].dtype)
                grad_weights += whole.split_with_sizes([block.shape[0] for block in each.trained])
        return None, None, None, *grad_inputs, *grad_weights


def _as_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.reshape(-1, x.shape[-1]).to(dtype)


def _factors(updates: Sequence[LoraUpdate], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """The stacked A's, and each B, in `dtype`. One operation casts them all."""
    downs, ups = [update.down for update in updates], [update.up for update in updates]
    if all(factor.dtype == dtype for factor in downs + ups):
        return torch.cat(downs) if len(downs) > 1 else downs[0], ups
    rank, width = sum(down.shape[0] for down in downs), downs[0].shape[1]
    stacked = downs[0].new_empty(rank, width, dtype=dtype)
    cast = [torch.empty_like(up, dtype=dtype) for up in ups]
    torch._foreach_copy_([*_by_rank(stacked, ups, dim=0), *cast], downs + ups)
    return stacked, cast


def _by_rank(stacked: Tensor | None, ups: Sequence[Tensor], dim: int = 1) -> Sequence[Tensor]:
    """Each update's part of a tensor that has all of their ranks along `dim`."""
    if stacked is None:
        return ()
    if len(ups) == 1:
        return (stacked,)
    return stacked.split_with_sizes([up.shape[1] for up in ups], dim)
