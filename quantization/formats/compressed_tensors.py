"""compressed-tensors: weights packed in int32s, or as int8 where inputs are rounded too.

`compressed_floats.py` has its FP8 and FP4 layouts.
"""

from collections.abc import Mapping
from dataclasses import replace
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
    groups = [group | {"input_activations": scheme.activations and inputs}]
    if scheme.is_mixed:
        # Every layer is named, since vLLM would match its joined layers to `Linear` first.
        groups = [
            groups[0] | {"targets": list(names), "weights": weights | {"num_bits": bits}}
            for bits, names in coverage.by_bits.items()
        ]
    return {
        "quant_method": NAME,
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": {f"group_{number}": each for number, each in enumerate(groups)},
        "ignore": [*coverage.skipped, *coverage.outside, *experts],
    }


def parse(config: Mapping[str, Any]) -> Scheme:
    integer_layouts = ("pack-quantized", "int-quantized", "naive-quantized")
    require(config, "format", *integer_layouts, *compressed_floats.LAYOUTS.values())
    for key in ("kv_cache_scheme", "transform_config"):
        require(config, key, None, {})
    require(config.get("sparsity_config") or {}, "format", "dense")
    scheme, *others = map(_parse_group, config["config_groups"].values())
    if not others:
        return scheme
    is_packed = config.get("format") == "pack-quantized" and not scheme.activations
    if not is_packed or any(_with_bits(each, scheme.grid.bits) != scheme for each in others):
        raise QuantizationError(
            "it mixes schemes that differ in more than their bits, which this version cannot read"
        )
    return replace(scheme, is_mixed=True)


def _with_bits(scheme: Scheme, bits: int) -> Scheme:
    return replace(scheme, grid=replace(scheme.grid, bits=bits))


def _parse_group(group: Mapping[str, Any]) -> Scheme:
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
    weight, grid = layer.weight, layer.grid or scheme.grid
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
    if scheme.is_mixed:
        is_wide = 4 * tensors["weight_packed"].shape[1] >= tensors["weight_shape"][1]
        grid = replace(grid, bits=8 if is_wide else 4)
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
    inputs = {"scale": tensors["input_scale"]} if scheme.activations == "static" else {}
    return QuantizedLayer(weight, inputs, grid)


def _signed(levels: Tensor) -> Tensor:
    return (levels ^ 128).view(torch.int8)


def _unsigned(levels: Tensor, grid: Grid) -> Tensor:
    if levels.dtype != torch.int8:
        raise TypeError(f"integer weights are {levels.dtype}")
    return levels.view(torch.uint8) + grid.middle  # it wraps round
