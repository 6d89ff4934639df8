"""`Recipe`: the methods and number formats to apply to a model, independent of the arguments."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import torch
from torch import Tensor

from quantization.grid import Grid, QuantizedWeight

Activations = Literal["static", "dynamic"] | None


@dataclass(frozen=True)
class Shift:
    batches: int
    all_linears: bool = False
    # Centre on the channels' means, or else on the middle of their ranges.
    by_mean: bool = True


@dataclass(frozen=True)
class Smooth:
    batches: int
    # Smooth every input, even where the scales cannot be folded into a weight.
    all_linears: bool = False
    method: Literal["formula", "piecewise", "awq"] = "formula"
    alpha: float = 0.5
    # The numbers of pieces to try, and whether on all batches or only the last.
    pieces: tuple[int, ...] = (3,)
    pools_batches: bool = False
    # Without `all_linears`: wherever a weight can take the scales, or only after norms.
    wherever_foldable: bool = False


@dataclass(frozen=True)
class Gptq:
    batches: int
    act_order: bool = True
    damping: float = 0.4
    # Whether a layer also makes up for the error of those before it.
    corrects_earlier_error: bool = False


@dataclass(frozen=True)
class Recipe:
    # The grid of the decoder layers' weights. None leaves them float.
    grid: Grid | None
    activations: Activations = None
    shift: Shift | None = None
    smooth: Smooth | None = None
    gptq: Gptq | None = None
    # The batches of the clip search, and of static activation scales; 0 where there is none.
    clip_batches: int = 0
    scale_batches: int = 0
    # Whether a static scale covers the largest input, or the mean of the examples' largest.
    scales_cover_max: bool = False
    # The layers whose grid is not `grid`, by their names in the model. The embedding and the head
    # are quantized only if they are listed here.
    grids: Mapping[str, Grid] = field(default_factory=dict)
    # Whether the clip search also runs where no calibration token says which inputs matter.
    always_clips: bool = False
    # Static scales that QAT has already chosen, by the layers' names in the file.
    scales: Mapping[str, Tensor] = field(default_factory=dict)

    # How the file holds what is not on a grid: matrices and vectors.
    dtype: torch.dtype = torch.float32
    vector_dtype: torch.dtype = torch.float32
    # The vectors that stay fp32 whatever those dtypes are, because the source has them so.
    kept_in_fp32: Container[str] = ()
    # Takes a named fp32 weight to those dtypes. None rounds to the nearest.
    cast: Callable[[Tensor, torch.dtype, str], Tensor] | None = None
    # Whether the weights are quantized ones plus a small update, which rounding could undo.
    keeps_update: bool = False

    @property
    def batches(self) -> int:
        """The calibration batches that it needs."""
        steps = (step.batches for step in (self.shift, self.smooth, self.gptq) if step)
        return max(self.clip_batches, self.scale_batches, *steps)

    def grid_of(self, name: str) -> Grid:
        """The grid of a layer that is quantized."""
        grid = self.grids.get(name, self.grid)
        assert grid is not None
        return grid

    def inside(self, prefix: str) -> Self:
        """This recipe, with `grids` by the layers' names inside one decoder layer."""
        own = (name for name in self.grids if name.startswith(prefix))
        return replace(self, grids={name.removeprefix(prefix): self.grids[name] for name in own})

    def round_uncalibrated(self, weight: Tensor, grid: Grid) -> QuantizedWeight:
        clips = self.always_clips and grid.bits < 8
        return grid.round(weight, weight.new_ones(weight.shape[1]) if clips else None)

    def stored(self, name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or name in self.kept_in_fp32:
            return tensor
        dtype = self.dtype if tensor.ndim > 1 else self.vector_dtype
        return self.cast(tensor.float(), dtype, name) if self.cast else tensor.to(dtype)
