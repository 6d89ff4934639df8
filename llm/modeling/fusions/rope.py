"""RoPE, the rotary embedding, as one autograd node for the queries and the keys together."""

import functools
from typing import Any

import torch
from torch import Tensor

from llm.modeling.fusions.kernel import Forwards, Kernel, forward_with_globals, globals_used_by
from llm.modeling.ops.portable import TorchOps

_STOCK = "apply_rotary_pos_emb"


class FusedRope(Kernel):
    """Runs an attention module's own forward function, with our rotation in place of its own."""

    switch = "use_fused_rope"

    def handles(self, module: Any) -> bool:
        return "rope" in self.spec.fusions and _STOCK in globals_used_by(module)

    def build(self, module: Any) -> Forwards:
        rotate = functools.partial(_rotate, self.ops)
        return {module: forward_with_globals(module, {_STOCK: rotate})}


def _rotate(
    ops: TorchOps, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    size = cos.shape[-1]
    if size == query.shape[-1]:
        return _Rotation.apply(ops, query, key, cos, sin)
    turned = _Rotation.apply(ops, query[..., :size], key[..., :size], cos, sin)
    pairs = zip(turned, (query, key), strict=True)
    return tuple(torch.cat([start, whole[..., size:]], -1) for start, whole in pairs)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ops: TorchOps, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.ops = ops
        ctx.save_for_backward(cos, sin)
        return ops.rotate(query, key, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, *ctx.ops.rotate(grad_query, grad_key, cos, sin, -1), None, None
