"""RMS norm as one autograd node, which saves only its input for the backward pass."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from llm.modeling.fusions.kernel import Forwards, Kernel


class FusedRmsNorm(Kernel):
    switch = "use_fused_rms_norm"

    def handles(self, module: Any) -> bool:
        kind = type(module)
        is_norm = kind.__name__.endswith("RMSNorm") and kind.__module__.startswith("transformers.")
        has_weight = type(module._parameters.get("weight")) is nn.Parameter
        return "rms_norm" in self.spec.fusions and is_norm and has_weight

    def build(self, module: Any) -> Forwards:
        epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
        return {module: functools.partial(_forward, module, self.spec.norm_offset, epsilon)}


def _forward(module: Any, offset: float, epsilon: float, x: Tensor) -> Tensor:
    gain = module.weight.float() + offset if offset else module.weight
    if not x.is_cuda:
        return _RMSNorm.apply(x, gain, epsilon)
    # torch's own kernel is fused on CUDA alone, and only for operands of one dtype.
    dtype = torch.promote_types(x.dtype, gain.dtype)
    with torch.autocast("cuda", enabled=False):
        return F.rms_norm(x.to(dtype), gain.shape, gain.to(dtype), epsilon).to(x.dtype)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        wide = x.float()
        length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        inverse = length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, gain, inverse)
        return (wide * inverse).mul_(gain).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, inverse = ctx.saved_tensors
        unit, grad = x * inverse, grad.float()
        grad_gain = (grad * unit).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        grad = grad * gain
        along = (grad * unit).mean(-1, keepdim=True)
        return grad.addcmul_(unit, along, value=-1).mul_(inverse), grad_gain, None
