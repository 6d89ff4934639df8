"""Checks that an export's files hold what was scored, without keeping the weights in memory."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from llm.errors import ScullerError
from quantization.driver import Weights
from quantization.formats.scheme import QuantizedLayer

# As a share of a tensor's norm. It is above fp32's rounding, and below one wrong level.
_TOLERANCE = 1e-5


class _Sketch(NamedTuple):
    """A few random projections of a tensor. Any change to its values or their order shows."""

    shape: torch.Size
    projections: Tensor
    norm: float

    def matches(self, tensor: Tensor) -> bool:
        if tensor.shape != self.shape:
            return False
        return bool((_projections(tensor) - self.projections).abs().max() <= _TOLERANCE * self.norm)


class ReadBack:
    def __init__(self) -> None:
        self._sketches: dict[str, _Sketch] = {}

    def watching(self, layers: Iterable[Weights]) -> Iterator[Weights]:
        """Passes the layers on to the writer, and notes what they hold."""
        for layer in layers:
            for name, weight in layer.items():
                if isinstance(weight, QuantizedLayer):
                    for kind, tensor in weight.inputs.items():
                        self._note(input_name(name.removesuffix(".weight"), kind), tensor)
                    self._note(name, weight.weight.values())
                else:
                    self._note(name, weight)
            yield layer

    def compare(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """`tensors` are those of the files, named as the layers named them."""
        unread = set(self._sketches)
        for name, tensor in tensors:
            if name in self._sketches and not self._sketches[name].matches(tensor):
                raise damaged(f"{name} differs from what was scored")
            unread.discard(name)
        if unread:
            raise damaged(f"{min(unread)} is missing")

    def _note(self, name: str, tensor: Tensor) -> None:
        self._sketches[name] = _Sketch(
            tensor.shape, _projections(tensor), tensor.float().norm().item()
        )


def input_name(layer: str, kind: str) -> str:
    return f"{layer}.input_{kind}"


def damaged(cause: str) -> ScullerError:
    return ScullerError(
        f"The export was read back, and {cause}, so it was not kept. Check the disk, or try "
        "another export_format."
    )


def _projections(tensor: Tensor) -> Tensor:
    rows = torch.atleast_2d(tensor.detach().float().cpu()).flatten(1)
    return (rows @ _directions(rows.shape[1])[:, 0]) @ _directions(len(rows))


@functools.cache
def _directions(size: int) -> Tensor:
    """[size, 4], with no number near 0, so that every weight counts."""
    noise = torch.rand(size, 4, generator=torch.Generator().manual_seed(size), device="cpu") - 0.5
    return noise + 0.5 * noise.sign()
