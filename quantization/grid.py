"""The integer grid of a weight matrix: how its scales are chosen, and rounding onto it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

# The shares of a group's range that the clip search tries. Those above 1 clip nothing, but may
# put the levels nearer to the weights.
_SHARES = (1.0, *(1 + step / 40 for step in range(-10, 6) if step))
_END_SHARES = (1.0, 1.06, 0.95, 0.89, 0.82)
# How often the distance to the nearest level is doubled, in the search for the level beyond.
_DOUBLINGS = 12


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix [outputs, inputs] as `(levels - zeros) * scales`. Levels and zeros are unsigned."""

    levels: Tensor
    # Both are [outputs, groups].
    scales: Tensor
    zeros: Tensor
    # Each input's group, where groups are not runs of neighbours.
    groups: Tensor | None = None

    def values(self) -> Tensor:
        levels, scales, zeros = self.levels.float(), self.scales.float(), self.zeros.float()
        if self.groups is not None:
            return levels.sub_(zeros[:, self.groups]).mul_(scales[:, self.groups])
        grouped = levels.unflatten(1, (scales.shape[1], -1))
        return grouped.sub_(zeros[..., None]).mul_(scales[..., None]).flatten(1)

    def split(self, heights: Sequence[int]) -> list[Self]:
        parts = {name: each.split(list(heights)) for name, each in self._by_row().items()}
        return [
            replace(self, **{name: each[at] for name, each in parts.items()})
            for at in range(len(heights))
        ]

    def cpu(self) -> Self:
        return replace(self, **{name: each.cpu() for name, each in self._by_row().items()})

    def _by_row(self) -> dict[str, Any]:
        """The tensors that have a row for each output, including those of a subclass."""
        return {k: v for k, v in vars(self).items() if isinstance(v, Tensor) and k != "groups"}


