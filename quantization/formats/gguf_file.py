"""llama.cpp's GGUF, for Llama and Qwen models."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantization.architectures import has_window, head_size
from quantization.errors import QuantizationError
from quantization.formats.gguf_blocks import pack_blocks
from quantization.formats.gguf_vocabulary import Vocabulary
from quantization.formats.scheme import QuantizedLayer
from quantization.gguf_grids import GgufWeight

NAME, BLOCK = "gguf", 32
# transformers' own rotary settings, of which llama.cpp's keys and tensors hold only the result.
ROPE_KEY = "sculler.rope_parameters"
# The kind of a file whose types were chosen by measuring.
MIXED = "mixed"
# llama.cpp has no label for a file in one K-quant throughout. These are the nearest.
_FILE_TYPES = {"Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S"}


class GgufFile:
    """Building one refuses a model that llama.cpp would run differently from transformers."""

    def __init__(
        self, config: Any, tokenizer: Any, kind: str, architectures: Mapping[str, str]
    ) -> None:
        """`kind` labels the file, as Q4_K_M does.

        `architectures` has llama.cpp's name for each model type that can be written.
        """
        if obstacle := _obstacle(config, architectures):
            raise QuantizationError(f"GGUF cannot hold this model: {obstacle}")
        self.config, self.vocabulary = config, Vocabulary(tokenizer, config.vocab_size)
        self.architecture, self.kind = architectures[config.model_type], kind
        self.name = f"model-{self.kind}.gguf"
        self.head_size = head_size(config)

    def write(
        self,
        tensors: Iterable[tuple[str, Tensor | QuantizedLayer]],
        model: Any,
        title: str,
        stops: Sequence[int],
        folder: Path,
    ) -> None:
        import gguf

        writer = gguf.GGUFWriter(folder / self.name, self.architecture)
        kind = next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        names = gguf.get_tensor_name_map(kind, self.config.num_hidden_layers)
        weights_by_type: Counter[str] = Counter()
        for key, tensor in tensors:
            if not (name := names.get_name(key, (".weight", ".bias"))):
                raise QuantizationError(f"GGUF has no place for {key}. Use another format.")
            if not isinstance(tensor, QuantizedLayer):
                writer.add_tensor(name, self._permuted(name, tensor).numpy())
                continue
            weight = tensor.weight
            assert isinstance(weight, GgufWeight)
            weights_by_type[weight.grid.name] += weight.levels.numel()
            blocks = self._permuted(name, pack_blocks(weight)).numpy()
            writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType[weight.grid.name])
        if self.config.rope_parameters["rope_type"] == "llama3":
            writer.add_tensor("rope_freqs.weight", self._rope_factors(model).numpy())
        writer.add_name(title)
        label = self.kind
        if label == MIXED:
            label = max(weights_by_type, key=weights_by_type.__getitem__, default="F16")
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{_FILE_TYPES.get(label, label)}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for setting, value in self._settings(gguf):
            getattr(writer, f"add_{setting}")(value)
        writer.add_string(ROPE_KEY, json.dumps(self.config.rope_parameters))
        self.vocabulary.write(writer, stops)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()

    def _settings(self, gguf: Any) -> Iterator[tuple[str, Any]]:
        config, rope = self.config, self.config.rope_parameters
        yield from {
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "head_count": config.num_attention_heads,
            "head_count_kv": config.num_key_value_heads,
            "key_length": self.head_size,
            "value_length": self.head_size,
            "layer_norm_rms_eps": config.rms_norm_eps,
            "rope_dimension_count": self.head_size,
            "rope_freq_base": float(rope["rope_theta"]),
            "vocab_size": config.vocab_size,
        }.items()
        if rope["rope_type"] in ("linear", "yarn"):
            yield "rope_scaling_type", gguf.RopeScalingType(rope["rope_type"])
            yield "rope_scaling_factor", float(rope["factor"])
        if rope["rope_type"] == "yarn":
            yield "rope_scaling_orig_ctx_len", rope["original_max_position_embeddings"]

    def _permuted(self, name: str, rows: Tensor) -> Tensor:
        """llama.cpp's Llama rotates a head's neighbouring numbers, not its halves."""
        if self.architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            rows = rows.unflatten(0, (-1, 2, self.head_size // 2)).transpose(1, 2).flatten(0, 2)
        return rows.contiguous()

    def _rope_factors(self, model: Any) -> Tensor:
        """By how much Llama 3 slows each rotary frequency."""
        exponents = torch.arange(0, self.head_size, 2) / self.head_size
        plain = self.config.rope_parameters["rope_theta"] ** -exponents
        return plain / model.get_decoder().rotary_emb.inv_freq.float().cpu()


def _obstacle(config: Any, architectures: Mapping[str, str]) -> str | None:
    if config.model_type not in architectures:
        return f"it is a {config.model_type}, and we write {', '.join(architectures)}"
    rope = config.rope_parameters
    usual = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
    is_plain = rope["rope_type"] in ("default", "linear", "yarn") and rope.keys() <= usual
    if not (is_plain or (rope["rope_type"] == "llama3" and config.model_type == "llama")):
        return f"its rotary positions are {rope!r:.200}"
    if has_window(config):
        return "it has a sliding window"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    if config.model_type == "qwen3" and config.attention_bias:
        return "its attention has biases"
    return None
