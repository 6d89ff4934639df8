"""GGUF's tensor types as grids, so that GPTQ and the clip search apply to them.

A type stores blocks of 32 or 256 weights. In a block of 256 (the K-quants and IQ4_XS), each group's
scale is a small integer times one float16 unit. `formats/gguf_blocks.py` has the bytes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Self

import torch
from torch import Tensor

from quantization.grid import Grid, QuantizedWeight

SUPER_BLOCK = 256
# The levels of IQ4_NL and IQ4_XS, which are closer together near zero.
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# The shares of a group's range that the clip search tries with those levels.
_IQ4_SHARES = (1.0, *(1 + step / 36 for step in range(-4, 8) if step))


@dataclass(frozen=True, kw_only=True)
class GgufWeight(QuantizedWeight):
    """`level's value * scales - zeros`: here a zero is an offset, and scales and zeros are fp32."""

    grid: "GgufGrid"
    # [outputs, blocks, 2]: the unit of the scales and that of the offsets, in a block of 256.
    units: Tensor | None = None

    def values(self) -> Tensor:
        steps = self.grid.grouped(self.grid.level_values(self.levels))
        return steps.mul_(self.scales[..., None]).sub_(self.zeros[..., None]).flatten(1)


@dataclass(frozen=True, kw_only=True)
class GgufGrid(Grid):
    """Evenly spaced levels. If it is not symmetric, a group has an offset in place of a zero."""

    name: str
    # With the scales.
    bits_per_weight: float
    scale_dtype: torch.dtype = torch.float16
    # The largest integer scale, in a type with blocks of 256.
    max_scale: int | None = None
    units: Tensor | None = field(default=None, compare=False, repr=False)

    @property
    def block_size(self) -> int:
        return SUPER_BLOCK if self.max_scale else 32

    def stored_bits(self, shape: Sequence[int]) -> int:
        return round(shape[0] * shape[1] * self.bits_per_weight)

    def fits(self, shape: Sequence[int]) -> bool:
        return not shape[1] % self.block_size

    def level_values(self, levels: Tensor) -> Tensor:
        return levels.float() - (self.middle if self.symmetric else 0)

    def for_matrix(self, weight: Tensor) -> Self:
        if not self.max_scale:
            return self
        ideal = torch.stack(self._unrounded(*self._ends(self.grouped(weight))), -1)
        largest = ideal.abs().view(len(weight), weight.shape[1] // SUPER_BLOCK, -1, 2).amax(2)
        # Small units are subnormal in float16. They round up, so that no group is clipped.
        return replace(self, units=(largest / self.max_scale + 2.0**-24).half().float())

    def snap(self, steps: Tensor, zeros: Tensor) -> Tensor:
        if self.symmetric:
            return super().snap(steps, zeros)
        return steps.add_(zeros).round_().clamp_(0, self.top).sub_(zeros)

    def rounded(self, steps: Tensor, scales: Tensor, zeros: Tensor) -> GgufWeight:
        offsets = torch.zeros_like(scales) if self.symmetric else self._offsets(zeros * scales)
        levels = self._levels(steps, zeros).flatten(1).to(torch.uint8).contiguous()
        grid = replace(self, units=None)
        return GgufWeight(levels, scales.contiguous(), offsets, grid=grid, units=self.units)

    def _levels(self, steps: Tensor, zeros: Tensor) -> Tensor:
        return (steps + zeros[..., None]).round_()

    def _unrounded(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The scales and offsets that span each group, before the file rounds them."""
        if self.symmetric:
            return self._symmetric_scales(low, high), torch.zeros_like(low)
        return (high - low) / self.top, -low

    def _spanning(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        scales, offsets = self._unrounded(low, high)
        scales = self._stored(scales)
        if self.symmetric:
            return scales, torch.full_like(scales, self.middle)
        return scales, self._offsets(offsets) / scales

    def _stored(self, scales: Tensor) -> Tensor:
        if self.units is None:
            return super()._stored(scales)
        return self._multiples(scales.abs(), self.units[..., :1], least=1).copysign_(scales)

    def _offsets(self, offsets: Tensor) -> Tensor:
        if self.units is None:
            return offsets.half().float()
        return self._multiples(offsets, self.units[..., 1:], least=0)

    def _multiples(self, values: Tensor, unit: Tensor, least: int) -> Tensor:
        counts = values.unflatten(1, (unit.shape[1], -1)) / unit
        return counts.round_().clamp_(least, self.max_scale).mul_(unit).flatten(1)


@dataclass(frozen=True, kw_only=True)
class NonLinearGrid(GgufGrid):
    """The 16 uneven levels of IQ4_NL and IQ4_XS."""

    def level_values(self, levels: Tensor) -> Tensor:
        return torch.tensor(IQ4_LEVELS, device=levels.device).float()[levels.int()]

    def candidates(self, groups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        low, high = self._ends(groups)
        for share in _IQ4_SHARES:
            scales, zeros = self._spanning(low * share, high * share)
            # The two sides differ, so a mirrored scale gives other levels.
            yield from ((scales, zeros), (-scales, zeros))

    def snap(self, steps: Tensor, zeros: Tensor) -> Tensor:
        return _look_up(steps, _nearest_tables(steps.device)[1])

    def _levels(self, steps: Tensor, zeros: Tensor) -> Tensor:
        return _look_up(steps.clone(), _nearest_tables(steps.device)[0])

    def _symmetric_scales(self, low: Tensor, high: Tensor) -> Tensor:
        longer, shorter = torch.maximum(-low, high), torch.minimum(-low, high)
        scales = torch.maximum(longer / -IQ4_LEVELS[0], shorter / IQ4_LEVELS[-1])
        return scales.where(-low >= high, -scales)


@cache
def _nearest_tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """The nearest IQ4 level and its value, for each half step from -128. No border is between."""
    levels = torch.tensor(IQ4_LEVELS, device=device).float()
    middles = torch.arange(512, device=device) / 2 - 127.75
    nearest = (middles[:, None] - levels).abs().argmin(1)
    return nearest, levels[nearest]


def _look_up(steps: Tensor, table: Tensor) -> Tensor:
    # Several times as fast as a search among the levels.
    index = steps.mul_(2).add_(256).nan_to_num_().clamp_(0, len(table) - 1).int()
    return table.index_select(0, index.flatten()).view(steps.shape)


GGUF_GRIDS: dict[str, GgufGrid] = {
    grid.name: grid
    for grid in (
        NonLinearGrid(4, 32, name="IQ4_XS", bits_per_weight=4.25, max_scale=31),
        NonLinearGrid(4, 32, name="IQ4_NL", bits_per_weight=4.5),
        GgufGrid(4, 32, name="Q4_0", bits_per_weight=4.5),
        GgufGrid(4, 32, False, name="Q4_K", bits_per_weight=4.5, max_scale=63),
        GgufGrid(5, 32, name="Q5_0", bits_per_weight=5.5),
        GgufGrid(5, 32, False, name="Q5_K", bits_per_weight=5.5, max_scale=63),
        GgufGrid(5, 32, False, name="Q5_1", bits_per_weight=6.0),
        GgufGrid(6, 16, name="Q6_K", bits_per_weight=6.5625, max_scale=127),
        GgufGrid(8, 32, name="Q8_0", bits_per_weight=8.5),
    )
}
