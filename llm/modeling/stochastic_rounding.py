"""Stochastic rounding from fp32 to 16 bits.

A tuned weight is often closer to its starting value than to any other 16-bit number, so rounding to
the nearest would undo the tuning. Rounding up or down at random, without bias, keeps it on average.
"""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from llm.modeling.devices import send
from llm.modeling.precision import dtype_name

# If rounding would lose more than this share of the weights' change, a wider dtype is saved.
MAX_LOST_SHARE = 0.05
# The bits of fp32's significand that each dtype lacks.
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}


def round_stochastically(
    exact: Tensor,
    dtype: torch.dtype,
    seed: str,
    shape: Sequence[int] | None = None,
    offsets: Sequence[int] | None = None,
) -> Tensor:
    """Rounds finite fp32 numbers. One that `dtype` can hold stays as it is.

    `exact` may be the shard at `offsets` of a weight of `shape`. The result depends on `seed` and
    on each number's place in the whole weight, so it is the same on every device and in any layout.
    """
    if dtype not in _DROPPED_BITS:
        return exact.to(dtype)
    step, generator = 1 << _DROPPED_BITS[dtype], torch.Generator()
    generator.manual_seed(zlib.crc32(seed.encode()))
    # A random number for each row and each column. Their sums are uniform, and independent in
    # pairs, which is all that the mean and the variance need.
    noise = torch.zeros((), dtype=torch.int32, device=exact.device)
    for dim, size in enumerate(exact.shape):
        drawn = torch.randint(step, [shape[dim] if shape else size], generator=generator)
        drawn = drawn.narrow(0, offsets[dim] if offsets else 0, size).int()
        noise = noise[..., None] + send(drawn, exact.device)
    bits = noise.bitwise_and_(step - 1).add_(exact.view(torch.int32)).bitwise_and_(-step)
    return bits.view(torch.float32).to(dtype)


def wider_dtype_warning(source: torch.dtype, dtype: torch.dtype, weights: int, lost: str) -> str:
    return (
        f"In {dtype_name(source)}, over {MAX_LOST_SHARE:.0%} of the {lost} would be lost, so "
        f"the model is saved in {dtype_name(dtype)} ({weights * dtype.itemsize / 2**30:.1f} GiB). "
        f"Serve it in {dtype_name(dtype)} too."
    )
