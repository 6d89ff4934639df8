"""Saves a model in bitsandbytes' 4 bits, as transformers does, but one layer at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llm.arguments.commands.merge import MergeArgument
from llm.errors import InputError
from llm.modeling.hub.hub_kernels import refusing_downloads
from llm.modeling.precision import dtype_name
from llm.modeling.structure import LINEAR, decoder_linears, expert_weights
from llm.weight_formats.shards import in_file_layout


class BitsAndBytesExport:
    def __init__(self, model: nn.Module, args: MergeArgument, device: torch.device) -> None:
        self.model, self.args, self.device = model, args, device
        self.layers = decoder_linears(model)

    def warnings(self) -> Iterator[str]:
        if count := sum(weight.numel() for weight in expert_weights(self.model).values()):
            yield (
                f"bitsandbytes quantizes only linear layers, so the MoE's {count:,} expert weights "
                "stay in floating point. `sculler quant` quantizes them too."
            )

    def in_file_layout(self, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        chosen = [name for name in tensors if name.removesuffix(".weight") in self.layers]
        yield from in_file_layout(self.model, {n: t for n, t in tensors.items() if n not in chosen})
        for name in chosen:
            yield from self._quantized(name, tensors[name])

    def config(self, dtype: torch.dtype) -> dict[str, Any]:
        linears = (name for name, layer in self.model.named_modules() if isinstance(layer, LINEAR))
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": self.args.quantize_to,
            "bnb_4bit_use_double_quant": self.args.weight_double_quant,
            "bnb_4bit_compute_dtype": dtype_name(dtype),
            "bnb_4bit_quant_storage": "uint8",
            "llm_int8_skip_modules": [name for name in linears if name not in self.layers],
        }

    @refusing_downloads()
    def _quantized(self, name: str, weight: Tensor) -> list[tuple[str, Tensor]]:
        from bitsandbytes.functional import quantize_4bit

        stored = list(in_file_layout(self.model, {name: weight}))
        if len(stored) != 1 or not torch.equal(stored[0][1], weight):
            raise InputError(
                f"quantize_to: this model's files store {name} in another layout, which "
                "transformers cannot load in 4 bits. Use `sculler quant`."
            )
        is_transposed = isinstance(self.layers[name.removesuffix(".weight")], Conv1D)
        levels, state = quantize_4bit(
            (weight.T if is_transposed else weight).contiguous().to(self.device),
            blocksize=self.args.weight_blocksize,
            compress_statistics=self.args.weight_double_quant,
            quant_type=self.args.quantize_to,
        )
        key, parts = stored[0][0], state.as_dict(packed=True)
        # Layers share their tables, and safetensors saves no shared memory.
        tables = [(f"{key}.{part}", tensor.cpu().clone()) for part, tensor in parts.items()]
        return [(key, levels.cpu()), *tables]
