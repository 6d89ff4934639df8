"""Shares a number of bits out among layers, so that their summed error is small."""

from collections.abc import Sequence
from typing import NamedTuple


class Option(NamedTuple):
    bits: int
    error: float


def allocate(options: Sequence[Sequence[Option]], budget: float) -> list[int]:
    """The index of the chosen option of each layer. The smallest ones must fit in `budget`.

    From the smallest, it keeps taking the upgrade that fits and removes most error for each bit.
    """
    chosen = [each.index(min(each)) for each in options]
    left = budget - sum(each[index].bits for each, index in zip(options, chosen, strict=True))
    while True:
        upgrades = [
            ((now.error - other.error) / (other.bits - now.bits), other.bits - now.bits, at, index)
            for at, each in enumerate(options)
            for now in [each[chosen[at]]]
            for index, other in enumerate(each)
            if 0 < other.bits - now.bits <= left and other.error < now.error
        ]
        if not upgrades:
            return chosen
        _, extra_bits, at, chosen_index = max(upgrades)
        chosen[at], left = chosen_index, left - extra_bits
