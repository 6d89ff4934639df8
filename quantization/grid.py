"""The integer grid of a weight matrix: how its scales are chosen, and rounding onto it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# The shares of a group's range that the clip search tries, beside the whole.
_SHARES = tuple(1 - step / 50 for step in range(1, 16))
_END_SHARES = (1.0, 0.94, 0.88, 0.82, 0.74)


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

    def split(self, heights: Sequence[int]) -> list["QuantizedWeight"]:
        parts = (tensor.split(list(heights)) for tensor in (self.levels, self.scales, self.zeros))
        return [QuantizedWeight(a, b, c, self.groups) for a, b, c in zip(*parts, strict=True)]

    def cpu(self) -> "QuantizedWeight":
        return QuantizedWeight(self.levels.cpu(), self.scales.cpu(), self.zeros.cpu(), self.groups)


@dataclass(frozen=True)
class Grid:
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

    def round(self, weight: Tensor, importance: Tensor | None = None) -> QuantizedWeight:
        """Rounds to the nearest level, on the grid that `fit` gives."""
        scales, zeros = self.fit(weight, importance)
        levels = self._levels(self._grouped(weight), scales, zeros)
        return self.rounded(levels.flatten(1), scales, zeros)

    def round_stochastically(self, weight: Tensor, seed: int) -> QuantizedWeight:
        """Rounds up with the chance that makes the mean right."""
        (scales, zeros), groups = self.fit(weight), self._grouped(weight)
        noise = torch.rand(groups.shape, generator=torch.Generator().manual_seed(seed)) - 0.5
        levels = self._levels(groups + noise.to(groups.device) * scales[..., None], scales, zeros)
        return self.rounded(levels.flatten(1), scales, zeros)

    def alignment(self, weight: Tensor) -> float:
        """1 if the weights lie on the levels, and 0 if they are spread evenly between them."""
        steps = self._grouped(weight) / self.fit(weight)[0][..., None]
        return steps.mul_(2 * math.pi).cos_().mean().item()

    def nearest(self, weight: Tensor) -> Tensor:
        """The values of `round(weight)`, in fewer passes."""
        scales, zeros = self.fit(weight)
        return self._values(self._grouped(weight), scales, zeros).flatten(1)

    def rounded(self, levels: Tensor, scales: Tensor, zeros: Tensor) -> QuantizedWeight:
        return QuantizedWeight(
            levels.to(torch.uint8), scales.to(self.scale_dtype), zeros.to(torch.uint8)
        )

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each group's scale and zero, in fp32. With `importance`, its range may be clipped.

        That is a weight for each input's squared error, or the inputs' Gram matrix.
        """
        groups = self._grouped(weight)
        low, high = groups.amin(-1).clamp_(max=0), groups.amax(-1).clamp_(min=0)
        best = self._spanning(low, high)
        if importance is None:
            return best
        importance = _by_group(importance, groups.shape[-1])
        least = self._loss(groups, *best, importance)
        for scales, zeros in self._clipped(low, high):
            loss = self._loss(groups, scales, zeros, importance)
            best = scales.where(loss < least, best[0]), zeros.where(loss < least, best[1])
            least = torch.minimum(loss, least)
        return best

    def _grouped(self, weight: Tensor) -> Tensor:
        return weight.float().unflatten(1, (-1, self.group_size or weight.shape[1]))

    def _spanning(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        if not self.symmetric:
            scales = self._stored((high - low) / self.top)
            return scales, (-low / scales).round_().clamp_(0, self.top)
        if self.bits == 8:
            scales = torch.maximum(-low, high) / (self.middle - 1)
        else:
            # There is one more level below zero than above. A negative scale gives it to `high`.
            longer, shorter = torch.maximum(-low, high), torch.minimum(-low, high)
            scales = torch.maximum(longer / self.middle, shorter / (self.middle - 0.5))
            scales = scales.where(-low >= high, -scales)
        return self._stored(scales), torch.full_like(scales, self.middle)

    def _clipped(self, low: Tensor, high: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        if self.symmetric:
            shares = [(share, share) for share in _SHARES]
        else:
            shares = [(a, b) for a in _END_SHARES for b in _END_SHARES][1:]
        return (self._spanning(low * a, high * b) for a, b in shares)

    def _stored(self, scales: Tensor) -> Tensor:
        stored = scales.to(self.scale_dtype).float()
        # The least positive float16, for a group that is all zeros, or nearly.
        return stored.masked_fill_(stored == 0, 2.0**-24)

    def _levels(self, groups: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return (groups / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, self.top)

    def _values(self, groups: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return self._levels(groups, scales, zeros).sub_(zeros[..., None]).mul_(scales[..., None])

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
