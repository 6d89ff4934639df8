"""An exact checksum of weights' bits. It is summed on their device, which makes it fast."""

from collections.abc import Iterable

import torch
from torch import Tensor

from llm.stored import digest

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(weights: Iterable[Tensor]) -> str:
    return digest(str([number for weight in weights for number in checksums(weight)]))


def checksums(weight: Tensor) -> list[int]:
    bits = weight.detach().reshape(-1).view(_INTEGERS[weight.element_size()])
    return torch.stack([part.sum(dtype=torch.int64) for part in bits.split(2**22)]).tolist()
