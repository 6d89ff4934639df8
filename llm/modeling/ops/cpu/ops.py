"""Calls the C++ kernels. Inputs that they do not support go to the plain torch code."""

import functools
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from llm.modeling.ops.cpu.attention import tree_attention
from llm.modeling.ops.cpu.library import AVX2, AVX512_BF16, load_library
from llm.modeling.ops.portable import Activation, TorchOps

# `FEW_ROWS` in matmul.h.
_MAX_RANK = 128


class CppOps(TorchOps):
    """Each method checks the dtypes, strides and shapes. Only `matmul`'s kernel does so itself."""

    name = "c++"
    has_cheap_norm = True

    def __init__(self, instructions: str) -> None:
        self.library = load_library(instructions)
        self.dtypes = {torch.float32, torch.bfloat16 if instructions == AVX512_BF16 else None}
        # torch's matmul is MKL's, which is tuned for Intel, and leaves AMD's AVX-512 unused.
        self.has_own_matmul = instructions != AVX2 and _is_amd()

    def _takes(self, *tensors: Tensor) -> bool:
        return all(
            type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype in self.dtypes and x.numel()
            for x in tensors
        )

    def _takes_rows(self, first: Tensor, *others: Tensor) -> bool:
        """Whether they are matrices of one shape and dtype, with contiguous rows."""
        return self._takes(first, *others) and all(
            (x.shape, x.dtype) == (first.shape, first.dtype) and x.ndim == 2 and x.stride(1) == 1
            for x in (first, *others)
        )

    def matmul(
        self,
        output: Tensor,
        terms: Iterable[tuple[Tensor, Tensor]],
        bias: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        if not self.has_own_matmul:
            return super().matmul(output, terms, bias, scale)
        terms = list(terms)
        operands = [x for term in terms for x in term]
        row = None if bias is None else bias.contiguous().view(1, output.shape[1])
        if self._takes(output, *operands, *([] if row is None else [row])) and self.library.call(
            "matmul", [output, row, *operands], len(terms), float(scale)
        ):
            return output
        return super().matmul(output, terms, bias, scale)

    def weight_gradient(self, grad: Tensor, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        if not self.has_own_matmul:
            return super().weight_gradient(grad, inputs, dtype)
        output = grad.new_empty(grad.shape[1], inputs.shape[1], dtype=dtype)
        # For LoRA's B: the kernel is faster with the narrow operand on the left.
        if inputs.shape[1] <= _MAX_RANK < grad.shape[1]:
            self.matmul(output.T, [(inputs.T, grad)])
            return output
        return self.matmul(output, [(grad.T, inputs)])

    def attention_for(self, query: Tensor) -> Callable[..., Tensor] | None:
        if not self._takes(query) or query.shape[-1] % 2:
            return None
        return functools.partial(tree_attention, self.library)

    def decoding_attention_for(self, query: Tensor) -> Callable[..., Tensor] | None:
        return self._decoding_attention if self._takes(query) else None

    def _decoding_attention(
        self, query: Tensor, cache: Tensor, slots: Tensor, starts: Tensor, scale: float
    ) -> Tensor:
        """`slots` and `starts` must be contiguous int64, and within their bounds."""
        output = query.new_empty(query.shape)
        matrices = [query.contiguous().flatten(1), cache.view(len(cache), -1), output.flatten(1)]
        numbers = (slots.data_ptr(), starts.data_ptr(), query.shape[-1], float(scale))
        self.library.call("decoding_attention", matrices, *numbers)
        return output

    def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        if not (self._takes(x, gain) and gain.shape == x.shape[-1:]):
            return super().rms_norm(x, gain, epsilon)
        output, inverse = _short_lived(x), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
        self.library.call("rms_norm", _rows(x, gain, output, inverse), float(epsilon))
        return output, inverse

    def rms_norm_backward(self, x: Tensor, gain: Tensor, inverse: Tensor, grad: Tensor) -> Tensor:
        if not (
            self._takes(x, gain, grad) and gain.shape == x.shape[-1:] and grad.dtype == x.dtype
        ):
            return super().rms_norm_backward(x, gain, inverse, grad)
        grad_x = x.new_empty(x.shape)
        self.library.call("rms_norm_backward", _rows(x, gain, inverse, grad, grad_x))
        return grad_x

    def rotate(
        self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, sign: int
    ) -> tuple[Tensor, Tensor]:
        shapes = {cos.shape, sin.shape, query[:, 0].shape, key[:, 0].shape}
        if len(shapes) > 1 or cos.shape[-1] % 2 or not self._takes(query, key, cos, sin):
            return super().rotate(query, key, cos, sin, sign)

        def turn(x: Tensor) -> Tensor:
            x = x.transpose(1, 2)  # token by token, as projections and attention have it in memory
            turned = x.new_empty(x.shape)
            matrices = _rows(x.flatten(2), cos, sin, turned.flatten(2))
            self.library.call("rotate", matrices, float(sign))
            return turned.transpose(1, 2)

        return turn(query), turn(key)

    def gate(self, activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
        if not self._takes_rows(gate, up):
            return super().gate(activation, gate, up)
        output = _short_lived(up)
        self.library.call("gate", [gate, up, output], activation == "silu")
        return output

    def gate_backward(
        self, activation: Activation, gate: Tensor, up: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not self._takes_rows(gate, up, grad):
            return super().gate_backward(activation, gate, up, grad)
        output, grad_gate = grad.new_empty(grad.shape), grad.new_empty(grad.shape)
        matrices = [gate, up, grad, output, grad_gate]
        self.library.call("gate_backward", matrices, activation == "silu")
        return output, grad_gate, grad

    def cross_entropy(self, logits: Tensor, targets: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        fits = self._takes_rows(logits) and targets.shape == logits.shape[:1]
        if not (fits and targets.min() >= 0 and targets.max() < logits.shape[1]):
            return super().cross_entropy(logits, targets, scale)
        targets = targets.long().contiguous()
        losses = logits.new_empty(len(logits), 1, dtype=torch.float32)
        self.library.call("cross_entropy", [logits, losses], targets.data_ptr(), float(scale))
        return losses.sum(), logits


def _short_lived(like: Tensor) -> Tensor:
    """An empty tensor with a little room to spare, for a result that is freed soon.

    glibc cannot fit an aligned tensor into the gap that one of the same size has left. So without
    the room, the activations that are saved would not reuse this memory.
    """
    return like.new_empty(like.numel() + 128).resize_(like.shape)


def _rows(*tensors: Tensor) -> list[Tensor]:
    return [x.contiguous().view(-1, x.shape[-1]) for x in tensors]


def _is_amd() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open("rb") as file:
        return b"AuthenticAMD" in file.read(256)
    return False
