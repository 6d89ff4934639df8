"""Reads the quantized checkpoints that Sculler does not write: bitsandbytes' 4 bits, and MXFP4."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llm.arguments.methods import bitsandbytes_fault
from llm.errors import InputError
from llm.modeling.loading.quantized import QuantizedReader
from llm.modeling.loading.weight_reader import WeightReader, find_module
from llm.modeling.tuners.qlora import BaseQuantization, BlockwiseLinear
from quantization.errors import QuantizationError
from quantization.formats.scheme import Scheme

# The tensors that bitsandbytes saves beside a layer's `weight`. The last one holds JSON.
_BNB_PART = re.compile(r"(?<=\.weight)\.((nested_)?(absmax|quant_map)|quant_state\.\w+)$")
_MXFP4_PART = re.compile(r"_(blocks|scales)$")


class BitsAndBytesReader(QuantizedReader):
    """The layers keep the file's own levels and scales, so nothing is rounded a second time."""

    def __init__(self, source: str, scheme: Scheme) -> None:
        if fault := bitsandbytes_fault(f"{source}, which is saved in bitsandbytes' 4 bits,"):
            raise InputError(fault)
        super().__init__(source, scheme)

    def _float_key(self, key: str) -> str:
        return _BNB_PART.sub("", key)

    def _quantized_layers(self, keys: Iterable[str]) -> list[str]:
        return [
            key.removesuffix(".weight.absmax") for key in keys if key.endswith(".weight.absmax")
        ]

    def _tensors(self, model: Any, keys: Iterable[str]) -> dict[str, Tensor]:
        tensors = WeightReader._tensors(self, model, keys)
        for key in self._quantized_layers(list(tensors)):
            parts = {
                name.removeprefix(f"{key}.weight").lstrip("."): tensors.pop(name)
                for name in list(tensors)
                if self._float_key(name) == f"{key}.weight"
            }
            name = self._module(model, key) if model else key
            layer, original = self._layer(key, parts), find_module(model, name)
            if name not in self._installed or original is model.get_output_embeddings():
                values = layer.unpack(torch.float32)
                tensors[f"{key}.weight"] = values.T if isinstance(original, Conv1D) else values
                continue
            self._check_shape(name, original, (layer.out_features, layer.in_features))
            if (bias := tensors.pop(f"{key}.bias", None)) is not None:
                layer.bias = nn.Parameter(bias.to(model.dtype))
            layer.dtype = model.dtype
            model.set_submodule(name, layer)
        return tensors

    def _layer(self, key: str, parts: Mapping[str, Tensor]) -> BlockwiseLinear:
        try:
            state = json.loads(
                bytes(parts[f"quant_state.bitsandbytes__{self.scheme.format}"].tolist())
            )
            how = BaseQuantization(self.scheme.format, state["blocksize"], "nested_absmax" in parts)
            tensors = {"levels": parts[""].view(torch.uint8), "scales": parts["absmax"]}
            if how.weight_double_quant:
                tensors["scales_of_scales"] = parts["nested_absmax"]
                tensors["offset"] = torch.tensor(state["nested_offset"])
            return BlockwiseLinear(
                state["shape"], None, how, torch.float32, tensors, parts.get("nested_quant_map")
            )
        except (KeyError, ValueError) as error:
            raise QuantizationError(
                f"{key} is not stored as its quantization_config says ({error!r:.80})"
            ) from None


class Mxfp4Reader(QuantizedReader):
    """gpt-oss's experts. They are always dequantized, as they are in transformers for training."""

    def _float_key(self, key: str) -> str:
        return _MXFP4_PART.sub("", key)

    def _quantized_layers(self, keys: Iterable[str]) -> list[str]:
        return []

    def _tensors(self, model: Any, keys: Iterable[str]) -> dict[str, Tensor]:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        tensors = WeightReader._tensors(self, model, keys)
        for name in [self._float_key(key) for key in tensors if key.endswith("_blocks")]:
            blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
            tensors[name] = convert_moe_packed_tensors(blocks, scales)  # exact in bf16
        return tensors
