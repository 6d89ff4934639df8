"""Half-quadratic quantization (Badri and Shaji, 2023) to 4 bits, with the authors' defaults.

It needs no data. It moves each group's zero point to reduce a norm of the error with p < 1, which
lets a few outliers be wrong so that the other weights are closer.
"""

import torch
from torch import Tensor

GROUP = 64
_TOP_LEVEL, _NORM, _BETA, _ROUNDS = 15, 0.7, 10.0, 20
_LEAST_RANGE, _MOST_LEVELS_PER_UNIT = 1e-4, 2e4


def quantize(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Levels [groups, GROUP], and steps and zeros [groups, 1]. A value is (level - zero) x step."""
    flat = weight.flatten()
    groups = torch.cat([flat, flat[-1:].expand(-len(flat) % GROUP)]).view(-1, GROUP)
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    scales = torch.where(high - low > _LEAST_RANGE, _TOP_LEVEL / (high - low), 1.0)
    scales = scales.clamp(max=_MOST_LEVELS_PER_UNIT)
    zeros, least_error = (-low * scales).round(), torch.inf

    def levels_at(zeros: Tensor) -> Tensor:
        return (groups * scales + zeros).round().clamp(0, _TOP_LEVEL)

    for _ in range(0 if weight.is_meta else _ROUNDS):
        levels = levels_at(zeros)
        errors = groups - (levels - zeros) / scales
        sizes = errors.abs()
        outliers = errors.sign() * (sizes - sizes ** (_NORM - 1) / _BETA).clamp(min=0)
        zeros = (levels - (groups - outliers) * scales).mean(1, keepdim=True)
        if (error := sizes.mean().item()) >= least_error:
            break
        least_error = error
    return levels_at(zeros), 1 / scales, zeros
