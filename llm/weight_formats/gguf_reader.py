"""Opens a GGUF file of a Llama- or Qwen-shaped model under transformers' names, as floats."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, GenerationConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from llm.errors import InputError, first_line
from llm.families.table import exportable
from llm.weight_formats.huggingface import EMBEDDING, HEAD, LazyModel
from quantization.errors import QuantizationError
from quantization.formats import gguf_vocabulary
from quantization.formats.gguf_file import ROPE_KEY

_OUTER = {"token_embd": EMBEDDING, "output": HEAD, "output_norm": "model.norm.weight"}
_LAYER = {
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_ROPE_FACTORS = "rope_freqs.weight"
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def gguf_file_at(path: Path) -> Path | None:
    """The file itself, or the only one in a folder that has no Hugging Face model or adapter."""
    if path.is_file():
        return path if path.suffix == ".gguf" else None
    if any((path / name).exists() for name in ("config.json", "adapter_config.json")):
        return None
    files = sorted(path.glob("*.gguf"))
    if len(files) > 1:
        raise InputError(f"{path} has {len(files)} GGUF files. Name one, such as {files[0]}.")
    return files[0] if files else None


class GgufReader:
    def __init__(self, file: Path) -> None:
        self.file = file
        with self._explaining():
            import gguf

            self._reader = gguf.GGUFReader(file)
            self.architecture = self._get("general.architecture")
            if self.architecture not in (known := sorted(set(exportable("gguf").values()))):
                raise QuantizationError(
                    f"it is a {self.architecture!s:.40}, not one of {', '.join(known)}"
                )
            tensors = {tensor.name: tensor for tensor in self._reader.tensors}
            self._rope_factors = tensors.pop(_ROPE_FACTORS, None)
            self.tensors = {_name_of(key): tensor for key, tensor in tensors.items()}
            self.heads = self._setting("attention.head_count")
            self.head_size = (
                len(self.tensors["model.layers.0.self_attn.q_proj.weight"].data) // self.heads
            )

    def read(self, name: str) -> Tensor:
        """The tensor in fp32."""
        from gguf.quants import dequantize

        stored = self.tensors[name]
        with self._explaining():
            tensor = torch.tensor(dequantize(stored.data, stored.tensor_type))
        if self.architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            # llama.cpp's Llama rotates a head's neighbouring numbers, not its halves.
            return tensor.unflatten(0, (-1, self.head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
        return tensor

    def model(self) -> LazyModel:
        """Its matrices are in float16, which is finer than any quantized type."""
        with self._explaining():
            fields = self._reader.fields
            settings = {
                key: fields[key].contents() for key in fields if key.startswith("tokenizer.")
            }
            tokenizer, stops = gguf_vocabulary.read(settings)
            tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": stops or None}
            config = self._config(tokens | {"pad_token_id": None})

        def read(name: str) -> Tensor:
            tensor = self.read(name)
            return tensor.half() if tensor.ndim > 1 else tensor

        return LazyModel(
            config, lambda: list(self.tensors), read, tokenizer, GenerationConfig(**tokens)
        )

    def _config(self, tokens: Mapping[str, Any]) -> Any:
        biases = {
            "attention_bias": "model.layers.0.self_attn.o_proj.bias" in self.tensors,
            "mlp_bias": "model.layers.0.mlp.up_proj.bias" in self.tensors,
        }
        config = AutoConfig.for_model(
            self.architecture,
            **tokens,
            **biases if self.architecture == "llama" else {},
            architectures=[f"{self.architecture.title()}ForCausalLM"],
            num_hidden_layers=self._setting("block_count"),
            max_position_embeddings=self._setting("context_length"),
            hidden_size=self._setting("embedding_length"),
            intermediate_size=self._setting("feed_forward_length"),
            num_attention_heads=self.heads,
            num_key_value_heads=self._setting("attention.head_count_kv", self.heads),
            head_dim=self.head_size,
            rms_norm_eps=self._setting("attention.layer_norm_rms_epsilon"),
            rope_parameters=self._rope(),
            vocab_size=len(self.tensors[EMBEDDING].data),
            tie_word_embeddings=HEAD not in self.tensors,
            dtype=torch.float16,
        )
        if self._rope_factors is not None:
            plain = config.rope_parameters["rope_theta"] ** -(
                torch.arange(0, self.head_size, 2) / self.head_size
            )
            factors = plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
            if not torch.allclose(factors, torch.tensor(self._rope_factors.data), rtol=1e-3):
                raise QuantizationError("its rotary positions are not scaled as Llama 3's are")
        return config

    def _rope(self) -> dict[str, Any]:
        if saved := self._get(ROPE_KEY, ""):
            return json.loads(saved)
        kind = self._setting("rope.scaling.type", "none")
        rope = {"rope_type": "default", "rope_theta": self._setting("rope.freq_base", 10_000.0)}
        if self._rope_factors is not None:
            return (
                rope
                | _LLAMA3
                | {"rope_type": "llama3", "factor": float(self._rope_factors.data.max())}
            )
        if kind != "none":
            rope |= {"rope_type": kind, "factor": self._setting("rope.scaling.factor")}
        if kind == "yarn":
            rope["original_max_position_embeddings"] = self._setting(
                "rope.scaling.original_context_length"
            )
        return rope

    def _setting(self, name: str, default: Any = None) -> Any:
        return self._get(f"{self.architecture}.{name}", default)

    def _get(self, key: str, default: Any = None) -> Any:
        fields = self._reader.fields
        return fields[key].contents() if key in fields or default is None else default

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ImportError:
            raise InputError(f"Reading {self.file} needs gguf. Run `pip install gguf`.") from None
        except (QuantizationError, NotImplementedError) as error:
            raise InputError(
                f"Cannot open {self.file}: {error}. Use the Hugging Face model."
            ) from None
        except (KeyError, ValueError, IndexError) as error:
            raise InputError(
                f"{self.file} is not a whole GGUF model ({first_line(error)}). Copy it again."
            ) from None


def _name_of(key: str) -> str:
    match key.split("."):
        case [name, "weight"] if name in _OUTER:
            return _OUTER[name]
        case ["blk", number, name, field] if name in _LAYER:
            return f"model.layers.{number}.{_LAYER[name]}.{field}"
    raise QuantizationError(f"it has a tensor {key:.60}, which Llama and Qwen do not have")
