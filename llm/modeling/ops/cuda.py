"""Launches the Triton kernels. Inputs that they do not support go to the plain torch code."""

import functools
from typing import Any

import torch
from torch import Tensor

from llm.modeling.ops import triton_kernels
from llm.modeling.ops.portable import Activation, TorchOps

# The numbers that one program of each kernel takes at a time.
_ROPE_TILE, _GATE_TILE, _LOSS_TILE = 1024, 2048, 8192
_GATE_COLUMNS = 512


class TritonOps(TorchOps):
    """Each launch selects its tensors' device, because a model may be spread over several."""

    name = "triton"
    upcasts_logits = False

    def rotate(
        self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, sign: int
    ) -> tuple[Tensor, Tensor]:
        batch, query_heads, tokens, size = query.shape
        if batch > 1 or not _fits(query, key):
            return super().rotate(query, key, cos, sin, sign)
        key_heads = key.shape[1]
        # Token by token in memory, as attention and the projections' gradients read them.
        new_query, new_key = (
            x.new_empty_strided(x.shape, (x.numel(), size, x.shape[1] * size, 1))
            for x in (query, key)
        )
        rows, columns = _tile(size // 2, _ROPE_TILE, _ROPE_TILE)
        tiles = _blocks(tokens * query_heads, rows) + _blocks(tokens * key_heads, rows)
        with torch.cuda.device(query.device.index):
            triton_kernels.rotate[(tiles,)](
                *(query, key, new_query, new_key, cos.contiguous(), sin.contiguous(), tokens),
                *(query.stride(2), query.stride(1), key.stride(2), key.stride(1)),
                *(sign, query_heads, key_heads, size // 2, rows, columns),
            )
        return new_query, new_key

    def gate(self, activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
        if not _fits(gate, up):
            return super().gate(activation, gate, up)
        output = up.new_empty(up.shape)
        _launch_gate(triton_kernels.gate_forward, activation, gate, up, output)
        return output

    def gate_backward(
        self, activation: Activation, gate: Tensor, up: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not (_fits(gate, up) and grad.is_contiguous()):
            return super().gate_backward(activation, gate, up, grad)
        output, grad_gate = torch.empty_like(grad), torch.empty_like(grad)
        _launch_gate(triton_kernels.gate_backward, activation, gate, up, grad, output, grad_gate)
        return output, grad_gate, grad

    def cross_entropy(self, logits: Tensor, targets: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        if not (_fits(logits, targets) and logits.is_contiguous()):
            return super().cross_entropy(logits, targets, scale)
        count, width = logits.shape
        losses = logits.new_empty(count, dtype=torch.float32)
        rows, columns = _tile(width, _LOSS_TILE, _LOSS_TILE)
        with torch.cuda.device(logits.device.index):
            triton_kernels.cross_entropy[(_blocks(count, rows),)](
                logits, targets, losses, count, float(scale), width, rows, columns, num_warps=8
            )
        return losses.sum(), logits

    def weight_gradient(self, grad: Tensor, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        """cuBLAS sums in fp32, and can write that out without rounding it to 16 bits first."""
        if grad.is_cuda and dtype == torch.float32 != grad.dtype:
            return torch.mm(grad.T, inputs, out_dtype=dtype)
        return super().weight_gradient(grad, inputs, dtype)


def _launch_gate(
    kernel: Any,
    activation: Activation,
    gate: Tensor,
    up: Tensor,
    *dense: Tensor,
) -> None:
    tokens, width = up.shape
    rows, columns = _tile(width, _GATE_COLUMNS, _GATE_TILE)
    with torch.cuda.device(up.device.index):
        kernel[(_blocks(tokens, rows) * _blocks(width, columns),)](
            *(gate, up, *dense, tokens, gate.stride(0), up.stride(0)),
            *(activation == "silu", width, rows, columns),
        )


def _fits(first: Tensor, second: Tensor) -> bool:
    return first.is_cuda and first.numel() > 0 and first.stride(-1) == second.stride(-1) == 1


@functools.cache
def _tile(width: int, most_columns: int, size: int) -> tuple[int, int]:
    """The rows and columns of a tile of `size` numbers. Triton needs powers of two."""
    columns = min(1 << (width - 1).bit_length(), most_columns)
    return size // columns, columns


def _blocks(count: int, size: int) -> int:
    return -(-count // size)
