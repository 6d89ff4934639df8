"""GPTQ: rounds one input's weights at a time, and lets the later ones make up for the error.

It is the LDL form of the algorithm, which gives the same levels from one Cholesky factor, with
no inverse. Groups are runs of neighbours whatever the order, so no kernel has to permute.
"""

import torch
from torch import Tensor

from quantization.errors import QuantizationError
from quantization.grid import Grid, QuantizedWeight
from quantization.recipe import Gptq

_BLOCK = 128
# Any finite Hessian can be factored long before this.
_MAX_DAMPING = 1e6


def gptq(
    weight: Tensor, gram: Tensor, grid: Grid, how: Gptq, clips: bool
) -> tuple[QuantizedWeight, float]:
    """Quantizes `weight` [outputs, inputs], and returns it with the damping that was needed.

    `gram` is the Hessian X'X [inputs, inputs]. With `clips`, the scales come from a clip search.
    """
    width, energy = weight.shape[1], gram.diagonal()
    # The loop runs from the last column to the first.
    backwards = torch.arange(width - 1, -1, -1, device=weight.device)
    order = energy.argsort(stable=True) if how.act_order else backwards
    factor, damping = _cholesky(gram[order][:, order], how.damping)
    pivots = factor.diagonal().clone()
    # What an input's error still costs, once the others have made up for it.
    cost = pivots.square()[order.argsort()]
    grid = grid.for_matrix(weight)
    scales, zeros = grid.fit(weight, cost if clips else None)
    groups = (order // (width // scales.shape[1])).tolist()
    steps = _steps(weight.T[order], factor.div_(pivots).T.contiguous(), groups, scales, zeros, grid)
    return grid.rounded(grid.grouped(steps[order.argsort()].T), scales, zeros), damping


def corrected(weight: Tensor, gram: Tensor, drift: Tensor, tokens: int, damping: float) -> Tensor:
    """The weight that best reproduces the float model's outputs from the quantized model's inputs.

    `gram` is X'X [inputs, inputs]. `drift` is D'X [outputs, inputs], where D is the outputs' error.
    """
    # With few tokens for each input, it would fit their noise.
    factor, _ = _cholesky(gram.clone(), damping + weight.shape[1] / (2 * tokens))
    return weight + torch.cholesky_solve(drift.T, factor).T


def _cholesky(gram: Tensor, damping: float) -> tuple[Tensor, float]:
    """Damping is a share of the diagonal's mean. It rises until the matrix can be factored."""
    diagonal = gram.diagonal().clone()
    unit = diagonal.mean().item() or 1.0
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


def _steps(
    columns: Tensor, feedback: Tensor, groups: list[int], scales: Tensor, zeros: Tensor, grid: Grid
) -> Tensor:
    """Each column's distance from its zero, in steps. Row j of `feedback` weighs later errors."""
    by_group = list(zip(scales.T.contiguous(), zeros.T.contiguous(), strict=True))
    steps, errors = torch.empty_like(columns), columns  # a column becomes its error
    for end in range(len(columns), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        wanted = torch.addmm(columns[start:end], feedback[start:end, end:], errors[end:])
        for j in reversed(range(start, end)):
            scale, zero = by_group[groups[j]]
            step = torch.addmv(wanted[j - start], errors[j + 1 : end].T, feedback[j, j + 1 : end])
            steps[j] = grid.snap(step.div_(scale), zero)
            errors[j].addcmul_(steps[j], scale, value=-1)
    return steps
