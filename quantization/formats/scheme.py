"""What the formats share: a file's scheme, a quantized layer, and packing integers into int32."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from quantization.errors import QuantizationError
from quantization.float_grid import FloatGrid
from quantization.grid import Grid, QuantizedWeight
from quantization.recipe import Activations

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Scheme:
    format: str
    grid: Grid
    activations: Activations = None
    # Whether each layer has either 4 or 8 bits, on a grid that is otherwise `grid`.
    is_mixed: bool = False

    def summary(self) -> dict[str, Any]:
        grid = {name: getattr(self.grid, name) for name in ("bits", "group_size", "symmetric")}
        if isinstance(self.grid, FloatGrid):
            grid["float_type"] = self.grid.name
        return {"format": self.format, **grid, "activations": self.activations}


@dataclass(frozen=True)
class QuantizedLayer:
    """A quantized linear layer, without its bias."""

    weight: QuantizedWeight
    # The tensors of its `InputTransform`.
    inputs: Tensors = field(default_factory=dict)
    # Its grid, which a mixed scheme does not tell.
    grid: Grid | None = None


@dataclass(frozen=True)
class Coverage:
    """Which layers a file rounds, for the formats whose config has to say so."""

    # The list of decoder layers.
    stack: str
    rounded: Sequence[str]
    # The linear layers that stay float: in that list, and outside it.
    skipped: Sequence[str]
    outside: Sequence[str]
    # The numbers of the decoder layers whose MoE experts stay float.
    float_experts: Sequence[int] = ()
    # In a mixed scheme, those of `rounded` that have each number of bits.
    by_bits: Mapping[int, Sequence[str]] = field(default_factory=dict)


def pack_pairs(levels: Tensor) -> Tensor:
    """Two 4-bit neighbours to a byte, the first in its low bits."""
    return levels[..., ::2] | levels[..., 1::2] << 4


def unpack_pairs(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def pack(values: Tensor, bits: int) -> Tensor:
    """Along the last dimension, with the first value in an int32's low bits."""
    if bits == 4:
        values = pack_pairs(F.pad(values, (0, values.shape[-1] % 2)))
    padded = F.pad(values, (0, -values.shape[-1] % 4))
    return padded.flatten().view(torch.int32).view(*padded.shape[:-1], -1)


def unpack(packed: Tensor, bits: int, count: int | None = None) -> Tensor:
    if packed.dtype != torch.int32:
        raise TypeError(f"packed integers are {packed.dtype}")
    octets = packed.flatten().contiguous().view(torch.uint8).view(*packed.shape[:-1], -1)
    parts = [octets >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(parts, -1).flatten(-2)[..., :count].contiguous()


def require(config: Mapping[str, Any], key: str, *allowed: Any) -> Any:
    """The value of a key, which must be one of `allowed`. The first of them is the default."""
    value = config.get(key, allowed[0])
    if (value.lower() if isinstance(value, str) else value) not in allowed:
        raise QuantizationError(f"its {key} is {value!r:.60}, which this version cannot read")
    return value


def irregular_groups(indices: Tensor | None, count: int) -> Tensor | None:
    """A file's group for each input, or None where groups are even runs of neighbours."""
    if indices is None or (indices < 0).all():
        return None
    size, rest = divmod(len(indices), count)
    is_plain = not rest and torch.equal(indices.long(), torch.arange(len(indices)) // size)
    return None if is_plain else indices.long()
