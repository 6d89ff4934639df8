"""The part of compressed-tensors that holds small floats: FP8, NVFP4 and MXFP4."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantization.errors import QuantizationError
from quantization.float_grid import E4M3, FP8_BLOCK, FloatGrid, FloatWeight, float_grid
from quantization.formats.scheme import (
    QuantizedLayer,
    Scheme,
    Tensors,
    pack_pairs,
    require,
    unpack_pairs,
)
from quantization.recipe import Activations

LAYOUTS = {
    "fp8": "float-quantized",
    "fp8_block": "float-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
}
FIELDS = ("weight_global_scale", "input_global_scale")

_NVFP4 = {"strategy": "tensor_group", "group_size": 16}
_MXFP4 = {"strategy": "group", "group_size": 32}
# For each grid, the settings that tell it from the others: of its weights, and of its inputs.
_SETTINGS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "fp8": ({"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
    "fp8_block": (
        {"strategy": "block", "block_structure": [FP8_BLOCK, FP8_BLOCK]},
        {"strategy": "group", "group_size": FP8_BLOCK, "dynamic": True},
    ),
    "nvfp4": (_NVFP4, _NVFP4 | {"dynamic": "local"}),
    "mxfp4": (_MXFP4, _MXFP4 | {"dynamic": True}),
}
_SCALE_DTYPES = {"nvfp4": E4M3, "mxfp4": torch.uint8}
# MXFP4 stores a scale as its exponent plus this.
_EXPONENT_BIAS = 127


def describe(grid: FloatGrid) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of the weights, and of the inputs if those are rounded too."""
    common = {"num_bits": grid.bits, "type": "float", "symmetric": True, "dynamic": False}
    if grid.name in _SCALE_DTYPES:
        common["scale_dtype"] = str(_SCALE_DTYPES[grid.name])
    weights, inputs = _SETTINGS[grid.name]
    return common | weights, common | inputs


def parse(
    weights: Mapping[str, Any], inputs: Mapping[str, Any] | None
) -> tuple[FloatGrid, Activations]:
    if weights["strategy"] == "tensor":  # every channel has the same scale
        weights = {**weights, "strategy": "channel"}
    for grid in map(float_grid, _SETTINGS):
        wanted = _SETTINGS[grid.name][0] | {"num_bits": grid.bits}
        if all(weights.get(key) == value for key, value in wanted.items()):
            return grid, _activations(grid, inputs)
    raise QuantizationError("its float weights are not FP8, NVFP4 or MXFP4")


def _activations(grid: FloatGrid, inputs: Mapping[str, Any] | None) -> Activations:
    if not inputs:
        return None
    wanted = _SETTINGS[grid.name][1]
    if grid.name == "fp8" and not inputs.get("dynamic"):
        wanted = {"strategy": "tensor", "dynamic": False}
    for key, value in (wanted | {"type": "float", "num_bits": grid.bits}).items():
        require(inputs, key, value)
    return "dynamic" if wanted["dynamic"] is True else "static"


def encode(layer: QuantizedLayer, grid: FloatGrid) -> dict[str, Tensor]:
    weight = layer.weight
    assert isinstance(weight, FloatWeight)
    tensors = {_input_field(grid, name): each for name, each in layer.inputs.items()}
    if grid.bits == 8:
        rows = FP8_BLOCK if grid.group_size else 1
        return tensors | {"weight": weight.levels.view(E4M3), "weight_scale": weight.scales[::rows]}
    tensors["weight_packed"] = pack_pairs(weight.levels)
    if weight.global_scale is None:
        return tensors | {"weight_scale": mxfp4_exponents(weight.scales)}
    tensors["weight_global_scale"] = weight.global_scale[0].clone()
    return tensors | {"weight_scale": weight.scales.to(E4M3)}


def decode(tensors: Tensors, scheme: Scheme, grid: FloatGrid) -> QuantizedLayer:
    scales, global_scale = torch.atleast_2d(tensors["weight_scale"]), None
    if grid.bits == 8:
        if tensors["weight"].dtype != E4M3:
            raise TypeError(f"FP8 weights are {tensors['weight'].dtype}")
        levels = tensors["weight"].view(torch.uint8)
        if grid.group_size:  # the last block may be lower than the others
            scales = scales.repeat_interleave(FP8_BLOCK, 0)[: len(levels)]
        scales = scales.expand(len(levels), -1)
    else:
        levels = unpack_pairs(tensors["weight_packed"])
        if grid.name == "nvfp4":
            global_scale = tensors["weight_global_scale"].float().expand(len(levels), 1)
        else:
            scales = torch.exp2(scales.float() - _EXPONENT_BIAS)
    zeros = torch.zeros(scales.shape, dtype=torch.uint8)
    weight = FloatWeight(levels, scales.float(), zeros, None, grid.bits, global_scale)
    is_static = scheme.activations == "static"
    return QuantizedLayer(
        weight, {"scale": tensors[_input_field(grid, "scale")]} if is_static else {}
    )


def mxfp4_exponents(scales: Tensor) -> Tensor:
    return (torch.frexp(scales).exponent - 1 + _EXPONENT_BIAS).to(torch.uint8)


def _input_field(grid: FloatGrid, name: str) -> str:
    return "input_global_scale" if (grid.name, name) == ("nvfp4", "scale") else f"input_{name}"
