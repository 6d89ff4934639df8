"""Faster linear layers for inference, from copies of the weights in each kernel's own layout.

In decoding, a layer multiplies a few rows by a large matrix, so its time is that of reading the
matrix. A general matmul rearranges the matrix on every call, and a quantized layer unpacks it. Here
that is done once. The copies are made at a layer's first call, if memory is plentiful.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from llm.errors import first_line
from llm.modeling.devices import free_memory, is_out_of_memory
from llm.modeling.fusions.kernel import Forwards
from llm.modeling.precision import compute_dtype, has_native_bf16
from llm.modeling.runner import Runner
from llm.modeling.tuners.qlora import QuantizedLinear
from quantization.grid import QuantizedWeight

# From [rows, inputs] to [rows, outputs].
Matmul = Callable[[Tensor], Tensor]

# A smaller matrix gains nothing.
_MIN_FLOAT_WEIGHTS = 2**16
# oneDNN is still faster than torch's default without a copy, so large models do without.
_MAX_FLOAT_COPY_BYTES = 2**31
_SHARE_OF_FREE_MEMORY = 0.4
# With more rows than this, unpacking a 4-bit matrix once for all of them is faster.
_MAX_INT4_ROWS = {torch.float32: 24, torch.bfloat16: 128}
_INT4_GROUP_SIZES = (256, 128, 64, 32)


def linear_forwards(runner: Runner, note: Callable[[str], None]) -> Forwards:
    """Forward functions for the layers that have a faster kernel. They hold the copies.

    `note` records a fallback.
    """
    device, dtype = runner.device, runner.precision.compute
    if runner.family is None or dtype not in _MAX_INT4_ROWS:
        return {}
    # accelerate's hooks, which move offloaded weights, live in the forward function.
    layers: list[Any] = [
        module
        for module in runner.model.modules()
        if isinstance(module, nn.Linear) and "forward" not in vars(module)
    ]
    room, forwards = _SHARE_OF_FREE_MEMORY * free_memory(device), Forwards()

    quantized = [each for each in layers if isinstance(each, QuantizedLinear) and each.is_int4]
    has_bf16_kernel = dtype == torch.bfloat16 and device.type in ("cpu", "cuda")
    if quantized and (device.type == "cpu" or has_bf16_kernel):
        if sum(layer.levels.nbytes for layer in quantized) <= room:
            forwards |= {layer: _Int4Forward(layer, dtype, note) for layer in quantized}
        else:
            note(_unpacking_fallback("there is no memory for their second copy"))

    has_onednn = device.type == "cpu" and torch.backends.mkldnn.is_available()
    if has_onednn and (dtype == torch.float32 or has_native_bf16(device)):
        floats = [layer for layer in layers if _is_large_float(layer)]
        size = sum(layer.weight.numel() for layer in floats) * dtype.itemsize
        copies = size <= min(room, _MAX_FLOAT_COPY_BYTES)
        if copies or dtype == torch.float32:
            forwards |= {layer: _OneDnnForward(layer, dtype, copies) for layer in floats}
    return forwards


def _is_large_float(layer: Any) -> bool:
    is_plain = type(layer) is nn.Linear and type(layer.weight) is nn.Parameter
    return is_plain and layer.weight.is_cpu and layer.weight.numel() >= _MIN_FLOAT_WEIGHTS


class _OneDnnForward:
    def __init__(self, layer: nn.Linear, dtype: torch.dtype, copies: bool) -> None:
        self.layer, self.dtype, self.copies = layer, dtype, copies

    @functools.cached_property
    def operands(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.layer.weight.detach(), self.layer.bias
        if self.copies:  # the second argument is the number of rows to choose a layout for
            weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(self.dtype), 16)
        return weight, None if bias is None else bias.detach().to(self.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        weight, bias = self.operands
        if compute_dtype(x) != weight.dtype or not x.numel():  # a model may turn autocast off
            return nn.Linear.forward(self.layer, x)
        x, rows = x.to(self.dtype).contiguous(), x.numel() // x.shape[-1]
        if not (padding := _row_padding(rows)):
            return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
        padded = F.pad(x.view(rows, -1), (0, 0, 0, padding))
        output = torch.ops.mkldnn._linear_pointwise.default(padded, weight, bias, "none", [], "")
        return output[:rows].view(*x.shape[:-1], -1)


def _row_padding(rows: int) -> int:
    """oneDNN keeps about 0.6 MB of code for each shape, so only some row counts are used."""
    return 0 if rows <= 16 else -rows % max(1 << rows.bit_length() - 4, 8)


class _Int4Forward:
    def __init__(
        self, layer: QuantizedLinear, dtype: torch.dtype, note: Callable[[str], None]
    ) -> None:
        self.layer, self.dtype, self.note = layer, dtype, note

    def __call__(self, x: Tensor) -> Tensor:
        rows, bias = x.reshape(-1, x.shape[-1]), self.layer.bias
        fits = 0 < len(rows) <= _MAX_INT4_ROWS[self.dtype] and compute_dtype(x) == self.dtype
        if not (fits and self.matmul):
            return type(self.layer).forward(self.layer, x)
        output = self.matmul(rows.to(self.dtype).contiguous())
        return (output if bias is None else output.add_(bias)).view(*x.shape[:-1], -1)

    @functools.cached_property
    def matmul(self) -> Matmul | None:
        """None if the layer has no kernel. One is trusted only if it gives the layer's result."""
        weight = self.layer.signed_weight()
        try:
            if (matmul := _int4_matmul(weight, self.dtype)) is None:
                return None
            probe = torch.linspace(0, 1000, self.layer.in_features).sin()[None]
            probe = probe.to(weight.levels.device, self.dtype)
            expected = (probe.float() * weight.values()).sum(1)
            if (matmul(probe) - expected).norm() <= 0.03 * expected.norm():
                return matmul
            reason = "the kernel's result differs"
        except (RuntimeError, AttributeError) as error:
            if is_out_of_memory(error):
                raise
            reason = f"the kernel fails here with {first_line(error):.120}"
        self.note(_unpacking_fallback(reason))
        return None


