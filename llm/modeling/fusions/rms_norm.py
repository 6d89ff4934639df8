"""RMS norm as one autograd node, which saves only its input for the backward pass."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from llm.modeling.fusions.kernel import Forwards, Kernel
from llm.modeling.ops.lora_matmul import NormInput
from llm.modeling.ops.portable import TorchOps


class FusedRmsNorm(Kernel):
    switch = "use_fused_rms_norm"

    def handles(self, module: Any) -> bool:
        kind = type(module)
        is_norm = kind.__name__.endswith("RMSNorm") and kind.__module__.startswith("transformers.")
        has_weight = type(module._parameters.get("weight")) is nn.Parameter
        return "rms_norm" in self.spec.fusions and is_norm and has_weight

    def build(self, module: Any) -> Forwards:
        epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
        return {
            module: functools.partial(_forward, module, self.ops, self.spec.norm_offset, epsilon)
        }


def _forward(module: Any, ops: TorchOps, offset: float, epsilon: float, x: Tensor) -> Tensor:
    gain = module.weight.float() + offset if offset else module.weight
    if not x.is_cuda:
        if not torch.is_grad_enabled():
            return ops.rms_norm(x, gain, epsilon)[0]
        output = _RMSNorm.apply(ops, x, gain, epsilon)
        if ops.has_cheap_norm:
            NormInput(x.detach(), gain.detach(), epsilon).attach_to(output)
        return output
    # torch's own kernel is fused on CUDA alone, and only for operands of one dtype.
    dtype = torch.promote_types(x.dtype, gain.dtype)
    with torch.autocast("cuda", enabled=False):
        return F.rms_norm(x.to(dtype), gain.shape, gain.to(dtype), epsilon).to(x.dtype)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: TorchOps, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        output, inverse = ops.rms_norm(x, gain, epsilon)
        ctx.ops = ops
        ctx.save_for_backward(x, gain, inverse)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, inverse = ctx.saved_tensors
        grad_gain = None
        if ctx.needs_input_grad[2]:
            grad_gain = (x * inverse).mul_(grad).flatten(0, -2).sum(0)
        return None, ctx.ops.rms_norm_backward(x, gain, inverse, grad), grad_gain, None
