"""Frozen, quantized linear layers, for QLoRA and for loading quantized models.

A weight is dequantized for each matrix multiplication, and is never kept in floats.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from llm.arguments.methods import BLOCKWISE, bitsandbytes_fault
from llm.errors import InputError
from llm.modeling.hub.hub_kernels import refusing_downloads
from llm.modeling.ops.lora_matmul import Projection, project
from llm.modeling.structure import decoder_linears, expert_weights
from quantization.algorithms import hqq
from quantization.float_grid import FloatWeight
from quantization.formats.scheme import pack_pairs, unpack_pairs
from quantization.grid import Grid, QuantizedWeight
from quantization.input_sites import weight_matrix
from quantization.rounding import pack_nibbles, round_rows, unpack_nibbles


@dataclass(frozen=True)
class BaseQuantization:
    """How QLoRA quantizes the base model. The fields are the arguments of the same names."""

    weight_quantize_algo: str
    weight_blocksize: int = 64
    weight_double_quant: bool = False

    @classmethod
    def of(cls, args: Any) -> "BaseQuantization | None":
        if args.weight_quantize_algo in BLOCKWISE:
            return cls(args.weight_quantize_algo, args.weight_blocksize, args.weight_double_quant)
        return cls(args.weight_quantize_algo) if args.weight_quantize_algo else None

    @refusing_downloads()
    def pack(self, layer: Any, dtype: torch.dtype) -> "QuantizedLinear":
        weight = weight_matrix(layer).detach().float().contiguous()
        if self.weight_quantize_algo in BLOCKWISE:
            return BlockwiseLinear(weight.shape, layer.bias, self, dtype, *_blockwise(weight, self))
        if self.weight_quantize_algo == "hqq":
            return _HalfQuadratic(weight, layer.bias, dtype)
        return _PerChannel(weight, layer.bias, self, dtype)


class QuantizedLinear(nn.Linear):
    """To PEFT it is an ordinary linear layer, whose `weight` cannot be set."""

    levels: Tensor
    scales: Tensor
    # Whether its levels are integers of at most 4 bits. It then has `signed_weight`.
    is_int4 = False

    def __init__(self, shape: Sequence[int], bias: Any, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        (self.out_features, self.in_features), self.dtype = shape, dtype
        self.register_parameter("bias", bias)

    def hold(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self.register_parameter(name, nn.Parameter(tensor.contiguous(), requires_grad=False))

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.unpack(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return project(x, [Projection(self.unpack, self.bias)])[0]

    def unpack(self, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def signed_weight(self) -> QuantizedWeight:
        """Its integer levels, one to a byte, with their scales and zeros."""
        raise NotImplementedError


class GridLinear(QuantizedLinear):
    """A layer of a quantized file. Levels and zeros are signed, and 4-bit levels two to a byte."""

    zeros: Tensor

    def __init__(self, weight: QuantizedWeight, grid: Grid, bias: Any, dtype: torch.dtype) -> None:
        super().__init__(weight.levels.shape, bias, dtype)
        self.is_int4 = grid.bits <= 4
        levels, zeros = (
            (each - grid.middle).view(torch.int8) for each in (weight.levels, weight.zeros)
        )
        levels = pack_nibbles(levels) if self.is_int4 else levels
        self.hold({"levels": levels, "scales": weight.scales.float(), "zeros": zeros})
        self.hold({} if weight.groups is None else {"groups": weight.groups})

    def unpack(self, dtype: torch.dtype) -> Tensor:
        return self.signed_weight().values().to(dtype)

    def signed_weight(self) -> QuantizedWeight:
        levels = unpack_nibbles(self.levels, self.in_features) if self.is_int4 else self.levels
        return QuantizedWeight(levels, self.scales, self.zeros, getattr(self, "groups", None))


class FloatGridLinear(QuantizedLinear):
    """A layer of an FP8 or FP4 file. 4-bit levels are two to a byte."""

    def __init__(self, weight: FloatWeight, bias: Any, dtype: torch.dtype) -> None:
        super().__init__(weight.levels.shape, bias, dtype)
        self.bits, scales = weight.bits, weight.scales.float()
        if weight.global_scale is not None:
            scales = scales / weight.global_scale
        levels = pack_pairs(weight.levels) if self.bits == 4 else weight.levels
        self.hold({"levels": levels, "scales": scales})

    def unpack(self, dtype: torch.dtype) -> Tensor:
        levels = unpack_pairs(self.levels) if self.bits == 4 else self.levels
        zeros = levels.new_zeros(())
        return FloatWeight(levels, self.scales, zeros, bits=self.bits).values().to(dtype)


def grid_linear(
    weight: QuantizedWeight, grid: Grid, bias: Any, dtype: torch.dtype
) -> QuantizedLinear:
    if isinstance(weight, FloatWeight):
        return FloatGridLinear(weight, bias, dtype)
    return GridLinear(weight, grid, bias, dtype)


class _PerChannel(QuantizedLinear):
    """8-bit or 4-bit integers, with one step size for each output."""

    def __init__(
        self, weight: Tensor, bias: Any, how: BaseQuantization, dtype: torch.dtype
    ) -> None:
        super().__init__(weight.shape, bias, dtype)
        self.bits = int(how.weight_quantize_algo[-1])
        self.is_int4 = self.bits == 4
        levels, steps = round_rows(weight, self.bits)
        self.hold({"levels": pack_nibbles(levels) if self.is_int4 else levels, "scales": steps})

    def unpack(self, dtype: torch.dtype) -> Tensor:
        return self._levels().float().mul_(self.scales).to(dtype)

    def signed_weight(self) -> QuantizedWeight:
        return QuantizedWeight(self._levels(), self.scales, torch.zeros_like(self.scales))

    def _levels(self) -> Tensor:
        return unpack_nibbles(self.levels, self.in_features) if self.is_int4 else self.levels


class _HalfQuadratic(QuantizedLinear):
    """HQQ's 4 bits: each group of weights has a step size, and a zero point that is a float."""

    zeros: Tensor

    def __init__(self, weight: Tensor, bias: Any, dtype: torch.dtype) -> None:
        super().__init__(weight.shape, bias, dtype)
        levels, steps, zeros = hqq.quantize(weight)
        signed = (levels - 8).to(torch.int8)
        self.hold({"levels": pack_nibbles(signed), "scales": steps, "zeros": zeros - 8})

    def unpack(self, dtype: torch.dtype) -> Tensor:
        groups = unpack_nibbles(self.levels, hqq.GROUP).float().sub_(self.zeros).mul_(self.scales)
        values = groups.flatten()[: self.out_features * self.in_features]
        return values.view(self.out_features, -1).to(dtype)


