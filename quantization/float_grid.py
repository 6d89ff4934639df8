"""Grids of small floats: FP8 (E4M3), and 4 bits (E2M1) as NVFP4 and MXFP4 scale them.

Each also rounds a layer's input, as compressed-tensors does in front of such weights.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from quantization.grid import Grid, QuantizedWeight

E4M3 = torch.float8_e4m3fn
_E4M3_MAX, _E2M1_MAX = 448.0, 6.0
# The values of the codes 0 to 7. The fourth bit is the sign.
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# The height and the width of the blocks that share a scale under `fp8_block`.
FP8_BLOCK = 128


@dataclass(frozen=True)
class FloatWeight(QuantizedWeight):
    """Its levels are the bit patterns of small floats, and its zeros are 0."""

    bits: int = 8
    # NVFP4 divides its scales by one number for the matrix. It is repeated here, as [outputs, 1].
    global_scale: Tensor | None = None

    def values(self) -> Tensor:
        if self.bits == 8:
            steps = _from_e4m3(self.levels)
        else:
            table = torch.tensor([*_E2M1, *(-each for each in _E2M1)], device=self.levels.device)
            steps = table[self.levels.int()]
        scales = self.scales.float()
        if self.global_scale is not None:
            scales = scales / self.global_scale
        return steps.unflatten(1, (scales.shape[1], -1)).mul_(scales[..., None]).flatten(1)


@dataclass(frozen=True)
class FloatGrid(Grid, ABC):
    name: ClassVar[str]

    @abstractmethod
    def input_scales(self, peaks: Tensor, global_scale: Tensor | None) -> Tensor:
        """The scales of groups of inputs, from each group's largest magnitude."""

    def round_inputs(self, x: Tensor, static_scale: Tensor | None) -> Tensor:
        groups = x.unflatten(-1, (-1, self.group_size or x.shape[-1]))
        scales = self.input_scales(groups.abs().amax(-1, keepdim=True), static_scale)
        return self.snap(groups / scales, scales).mul_(scales).flatten(-2)

    def snap(self, steps: Tensor, zeros: Tensor) -> Tensor:
        if self.bits == 8:
            return _from_e4m3(_to_e4m3(steps))
        size = steps.clamp_(-_E2M1_MAX, _E2M1_MAX).abs()
        spacing = 0.5 + 0.5 * (size >= 2) + (size >= 4)
        return steps.div_(spacing).round_().mul_(spacing)

    def rounded(self, steps: Tensor, scales: Tensor, zeros: Tensor) -> FloatWeight:
        if self.bits == 8:
            levels = _to_e4m3(steps)
        else:
            sizes = torch.tensor(_E2M1, device=steps.device)
            levels = torch.bucketize(steps.abs().contiguous(), sizes, out_int32=True)
            levels = (levels + 8 * (steps < 0)).to(torch.uint8)
        stored = scales.to(self.scale_dtype), zeros.to(torch.uint8)
        return FloatWeight(levels.flatten(1).contiguous(), *stored, bits=self.bits)

    def _around_zero(self, scales: Tensor) -> tuple[Tensor, Tensor]:
        return scales, torch.zeros_like(scales)


