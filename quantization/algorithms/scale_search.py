"""Chooses by how much to divide each channel of an input, and multiply its weights.

`tie` gives channels that must share a scale the largest of their values.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from quantization.grid import Grid
from quantization.input_transform import round_activations, static_scale
from quantization.recipe import Activations

Tie = Callable[[Tensor], Tensor]

_EXPONENTS = [hundredths / 100 for hundredths in range(21, 80)]
_CONSTANTS = [halves / 2 for halves in range(2, 12)]
_AWQ_EXPONENTS = [twentieths / 20 for twentieths in range(20)]
_ROUNDS_OF_K_MEANS = 20


def smoothing(largest: Tensor, weights: Sequence[Tensor], tie: Tie, alpha: float) -> Tensor:
    """SmoothQuant's formula, from each channel's largest input and largest weight."""
    return _formula(tie(largest), tie(_column_peaks(weights)), alpha)


def piecewise(
    largest: Tensor,
    sample: Tensor,
    weights: Sequence[Tensor],
    tie: Tie,
    alpha: float,
    counts: Sequence[int],
    grid: Grid,
    activations: Activations,
) -> Tensor:
    """Groups the channels by size. In turn, each group takes the scales that round best."""
    inputs, peaks = tie(largest), tie(_column_peaks(weights))
    wanted = [sample @ weight.T for weight in weights]

    def loss(scales: Tensor) -> float:
        x = sample / scales
        if activations:
            step = static_scale((largest / scales).amax(), torch.float32, grid)
            x = round_activations(x, step if activations == "static" else None, grid)
        pairs = zip(weights, wanted, strict=True)
        return float(sum((x @ grid.nearest(w * scales).T - y).square().sum() for w, y in pairs))

    candidates = [_formula(inputs, peaks, exponent) for exponent in _EXPONENTS]
    candidates += [torch.full_like(inputs, constant) for constant in _CONSTANTS]
    results = []
    for count in counts:
        best = _formula(inputs, peaks, alpha)
        for piece in _pieces(inputs, count):
            best = min([best, *(each.where(piece, best) for each in candidates)], key=loss)
        results.append(best)
    return min(results, key=loss)


def awq(mean: Tensor, gram: Tensor, weights: Sequence[Tensor], tie: Tie, grid: Grid) -> Tensor:
    """The power of the inputs' mean magnitude that rounds best. The power 0 changes nothing."""
    mean = tie(mean)
    mean = mean.clamp(min=max(1e-4 * mean.mean().item(), 1e-12))

    def loss(scales: Tensor) -> float:
        errors = (grid.nearest(weight * scales).div_(scales).sub_(weight) for weight in weights)
        return float(sum(output_energy(error, gram) for error in errors))

    powers = (mean**exponent for exponent in _AWQ_EXPONENTS)
    return min((power / (power.max() * power.min()).sqrt() for power in powers), key=loss)


def output_energy(weight: Tensor, gram: Tensor) -> Tensor:
    """The summed squares of this weight's outputs, on the inputs that made `gram`."""
    return (weight @ gram).mul_(weight).sum()


def _column_peaks(weights: Sequence[Tensor]) -> Tensor:
    return torch.stack([weight.abs().amax(0) for weight in weights]).amax(0)


def _formula(inputs: Tensor, weights: Tensor, alpha: float) -> Tensor:
    # A channel that was near zero in calibration may not be later, so its scale is limited.
    inputs = inputs.clamp(min=max(0.01 * inputs.median().item(), 1e-5))
    weights = weights.clamp(min=max(0.01 * weights.median().item(), 1e-5))
    return inputs**alpha / weights ** (1 - alpha)


def _pieces(values: Tensor, count: int) -> list[Tensor]:
    """Masks of the clusters that k-means finds, from the smallest values to the largest."""
    centres = torch.linspace(values.min().item(), values.max().item(), count, device=values.device)
    for _ in range(_ROUNDS_OF_K_MEANS):
        nearest = (values[:, None] - centres).abs().argmin(1)
        centres = centres.scatter_reduce(0, nearest, values, "mean", include_self=False)
    return [nearest == piece for piece in nearest.unique()]
