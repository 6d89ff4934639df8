"""auto-gptq's packed format. We write its first version, which every reader has."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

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

MARK = "qweight"
FIELDS = (MARK, "qzeros", "scales", "g_idx")


def quantize_config(scheme: Scheme) -> dict[str, Any]:
    """The content of `quantize_config.json`. auto-gptq refuses keys that it does not know."""
    grid = scheme.grid
    return {
        "bits": grid.bits,
        "group_size": grid.group_size or -1,
        "sym": grid.symmetric,
        "desc_act": False,
    }


def describe(scheme: Scheme, coverage: Coverage) -> dict[str, Any]:
    config = {
        "quant_method": "gptq",
        "checkpoint_format": "gptq",
        **quantize_config(scheme),
        "block_name_to_quantize": coverage.stack,
    }
    if coverage.skipped:
        config["modules_in_block_to_quantize"] = [list(coverage.rounded)]
    return config


def parse(config: Mapping[str, Any]) -> Scheme:
    key = "checkpoint_format" if "checkpoint_format" in config else "format"
    version = require(config, key, "gptq", "gptq_v2").lower()
    require(config, "dynamic", None, {})
    require(config, "rotation", None)
    require(config, "is_marlin_format", False)
    size = config.get("group_size", -1)
    grid = Grid(
        require(config, "bits", 4, 8, 2), size if size > 0 else None, config.get("sym", True)
    )
    return Scheme(version, grid)


def encode(layer: QuantizedLayer, scheme: Scheme) -> dict[str, Tensor]:
    weight, grid = layer.weight, scheme.grid
    # The file stores `zero - 1`, so it cannot hold a zero point of 0. Such a group is mirrored.
    mirrors = weight.zeros == 0
    levels = weight.levels.unflatten(1, (mirrors.shape[1], -1))
    levels = torch.where(mirrors[..., None], grid.top - levels, levels)
    return {
        MARK: pack(levels.flatten(1), grid.bits).T,
        "qzeros": pack(weight.zeros.masked_fill(mirrors, grid.top).T - 1, grid.bits),
        "scales": torch.where(mirrors, -weight.scales, weight.scales).T,
        "g_idx": torch.arange(weight.levels.shape[1], dtype=torch.int32) // levels.shape[-1],
    }


def decode(tensors: Tensors, scheme: Scheme) -> QuantizedLayer:
    grid, scales = scheme.grid, tensors["scales"].T
    levels = unpack(tensors[MARK].T, grid.bits)
    zeros = unpack(tensors["qzeros"], grid.bits, len(scales)).T
    if scheme.format == "gptq":
        zeros = (zeros + 1) & grid.top
    return QuantizedLayer(
        QuantizedWeight(
            levels, scales, zeros, irregular_groups(tensors.get("g_idx"), scales.shape[1])
        )
    )