@dataclass(frozen=True)
class Fp8Grid(FloatGrid):
    """One scale for each output channel, and for each token of the input."""

    name = "fp8"
    bits: int = 8

    def candidates(self, groups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Floats are as precise near the top as below it, so a larger scale may fit better."""
        peaks = groups.abs().amax(-1)
        for factor in (1 + step / 8 for step in range(8)):
            yield self._around_zero(self._stored(peaks * factor / _E4M3_MAX))

    def input_scales(self, peaks: Tensor, global_scale: Tensor | None) -> Tensor:
        if global_scale is not None:  # other tools' files may have one static scale
            return global_scale.float()
        return (peaks / _E4M3_MAX).clamp_(min=2.0**-100)


@dataclass(frozen=True)
class Fp8BlockGrid(Fp8Grid):
    """One scale for each square block of weights, and for as many neighbouring inputs."""

    name = "fp8_block"
    group_size: int | None = FP8_BLOCK

    def fits(self, shape: Sequence[int]) -> bool:
        return not any(size % FP8_BLOCK for size in shape)

    def candidates(self, groups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        peaks = groups.abs().amax(-1).unflatten(0, (-1, FP8_BLOCK)).amax(1)
        yield self._around_zero(self._stored(peaks / _E4M3_MAX).repeat_interleave(FP8_BLOCK, 0))


@dataclass(frozen=True)
class Nvfp4Grid(FloatGrid):
    """Each group's scale is an E4M3 number, divided by the matrix's global scale."""

    name = "nvfp4"
    bits: int = 4
    group_size: int | None = 16
    global_scale: Tensor | None = field(default=None, compare=False)

    @staticmethod
    def global_scale_for(peak: Tensor) -> Tensor:
        """A power of two, so that it changes no rounding, and the weights are exact in bf16."""
        largest = _E4M3_MAX * _E2M1_MAX / peak.float().clamp(min=2.0**-100)
        return largest.log2().floor().exp2().reshape(1)

    def for_matrix(self, weight: Tensor) -> Self:
        if self.global_scale is not None:
            return self
        return replace(self, global_scale=self.global_scale_for(weight.abs().amax()))

    def candidates(self, groups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """There is no level between 4 and 6, so some groups fit better with their peak at 4."""
        peaks = groups.abs().amax(-1)
        for level in (6, 7, 6.5, 5.5, 5, 4.5, 4, 3.7):
            scales = self.input_scales(peaks * (_E2M1_MAX / level), self.global_scale)
            yield self._around_zero(scales)

    def input_scales(self, peaks: Tensor, global_scale: Tensor | None) -> Tensor:
        assert global_scale is not None
        scales = (peaks / _E2M1_MAX * global_scale).clamp_(2.0**-9, _E4M3_MAX)
        return _from_e4m3(_to_e4m3(scales)) / global_scale

    def rounded(self, steps: Tensor, scales: Tensor, zeros: Tensor) -> FloatWeight:
        assert self.global_scale is not None
        stored = _from_e4m3(_to_e4m3(scales * self.global_scale))
        weight = super().rounded(steps, stored, zeros)
        return replace(weight, global_scale=self.global_scale.expand(len(steps), 1))


@dataclass(frozen=True)
class Mxfp4Grid(FloatGrid):
    """Each group's scale is a power of two."""

    name = "mxfp4"
    bits: int = 4
    group_size: int | None = 32

    def candidates(self, groups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        scales = self.input_scales(groups.abs().amax(-1), None)
        return (self._around_zero(scales * factor) for factor in (1, 2, 0.5))

    def input_scales(self, peaks: Tensor, global_scale: Tensor | None) -> Tensor:
        """The scale puts the peak between 3.5 and 7. Clipping 7 to 6 loses less than doubling."""
        fractions, exponents = torch.frexp(peaks.clamp(min=2.0**-100))
        return torch.exp2((exponents - 3 + (fractions >= 7 / 8)).float())


def _to_e4m3(values: Tensor) -> Tensor:
    """The bit patterns of the nearest E4M3 numbers."""
    bounded = _where_fp8_runs(values).clamp(-_E4M3_MAX, _E4M3_MAX)
    return bounded.to(E4M3).view(torch.uint8).to(values.device)


def _from_e4m3(levels: Tensor) -> Tensor:
    return _where_fp8_runs(levels).view(E4M3).float().to(levels.device)


def _where_fp8_runs(tensor: Tensor) -> Tensor:
    return tensor.cpu() if tensor.is_mps else tensor


def float_grid(name: str, dtype: torch.dtype = torch.float32) -> FloatGrid:
    """`dtype` is that of the model's other weights, in which FP8's scales are stored."""
    grids = Fp8Grid(scale_dtype=dtype), Fp8BlockGrid(scale_dtype=dtype), Nvfp4Grid(), Mxfp4Grid()
    return next(grid for grid in grids if grid.name == name)
