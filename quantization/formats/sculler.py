"""Sculler's own format, for models that no standard loader could run.

It is compressed-tensors' int32 layout, and a layer may also have an `input_shift`, an
`input_multiplier` and a bias that its family lacks. The config has no `quant_method`, because
transformers only warns about an unknown one, and raises where there is none.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from quantization.errors import QuantizationError
from quantization.formats import compressed_tensors
from quantization.formats.scheme import Coverage, QuantizedLayer, Scheme, Tensors

NAME, KEY, VERSION = "sculler", "sculler_format", 1
MARK = compressed_tensors.MARK
_STEPS = ("shift", "multiplier")
FIELDS = (*compressed_tensors.FIELDS, *(f"input_{name}" for name in _STEPS))


def describe(scheme: Scheme, coverage: Coverage) -> dict[str, Any]:
    (group,) = compressed_tensors.describe(scheme, coverage)["config_groups"].values()
    return {KEY: VERSION} | {key: group[key] for key in ("weights", "input_activations")}


def parse(config: Mapping[str, Any]) -> Scheme:
    if config[KEY] > VERSION:
        raise QuantizationError("it was written by a newer Sculler")
    return dataclasses.replace(
        compressed_tensors.parse({"config_groups": {"all": config}}), format=NAME
    )


def encode(layer: QuantizedLayer, scheme: Scheme) -> dict[str, Tensor]:
    return compressed_tensors.encode(layer, scheme, as_int32=True)


def decode(tensors: Tensors, scheme: Scheme) -> QuantizedLayer:
    layer = compressed_tensors.decode(tensors, scheme)
    steps = {name: tensors[f"input_{name}"] for name in _STEPS if f"input_{name}" in tensors}
    return QuantizedLayer(layer.weight, {**layer.inputs, **steps})
