"""RoPE, the rotary embedding, as one autograd node for the queries and the keys together."""

import functools
import inspect
import types
from typing import Any

import torch
from torch import Tensor

from llm.modeling.fusions.kernel import Forwards, Kernel
from llm.modeling.ops.portable import TorchOps

_STOCK = "apply_rotary_pos_emb"


class FusedRope(Kernel):
    """Runs an attention module's own forward function, with our rotation in place of its own."""

    switch = "use_fused_rope"

    def handles(self, module: Any) -> bool:
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        return "rope" in self.spec.fusions and code is not None and _STOCK in code.co_names

    def build(self, module: Any) -> Forwards:
        stock = inspect.unwrap(type(module).forward)  # its wrapper only renames old keywords
        # The rotation is among the globals of its module. Copying them leaves other models alone.
        names = stock.__globals__ | {_STOCK: functools.partial(_rotate, self.ops)}
        own = types.FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)
        own.__kwdefaults__ = stock.__kwdefaults__
        return {module: types.MethodType(own, module)}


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