def _unpacking_fallback(reason: str) -> str:
    return f"4-bit layers are unpacked for each token, which is slower, because {reason}."


def _int4_matmul(weight: QuantizedWeight, dtype: torch.dtype) -> Matmul | None:
    """`weight` has levels from -8 to 7. None if the kernels do not take its shape."""
    if weight.groups is not None:  # the kernels need each group's inputs side by side
        order = weight.groups.argsort(stable=True)
        if len(set(weight.groups.bincount(minlength=weight.scales.shape[1]).tolist())) > 1:
            return None
        in_order = QuantizedWeight(weight.levels[:, order], weight.scales, weight.zeros)
        matmul = _int4_matmul(in_order, dtype)
        return matmul and (lambda x: matmul(x.index_select(1, order)))
    unsigned, scales = (weight.levels + 8).to(torch.uint8), weight.scales.float()
    # Each weight is `level * scale + offset`.
    offsets = -weight.zeros.float() * scales
    return (_fp32_matmul if dtype == torch.float32 else _bf16_matmul)(unsigned, scales, offsets)


def _bf16_matmul(unsigned: Tensor, scales: Tensor, offsets: Tensor) -> Matmul | None:
    """torch's weight-only kernels, for a CPU and for CUDA."""
    (outputs, inputs), aten = unsigned.shape, torch.ops.aten
    own_size = inputs // scales.shape[1]
    size = next((size for size in _INT4_GROUP_SIZES if own_size % size == 0), None)
    if size is None or outputs % 16:
        return None
    # [groups, outputs, 2]
    factors = torch.stack([scales.T, offsets.T], -1).repeat_interleave(own_size // size, 0)
    factors = factors.to(torch.bfloat16).contiguous()
    if unsigned.is_cpu:
        packed = aten._convert_weight_to_int4pack_for_cpu(unsigned.int(), 1)
        return lambda x: aten._weight_int4pack_mm_for_cpu.default(x, packed, size, factors)
    tiles = next(count for count in (8, 4, 2) if inputs % (16 * count) == 0)
    packed = aten._convert_weight_to_int4pack(unsigned[:, ::2] << 4 | unsigned[:, 1::2], tiles)
    return lambda x: aten._weight_int4pack_mm.default(x, packed, size, factors)


def _fp32_matmul(unsigned: Tensor, scales: Tensor, offsets: Tensor) -> Matmul | None:
    """On a CPU, through the 4-bit embedding bag. torch's own fp32 kernel is not vectorized.

    Each input is a row of the table, and each group is a bag. Weighting the rows by `x` gives the
    groups' dot products, in full fp32, and they are then scaled and added up.
    """
    (outputs, inputs), groups = unsigned.shape, scales.shape[1]
    if outputs % 2:
        return None
    # A row of the table ends with its own scale and offset, in fp16.
    ending = torch.tensor([1, -8], dtype=torch.float16).view(torch.uint8).expand(inputs, 4)
    table = torch.cat([(unsigned[::2] | unsigned[1::2] << 4).T, ending], 1).contiguous()
    scales, shifts = scales.T.contiguous(), offsets.T.contiguous() if offsets.any() else None

    def matmul(x: Tensor) -> Tensor:
        sums = torch.ops.quantized.embedding_bag_4bit_rowwise_offsets(
            table, *_bags(len(x), inputs, groups), per_sample_weights=x.flatten()
        )
        output = sums.view(len(x), groups, outputs).mul_(scales).sum(1)
        return (
            output if shifts is None else output.addmm_(x.view(len(x), groups, -1).sum(2), shifts)
        )

    return matmul


@functools.lru_cache(maxsize=16)
def _bags(rows: int, inputs: int, groups: int) -> tuple[Tensor, Tensor]:
    """The table's row for each input, and where each group starts."""
    indices = torch.arange(inputs, dtype=torch.int32).repeat(rows)
    return indices, torch.arange(0, rows * inputs, inputs // groups, dtype=torch.int32)
