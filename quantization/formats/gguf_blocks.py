"""The bytes of GGUF's quantized tensor types. A row of a tensor is a run of blocks."""

from collections.abc import Callable

import torch
from torch import Tensor

from quantization.gguf_grids import GgufWeight


class _Blocks:
    """A weight's parts, with one row for each block."""

    def __init__(self, weight: GgufWeight) -> None:
        self.levels = weight.levels.reshape(-1, weight.grid.block_size)
        self.scales, self.offsets = (
            each.reshape(len(self.levels), -1) for each in (weight.scales, weight.zeros)
        )
        if weight.units is not None:
            self.units = weight.units.reshape(-1, 2)
            # Scales and offsets become whole numbers of their units.
            self.scales = (self.scales / self.units[:, :1]).round().to(torch.int8).view(torch.uint8)
            self.offsets = (self.offsets / self.units[:, 1:]).round().to(torch.uint8)


def pack_blocks(weight: GgufWeight) -> Tensor:
    """[outputs, bytes in a row]."""
    fields = _LAYOUTS[weight.grid.name](_Blocks(weight))
    return torch.cat(fields, 1).view(len(weight.levels), -1)


def _pack(values: Tensor, bits: int, stride: int) -> Tensor:
    """Each value's low `bits`. A byte holds values `stride` apart, from its low end up."""
    parts = (values & (2**bits - 1)).unflatten(1, (-1, 8 // bits, stride))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=values.device)
    return (parts << shifts[:, None]).sum(2, dtype=torch.uint8).flatten(1)


def _float16(values: Tensor) -> Tensor:
    return values.half().flatten().view(torch.uint8).view(len(values), -1)


def _six_bit_scales(b: _Blocks) -> Tensor:
    """Eight scales and eight offsets in 12 bytes. The last four of each are split in two."""
    first = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (b.scales, b.offsets)]
    return torch.cat([*first, b.scales[:, 4:] & 15 | b.offsets[:, 4:] << 4], 1)


def _q4_0(b: _Blocks) -> list[Tensor]:
    return [_float16(b.scales), _pack(b.levels, 4, 16)]


def _q5_0(b: _Blocks) -> list[Tensor]:
    return [_float16(b.scales), _pack(b.levels >> 4, 1, 1), _pack(b.levels, 4, 16)]


def _q5_1(b: _Blocks) -> list[Tensor]:
    scale, *levels = _q5_0(b)
    return [scale, _float16(-b.offsets), *levels]


def _q8_0(b: _Blocks) -> list[Tensor]:
    return [_float16(b.scales), b.levels ^ 128]


def _q4_k(b: _Blocks) -> list[Tensor]:
    return [_float16(b.units), _six_bit_scales(b), _pack(b.levels, 4, 32)]


def _q5_k(b: _Blocks) -> list[Tensor]:
    units, scales, low_bits = _q4_k(b)
    return [units, scales, _pack(b.levels >> 4, 1, 32), low_bits]


def _q6_k(b: _Blocks) -> list[Tensor]:
    levels = _pack(b.levels, 4, 64), _pack(b.levels >> 4, 2, 32)
    return [*levels, b.scales, _float16(b.units[:, :1])]


def _iq4_xs(b: _Blocks) -> list[Tensor]:
    scales = b.scales + 32  # it wraps round
    packed = _pack(scales >> 4, 2, 1), _pack(scales, 4, 1)
    return [_float16(b.units[:, :1]), *packed, _pack(b.levels, 4, 16)]


_LAYOUTS: dict[str, Callable[[_Blocks], list[Tensor]]] = {
    "Q4_0": _q4_0,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _q4_0,
    "IQ4_XS": _iq4_xs,
}
