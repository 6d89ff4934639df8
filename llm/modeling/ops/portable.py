"""The operations in plain torch. They run on any device, and faster ones must agree with them."""

from collections.abc import Callable, Iterable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

Activation = Literal["silu", "gelu_tanh"]


class TorchOps:
    """None of these records a gradient, because fused layers call them from autograd nodes."""

    name = "torch"
    # Whether the loss copies 16-bit logits to fp32, which triples their memory.
    upcasts_logits = True
    # Whether `matmul` is faster than torch's, and reads an fp32 `b` without a 16-bit copy.
    has_own_matmul = False
    # Whether repeating `rms_norm` in the backward pass is as fast as reading its saved output.
    has_cheap_norm = False

    def matmul(
        self,
        output: Tensor,
        terms: Iterable[tuple[Tensor, Tensor]],
        bias: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        """Writes `scale * sum(a @ b for a, b in terms) + bias` to `output`, at a's precision."""
        total = None
        for a, b in terms:
            b = b.to(a.dtype)
            if total is not None:
                total.addmm_(a, b, alpha=scale)
            else:
                total = output if output.dtype == a.dtype else a.new_empty(output.shape)
                if bias is not None:
                    torch.addmm(bias.to(a.dtype), a, b, alpha=scale, out=total)
                elif scale == 1:
                    torch.mm(a, b, out=total)
                else:
                    total.addmm_(a, b, beta=0, alpha=scale)
            del b  # a dequantized weight is freed before the next is made
        return output if total is None or total is output else output.copy_(total)

    def attention_for(self, query: Tensor) -> Callable[..., Tensor] | None:
        """A kernel of (query, key, value, layout, scale, window) for such queries, if any."""
        return None

    def decoding_attention_for(self, query: Tensor) -> Callable[..., Tensor] | None:
        """A kernel of (query, cache, slots, starts, scale) for such queries, if any.

        `query` is [requests, heads, size], and `cache` is [slots, 2, KV heads, size]. Request `r`
        attends to `slots[starts[r] : starts[r + 1]]`.
        """
        return None

    def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        """The norm of [..., width], and the inverse of each row's RMS as [..., 1] in fp32."""
        wide = x.float()
        length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        inverse = length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        return (wide * inverse).mul_(gain).to(x.dtype), inverse

    def rms_norm_backward(self, x: Tensor, gain: Tensor, inverse: Tensor, grad: Tensor) -> Tensor:
        """The gradient of `x`."""
        unit, grad = x * inverse, grad.float() * gain
        along = (grad * unit).mean(-1, keepdim=True)
        return grad.addcmul_(unit, along, value=-1).mul_(inverse)

    def rotate(
        self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, sign: int
    ) -> tuple[Tensor, Tensor]:
        """RoPE on [batch, heads, tokens, size]. A `sign` of -1 rotates back, for the gradient.

        `cos` and `sin` are [batch, tokens, size], and their two halves are equal.
        """
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)[..., : sin.shape[-1] // 2]

        def turn(x: Tensor) -> Tensor:
            turned = x * cos
            (first, second), (new_first, new_second) = x.chunk(2, -1), turned.chunk(2, -1)
            new_first.addcmul_(second, sin, value=-sign)
            new_second.addcmul_(first, sin, value=sign)
            return turned

        return turn(query), turn(key)

    def gate(self, activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
        """SwiGLU or GeGLU, `activation(gate) * up`, on [tokens, width]."""
        return _activate(activation, gate).mul_(up)

    def gate_backward(
        self, activation: Activation, gate: Tensor, up: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gate's output again, and the gradients of `gate` and `up`. It overwrites `grad`."""
        opened = _activate(activation, gate)
        if activation == "silu":
            grad_gate = torch.ops.aten.silu_backward(grad * up, gate)
        else:
            grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh")
        grad_up = grad.mul_(opened)
        return opened.mul_(up), grad_gate, grad_up

    def cross_entropy(self, logits: Tensor, targets: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The summed loss of [targets, vocabulary] logits, and its gradient times `scale`.

        It may overwrite the logits. Autograd would allocate three more tensors of their size.
        """
        logs, columns = logits.float(), targets[:, None]
        torch.log_softmax(logs, -1, out=logs)
        loss, grad = F.nll_loss(logs, targets, reduction="sum"), logs.exp_()
        grad.scatter_(1, columns, grad.gather(1, columns) - 1)
        return loss, (grad if scale == 1 else grad.mul_(scale)).to(logits.dtype)

    def weight_gradient(self, grad: Tensor, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        """[tokens, outputs] and [tokens, inputs] to [outputs, inputs], for a weight in `dtype`."""
        return torch.mm(grad.T, inputs).to(dtype)


TORCH_OPS = TorchOps()


def _activate(activation: Activation, x: Tensor) -> Tensor:
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate="tanh")
