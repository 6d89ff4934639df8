"""AutoAWQ's GEMM format: 4 bits, packed along the outputs."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from quantization.formats.scheme import (
    Coverage,
    QuantizedLayer,
    Scheme,
    Tensors,
    pack,
    require,
    unpack,
)
from quantization.grid import Grid, QuantizedWeight

MARK = "qweight"
FIELDS = (MARK, "qzeros", "scales")

# The outputs in an int32, from its low bits up, and the way back.
_ORDER, _BACK = [0, 2, 4, 6, 1, 3, 5, 7], [0, 4, 1, 5, 2, 6, 3, 7]


def describe(scheme: Scheme, coverage: Coverage) -> dict[str, Any]:
    return {
        "quant_method": "awq",
        "version": "gemm",
        "bits": 4,
        "group_size": scheme.grid.group_size or -1,
        "zero_point": True,  # a symmetric grid's are all 8
        "modules_to_not_convert": [*coverage.skipped, *coverage.outside],
    }


def parse(config: Mapping[str, Any]) -> Scheme:
    require(config, "version" if "version" in config else "format", "gemm")
    require(config, "zero_point", True)
    size = config.get("group_size", 128)
    return Scheme("awq", Grid(require(config, "bits", 4), size if size > 0 else None, False))


def encode(layer: QuantizedLayer, scheme: Scheme) -> dict[str, Tensor]:
    levels, zeros = (
        pack(_shuffled(values.T, _ORDER), 4) for values in (layer.weight.levels, layer.weight.zeros)
    )
    return {MARK: levels, "qzeros": zeros, "scales": layer.weight.scales.T}


def decode(tensors: Tensors, scheme: Scheme) -> QuantizedLayer:
    levels, zeros = (_shuffled(unpack(tensors[name], 4), _BACK).T for name in (MARK, "qzeros"))
    return QuantizedLayer(QuantizedWeight(levels.contiguous(), tensors["scales"].T, zeros))


def _shuffled(values: Tensor, order: list[int]) -> Tensor:
    return values.unflatten(1, (-1, 8))[..., order].flatten(1)
