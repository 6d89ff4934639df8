"""Rounds weights to signed integers, and packs 4-bit ones two to a byte."""

import torch
from torch import Tensor


def round_rows(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Symmetric rounding of each row. Returns int8 levels, and each row's step in fp32."""
    top = 2 ** (bits - 1) - 1
    steps = weight.float().abs().amax(-1, keepdim=True) / top
    levels = weight.float() / steps.clamp(min=torch.finfo(torch.float32).tiny)
    return levels.round_().to(torch.int8), steps


def pack_nibbles(levels: Tensor) -> Tensor:
    """A row's first half goes in the high nibbles, and its second half in the low ones."""
    high, low = torch.nn.functional.pad(levels, (0, levels.shape[-1] % 2)).chunk(2, -1)
    return (high << 4) | (low & 15)


def unpack_nibbles(packed: Tensor, width: int) -> Tensor:
    # Shifting a signed byte to the right carries its sign along.
    return torch.cat([packed >> 4, (packed << 4) >> 4], -1)[..., :width]
