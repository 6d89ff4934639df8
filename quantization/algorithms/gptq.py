"""GPTQ: rounds one input's weights at a time, and lets the later ones make up for the error.

It is the LDL form of the algorithm, which gives the same levels from one Cholesky factor, with
no inverse. Groups are runs of neighbours whatever the order, so no kernel has to permute.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantization.errors import QuantizationError
from quantization.grid import Grid, QuantizedWeight
from quantization.recipe import Gptq

# Errors are fed back in blocks of columns, so that most of the work is in matrix products.
_BLOCK, _INNER_BLOCK = 128, 8
# Any finite Hessian can be factored long before this.
_MAX_DAMPING = 1e6
# Trying each scale means finishing one group before the next, which gives up some of the gain of
# activation order. That pays for groups up to this size, with at least this many scales to try.
_LARGEST_TRIED_GROUP, _FEWEST_TRIED_SCALES = 64, 8


def gptq(
    weight: Tensor, gram: Tensor, grid: Grid, how: Gptq, clips: bool
) -> tuple[QuantizedWeight, float]:
    """Quantizes `weight` [outputs, inputs], and returns it with the damping that was needed.

    `gram` is the Hessian X'X [inputs, inputs]. With `clips`, the scales come from a clip search.
    """
    grid, width = grid.for_matrix(weight), weight.shape[1]
    size = grid.group_size or width
    is_small = clips and size <= _LARGEST_TRIED_GROUP
    candidates = list(grid.candidates(grid.grouped(weight))) if is_small else []
    tries_scales = len(candidates) >= _FEWEST_TRIED_SCALES
    order = _order(gram.diagonal(), how.act_order, size if tries_scales else 1)
    factor, damping = _cholesky(gram[order][:, order], how.damping)
    pivots = factor.diagonal().clone()
    # What an input's error still costs, once the others have made up for it.
    cost = pivots.square()
    columns, feedback = weight.T[order].contiguous(), factor.div_(pivots).T.contiguous()
    groups = (order // size).tolist()
    if tries_scales:
        steps, scales, zeros = _with_best_scales(columns, feedback, cost, groups, candidates, grid)
    else:
        scales, zeros = grid.fit(weight, cost[order.argsort()] if clips else None)
        steps = _with_fixed_scales(columns, feedback, groups, scales, zeros, grid)
    return grid.rounded(grid.grouped(steps[order.argsort()].T), scales, zeros), damping


def corrected(weight: Tensor, gram: Tensor, drift: Tensor, tokens: int, damping: float) -> Tensor:
    """The weight that best reproduces the float model's outputs from the quantized model's inputs.

    `gram` is X'X [inputs, inputs]. `drift` is D'X [outputs, inputs], where D is the outputs' error.
    """
    # With few tokens for each input, it would fit their noise.
    factor, _ = _cholesky(gram.clone(), damping + weight.shape[1] / (2 * tokens))
    return weight + torch.cholesky_solve(drift.T, factor).T


def _order(energy: Tensor, act_order: bool, run: int) -> Tensor:
    """The inputs from the last to be rounded to the first. Each `run` of them stays together."""
    if not act_order:
        return torch.arange(len(energy) - 1, -1, -1, device=energy.device)
    runs = energy.view(-1, run)
    starts = torch.arange(0, len(energy), run, device=energy.device)
    inside = runs.argsort(dim=1, stable=True) + starts[:, None]
    return inside[runs.amax(1).argsort(stable=True)].flatten()


def _cholesky(gram: Tensor, damping: float) -> tuple[Tensor, float]:
    """Damping rises until the matrix can be factored.

    Half of it is a share of the diagonal's mean, and half a share of each entry. The second half
    weakens every correlation, since those of the calibration text hold only in part for other text.
    """
    diagonal = gram.diagonal().clone()
    unit = (diagonal + (diagonal.mean().item() or 1.0)) / 2
    while True:
        gram.diagonal().copy_(diagonal + damping * unit)
        factor, failed = torch.linalg.cholesky_ex(gram)
        # A pivot that is lost in fp32's rounding would feed noise back, much enlarged.
        if not failed and (factor.diagonal().square() > 1e-6 * gram.diagonal()).all():
            return factor, damping
        if damping > _MAX_DAMPING:
            raise QuantizationError(
                "GPTQ cannot factor a layer's Hessian, because its inputs are too large or not "
                "finite. If the model runs in float16, set bf16; otherwise check its weights."
            )
        damping = max(10 * damping, 1e-4)


def _with_fixed_scales(
    columns: Tensor, feedback: Tensor, groups: list[int], scales: Tensor, zeros: Tensor, grid: Grid
) -> Tensor:
    """Each column in steps of its scale. Row j of `feedback` weighs the later columns' errors."""
    by_group = list(zip(scales.T.contiguous(), zeros.T.contiguous(), strict=True))
    steps = torch.empty_like(columns)
    for end in range(len(columns), 0, -_BLOCK):
        span = slice(max(end - _BLOCK, 0), end)
        wanted = torch.addmm(columns[span], feedback[span, end:], columns[end:])
        scaling = [by_group[group] for group in groups[span]]
        steps[span] = _round_span(columns[span], wanted, feedback[span, span], scaling, grid)
    return steps


def _with_best_scales(
    columns: Tensor,
    feedback: Tensor,
    cost: Tensor,
    groups: list[int],
    candidates: Sequence[tuple[Tensor, Tensor]],
    grid: Grid,
) -> tuple[Tensor, Tensor, Tensor]:
    """Rounds each group once for every candidate scale, and keeps each output's best result.

    A search beforehand cannot know where the feedback will move the weights. Returns the steps,
    the scales and the zeros.
    """
    (width, outputs), count = columns.shape, len(candidates)
    steps = torch.empty_like(columns)
    scales, zeros = (torch.empty_like(each) for each in candidates[0])
    size, rows = width // scales.shape[1], torch.arange(outputs, device=columns.device)
    for end in range(width, 0, -size):
        span, group = slice(end - size, end), groups[end - 1]
        wanted = torch.addmm(columns[span], feedback[span, end:], columns[end:]).repeat(1, count)
        errors = columns[span].repeat(1, count)
        scale, zero = (torch.cat([each[side][:, group] for each in candidates]) for side in (0, 1))
        tried = _round_span(errors, wanted, feedback[span, span], [(scale, zero)] * size, grid)
        losses = cost[span] @ wanted.addcmul_(tried, scale, value=-1).square_()
        best = losses.view(count, outputs).argmin(0) * outputs + rows
        steps[span], columns[span] = tried[:, best], errors[:, best]
        scales[:, group], zeros[:, group] = scale[best], zero[best]
    return steps, scales, zeros


def _round_span(
    columns: Tensor,
    wanted: Tensor,
    feedback: Tensor,
    scaling: Sequence[tuple[Tensor, Tensor]],
    grid: Grid,
) -> Tensor:
    """Rounds from the last column to the first, each by its scale and zero, and returns the steps.

    `columns` become their errors. `wanted` are the values to round, and take up the feedback.
    """
    steps = torch.empty_like(columns)
    for end in range(len(columns), 0, -_INNER_BLOCK):
        start = max(end - _INNER_BLOCK, 0)
        wanted[start:end].addmm_(feedback[start:end, end:], columns[end:])
        for j in reversed(range(start, end)):
            scale, zero = scaling[j]
            steps[j] = grid.snap(wanted[j] / scale, zero)
            error = columns[j].addcmul_(steps[j], scale, value=-1)
            wanted[start:j].addcmul_(feedback[start:j, j, None], error)
    return steps
