"""compressed-tensors: weights packed in int32s, or as int8 where inputs are rounded too.

`compressed_floats.py` has its FP8 and FP4 layouts.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantization.errors import QuantizationError
from quantization.float_grid import FloatGrid
from quantization.formats import compressed_floats
from quantization.formats.scheme import (
    Coverage,
    QuantizedLayer,
    Scheme,
    Tensors,
    irregular_groups,
    pack,
    require,
    unpack,
)
from quantization.grid import Grid, QuantizedWeight
from quantization.recipe import Activations

NAME = "compressed-tensors"
MARK = "weight_scale"
FIELDS = (
    *(MARK, "weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("input_scale", "input_zero_point", *compressed_floats.FIELDS),
)


def describe(scheme: Scheme, coverage: Coverage) -> dict[str, Any]:
    grid, is_dynamic = scheme.grid, scheme.activations == "dynamic"
    layout = "int-quantized" if scheme.activations else "pack-quantized"
    weights = {
        "num_bits": grid.bits,
        "type": "int",
        "symmetric": grid.symmetric,
        "dynamic": False,
        "strategy": "group" if grid.group_size else "channel",
        "group_size": grid.group_size,
    }
    inputs = {
        "num_bits": 8,
        "type": "int",
        "symmetric": True,
        "dynamic": is_dynamic,
        "strategy": "token" if is_dynamic else "tensor",
    }
    if isinstance(grid, FloatGrid):
        layout = compressed_floats.LAYOUTS[grid.name]
        weights, inputs = compressed_floats.describe(grid)
    # vLLM has other names than the files for some families' experts.
    experts = (rf"re:.*\.{number}\.(.*\.)?experts\..*" for number in coverage.float_experts)
    group = {"targets": ["Linear"], "format": layout, "weights": weights}
    return {
        "quant_method": NAME,
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": {"group_0": group | {"input_activations": scheme.activations and inputs}},
        "ignore": [*coverage.skipped, *coverage.outside, *experts],
    }


def parse(config: Mapping[str, Any]) -> Scheme:
    integer_layouts = ("pack-quantized", "int-quantized", "naive-quantized")
    require(config, "format", *integer_layouts, *compressed_floats.LAYOUTS.values())
    for key in ("kv_cache_scheme", "transform_config"):
        require(config, key, None, {})
    require(config.get("sparsity_config") or {}, "format", "dense")
    group, *others = config["config_groups"].values()
    if others:
        raise QuantizationError("it mixes several schemes, which this version cannot read")
    require(group, "output_activations", None)
    weights = group["weights"]
    if require(weights, "type", "int", "float") == "float":
        return Scheme(NAME, *compressed_floats.parse(weights, group.get("input_activations")))
    size = require(weights, "strategy", "channel", "group", "tensor") == "group"
    bits, symmetric = require(weights, "num_bits", 8, 4), weights.get("symmetric", True)
    grid = Grid(bits, weights["group_size"] if size else None, symmetric)
    return Scheme(NAME, grid, _activations(group.get("input_activations")))


def _activations(inputs: Mapping[str, Any] | None) -> Activations:
    if not inputs:
        return None
    for key, value in {"type": "int", "num_bits": 8, "symmetric": True}.items():
        require(inputs, key, value)
    is_dynamic = require(inputs, "dynamic", False, True)
    require(inputs, "strategy", "token" if is_dynamic else "tensor")
    return "dynamic" if is_dynamic else "static"


def encode(layer: QuantizedLayer, scheme: Scheme, as_int32: bool = False) -> dict[str, Tensor]:
    weight, grid = layer.weight, scheme.grid
    if isinstance(grid, FloatGrid):
        return compressed_floats.encode(layer, grid)
    if as_int32 or not scheme.activations:
        shape = torch.tensor(weight.levels.shape)
        tensors = {"weight_packed": pack(weight.levels, grid.bits), "weight_shape": shape}
        zeros = pack(weight.zeros.T, grid.bits).T
    else:
        tensors, zeros = {"weight": _signed(weight.levels)}, _signed(weight.zeros)
    tensors |= {} if grid.symmetric else {"weight_zero_point": zeros}
    return tensors | {MARK: weight.scales} | {f"input_{k}": v for k, v in layer.inputs.items()}


def decode(tensors: Tensors, scheme: Scheme) -> QuantizedLayer:
    grid = scheme.grid
    if isinstance(grid, FloatGrid):
        return compressed_floats.decode(tensors, scheme, grid)
    if "weight_packed" in tensors:
        levels = unpack(tensors["weight_packed"], grid.bits, int(tensors["weight_shape"][1]))
    else:
        levels = _unsigned(tensors["weight"], grid)
    scales = torch.atleast_2d(tensors[MARK]).expand(len(levels), -1)
    if grid.symmetric:
        zeros = torch.full(scales.shape, grid.middle, dtype=torch.uint8)
    elif (points := tensors["weight_zero_point"]).dtype == torch.int32:
        zeros = unpack(points.T, grid.bits, len(levels)).T
    else:
        zeros = _unsigned(points, grid).expand(scales.shape)
    weight = QuantizedWeight(
        levels, scales, zeros, irregular_groups(tensors.get("weight_g_idx"), scales.shape[1])
    )
    return QuantizedLayer(
        weight, {"scale": tensors["input_scale"]} if scheme.activations == "static" else {}
    )


def _signed(levels: Tensor) -> Tensor:
    return (levels ^ 128).view(torch.int8)


def _unsigned(levels: Tensor, grid: Grid) -> Tensor:
    if levels.dtype != torch.int8:
        raise TypeError(f"integer weights are {levels.dtype}")
    return levels.view(torch.uint8) + grid.middle  # it wraps round