@dataclass(frozen=True)
class Grid:
    """Evenly spaced integer levels. A weight is stored as a number of steps of its group's scale.

    Another number format is a subclass that overrides `candidates`, `snap` and `rounded`, and
    `for_matrix` if groups share a second scale. GPTQ and the clip search use only those.
    """

    bits: int
    # None gives each output channel one scale.
    group_size: int | None = None
    symmetric: bool = True
    # Scales are rounded to the file's dtype first, so that the levels make up for it.
    scale_dtype: torch.dtype = torch.float32

    @property
    def top(self) -> int:
        return 2**self.bits - 1

    @property
    def middle(self) -> int:
        return 2 ** (self.bits - 1)

    def stored_bits(self, shape: Sequence[int]) -> int:
        """What a matrix of this shape takes in a file, with its scales and zeros."""
        outputs, inputs = shape
        per_group = 8 * self.scale_dtype.itemsize + (0 if self.symmetric else self.bits)
        return outputs * (inputs * self.bits + inputs // (self.group_size or inputs) * per_group)

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether a matrix of this shape is a whole number of groups."""
        return not shape[1] % (self.group_size or 1)

    def for_matrix(self, weight: Tensor) -> Self:
        """This grid, with any scales that several groups share fixed for `weight`."""
        return self

    def candidates(self, groups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The scales and zeros [outputs, groups] that a search tries. The first clips nothing.

        They are in fp32, but already rounded as the file rounds them, and no scale is 0.
        """
        low, high = self._ends(groups)
        if self.symmetric:
            shares = [(share, share) for share in _SHARES]
        else:
            shares = [(a, b) for a in _END_SHARES for b in _END_SHARES]
        return (self._spanning(low * a, high * b) for a, b in shares)

    def snap(self, steps: Tensor, zeros: Tensor) -> Tensor:
        """The nearest values that can be stored, for weights divided by their scales.

        It may overwrite `steps`, to whose shape `zeros` broadcasts.
        """
        if self.symmetric:
            return steps.round_().clamp_(-self.middle, self.middle - 1)
        return steps.round_().add_(zeros).clamp_(0, self.top).sub_(zeros)

    def rounded(self, steps: Tensor, scales: Tensor, zeros: Tensor) -> QuantizedWeight:
        """What is stored, for snapped `steps` [outputs, groups, group size]."""
        levels = (steps + zeros[..., None]).flatten(1).to(torch.uint8).contiguous()
        return QuantizedWeight(levels, scales.to(self.scale_dtype), zeros.to(torch.uint8))

    def round(self, weight: Tensor, importance: Tensor | None = None) -> QuantizedWeight:
        """Rounds to the nearest level, on the grid that `fit` gives."""
        grid = self.for_matrix(weight)
        scales, zeros = grid.fit(weight, importance)
        return grid.rounded(grid._steps(self.grouped(weight), scales, zeros), scales, zeros)

    def round_stochastically(self, weight: Tensor, seed: int) -> QuantizedWeight:
        """Rounds up with the chance that makes the mean right."""
        grid = self.for_matrix(weight)
        (scales, zeros), groups = grid.fit(weight), self.grouped(weight)
        nearest, other, share = grid._neighbours(groups / scales[..., None], zeros[..., None])
        noise = torch.rand(groups.shape, generator=torch.Generator().manual_seed(seed))
        return grid.rounded(other.where(noise.to(groups.device) < share, nearest), scales, zeros)

    def alignment(self, weight: Tensor) -> float:
        """1 if the weights lie on the levels, and 0 if they are spread evenly between them."""
        grid = self.for_matrix(weight)
        scales, zeros = grid.fit(weight)
        share = grid._neighbours(self.grouped(weight) / scales[..., None], zeros[..., None])[2]
        return share.mul_(2 * math.pi).cos_().mean().item()

    def nearest(self, weight: Tensor) -> Tensor:
        """The values of `round(weight)`, in fewer passes."""
        grid = self.for_matrix(weight)
        return grid._values(self.grouped(weight), *grid.fit(weight)).flatten(1)

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each group's scale and zero, in fp32. With `importance`, its range may be clipped.

        That is a weight for each input's squared error, or the inputs' Gram matrix.
        """
        groups = self.grouped(weight)
        candidates = self.candidates(groups)
        best = next(candidates)
        if importance is None:
            return best
        importance = _by_group(importance, groups.shape[-1])
        least = self._loss(groups, *best, importance)
        for scales, zeros in candidates:
            loss = self._loss(groups, scales, zeros, importance)
            best = scales.where(loss < least, best[0]), zeros.where(loss < least, best[1])
            least = torch.minimum(loss, least)
        return best

    def grouped(self, weight: Tensor) -> Tensor:
        return weight.float().unflatten(1, (-1, self.group_size or weight.shape[1]))

    def _ends(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        return groups.amin(-1).clamp_(max=0), groups.amax(-1).clamp_(min=0)

    def _spanning(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        if not self.symmetric:
            scales = self._stored((high - low) / self.top)
            return scales, (-low / scales).round_().clamp_(0, self.top)
        scales = self._symmetric_scales(low, high)
        return self._stored(scales), torch.full_like(scales, self.middle)

    def _symmetric_scales(self, low: Tensor, high: Tensor) -> Tensor:
        if self.bits == 8:
            return torch.maximum(-low, high) / (self.middle - 1)
        # There is one more level below zero than above. A negative scale gives it to `high`.
        longer, shorter = torch.maximum(-low, high), torch.minimum(-low, high)
        scales = torch.maximum(longer / self.middle, shorter / (self.middle - 0.5))
        return scales.where(-low >= high, -scales)

    def _stored(self, scales: Tensor) -> Tensor:
        stored = scales.to(self.scale_dtype).float()
        # The least positive float16, for a group that is all zeros, or nearly.
        return stored.masked_fill_(stored == 0, 2.0**-24)

    def _steps(self, groups: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return self.snap(groups / scales[..., None], zeros[..., None])

    def _neighbours(self, steps: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The nearest level, the one on the other side, and the share of the way to that one."""
        nearest = other = self.snap(steps.clone(), zeros)
        rest = steps - nearest
        for doubling in range(1, _DOUBLINGS + 1):
            other = other.where(other != nearest, self.snap(nearest + rest * 2**doubling, zeros))
        return nearest, other, (rest / (other - nearest)).masked_fill_(other == nearest, 0)

    def _values(self, groups: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return self._steps(groups, scales, zeros).mul_(scales[..., None])

    def _loss(self, groups: Tensor, scales: Tensor, zeros: Tensor, importance: Tensor) -> Tensor:
        errors = self._values(groups, scales, zeros).sub_(groups)
        if importance.ndim == 2:
            return errors.square_().mul_(importance).sum(-1)
        return torch.einsum("ogi,gij->ogj", errors, importance).mul_(errors).sum(-1)


def _by_group(importance: Tensor, size: int) -> Tensor:
    """[groups, size] of a vector, and [groups, size, size] of a matrix."""
    if importance.ndim == 1:
        return importance.view(-1, size)
    count = len(importance) // size
    blocks = importance.reshape(count, size, count, size).diagonal(dim1=0, dim2=2)
    return blocks.permute(2, 0, 1).contiguous()
