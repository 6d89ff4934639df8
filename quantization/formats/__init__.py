"""Codecs for the formats that are a Hugging Face folder. Each is both written and read.

A codec is a module with `describe` and `parse` for `quantization_config`, `encode` and `decode` for
one layer's tensors, `FIELDS` (the names of those tensors) and `MARK` (one that always exists).
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from quantization.errors import QuantizationError
from quantization.formats import awq, compressed_tensors, gptq, sculler
from quantization.formats.scheme import QuantizedLayer, Scheme

FORMATS: dict[str, Any] = {
    "gptq": gptq,
    "gptq_v2": gptq,
    "awq": awq,
    compressed_tensors.NAME: compressed_tensors,
    sculler.NAME: sculler,
}


def parse(config: Mapping[str, Any]) -> Scheme:
    """Reads a `quantization_config`. An error's message is a clause for the caller's sentence."""
    method = sculler.NAME if sculler.KEY in config else config.get("quant_method")
    if method not in FORMATS:
        raise QuantizationError(
            f"this version reads GPTQ, AWQ, {compressed_tensors.NAME}, MXFP4 and "
            f"bitsandbytes' 4 bits, not {method}"
        )
    try:
        return FORMATS[method].parse(config)
    except (KeyError, TypeError, AttributeError) as error:
        raise QuantizationError(f"its quantization_config is damaged ({error!r:.80})") from None


def encode(name: str, layer: QuantizedLayer, scheme: Scheme) -> dict[str, Tensor]:
    tensors = FORMATS[scheme.format].encode(layer, scheme)
    return {f"{name}.{field}": tensor.contiguous() for field, tensor in tensors.items()}


def take_layers(tensors: dict[str, Tensor], scheme: Scheme) -> dict[str, QuantizedLayer]:
    """Takes the quantized layers out of a file's tensors."""
    codec, layers = FORMATS[scheme.format], {}
    for name, _, mark in [key.rpartition(".") for key in tensors]:
        if mark == codec.MARK:
            keys = {field: f"{name}.{field}" for field in codec.FIELDS}
            fields = {field: tensors.pop(key) for field, key in keys.items() if key in tensors}
            try:
                layers[name] = _checked(codec.decode(fields, scheme), scheme)
            except (KeyError, TypeError, ValueError, IndexError, RuntimeError) as error:
                raise QuantizationError(
                    f"{name} is not stored as its quantization_config says ({error!r:.80})"
                ) from None
    for key in (key for key in tensors if key.endswith(".scales")):
        if (tensors[key] != 1).any():
            raise QuantizationError(f"{key} scales an activation, which this version cannot do")
    return layers


def _checked(layer: QuantizedLayer, scheme: Scheme) -> QuantizedLayer:
    weight = layer.weight
    (outputs, inputs), size = weight.levels.shape, scheme.grid.group_size
    expected = (outputs, -(-inputs // (size or inputs)))
    is_ragged = weight.groups is None and inputs % min(size or inputs, inputs)
    if is_ragged or not weight.scales.shape == weight.zeros.shape == expected:
        raise ValueError("its scales do not fit its groups")
    return layer