class BlockwiseLinear(QuantizedLinear):
    """bitsandbytes' kernels, on a matrix whose rows are the blocks.

    On the weight's own shape, its AVX-512 kernel silently gives wrong values where a
    block spans two rows.
    """

    scales_of_scales: Tensor
    offset: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        bias: Any,
        how: BaseQuantization,
        dtype: torch.dtype,
        tensors: Mapping[str, Tensor],
        scale_code: Tensor | None,
    ) -> None:
        """`scale_code` is the table of the scales' own 8-bit values, under double quantization."""
        super().__init__(shape, bias, dtype)
        self.packing, levels = how, tensors["levels"].flatten()
        missing = len(tensors["scales"]) * how.weight_blocksize // 2 - len(levels)
        self.hold({**tensors, "levels": F.pad(levels, (0, missing))[:, None]})  # whole blocks
        self.register_buffer("scale_code", scale_code, persistent=False)

    def unpack(self, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit, dequantize_blockwise

        scales, size = self.scales, self.packing.weight_blocksize
        if self.packing.weight_double_quant:
            outer = QuantState(
                self.scales_of_scales, code=self.scale_code, blocksize=256, dtype=torch.float32
            )
            scales = dequantize_blockwise(scales, outer) + self.offset
        state = QuantState(
            scales,
            torch.Size((len(scales), size)),
            blocksize=size,
            quant_type=self.packing.weight_quantize_algo,
            dtype=dtype,
        )
        flat = dequantize_4bit(self.levels, state).flatten()
        return flat[: self.out_features * self.in_features].view(self.out_features, -1)


def _blockwise(weight: Tensor, how: BaseQuantization) -> tuple[dict[str, Tensor], Tensor | None]:
    """The tensors and the `scale_code` of a `BlockwiseLinear` with this weight."""
    from bitsandbytes.functional import quantize_4bit, quantize_blockwise

    size = how.weight_blocksize
    if weight.is_meta:  # its first call caches a table on that device, for all later ones
        with torch.device("cpu"):
            quantize_blockwise(torch.ones(1, 256))
    levels, state = quantize_4bit(
        F.pad(weight.flatten(), (0, -weight.numel() % size)).view(-1, size),
        blocksize=size,
        compress_statistics=how.weight_double_quant,
        quant_type=how.weight_quantize_algo,
    )
    tensors = {"levels": levels, "scales": state.absmax}
    if not state.nested:
        return tensors, None
    tensors |= {"scales_of_scales": state.state2.absmax, "offset": state.offset}
    return tensors, state.state2.code


def quantizable_layers(model: Any, packing: BaseQuantization) -> dict[str, Any]:
    """The layers to quantize. Refuses a model for which that would save little memory."""
    subject = f"weight_quantize_algo = {packing.weight_quantize_algo!r}"
    if packing.weight_quantize_algo in BLOCKWISE and (fault := bitsandbytes_fault(subject)):
        raise InputError(fault)
    layers = decoder_linears(model)
    linear = sum(layer.weight.numel() for layer in layers.values())
    experts = sum(weight.numel() for weight in expert_weights(model).values())
    if experts >= linear:
        raise InputError(
            f"{subject} quantizes linear layers only; {experts / (experts + linear or 1):.0%} "
            "of this model's layer weights are MoE experts, which would stay float. Remove the "
            "key; bf16 and recompute still save memory."
        )
    return layers


def keep_trainable_layout(model: nn.Module) -> None:
    """Stops the 4-bit layers of a user's own bitsandbytes model from repacking their weights.

    On a CPU with bf16, they do so in the first evaluation, and no gradient passes them afterwards.
    """
    for module in model.modules():
        if vars(module).get("support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def count_parameters(model: nn.Module) -> int:
    """The number of parameters that the model has when it is not quantized."""
    total = sum(weight.numel() for weight in model.parameters())
    for layer in model.modules():
        if isinstance(layer, QuantizedLinear):
            stored = sum(p.numel() for name, p in layer.named_parameters() if name != "bias")
            total += layer.out_features * layer.in_features - stored
    return total
