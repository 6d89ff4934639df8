"""First-generation Qwen, whose own code no longer runs, as a Qwen2 model."""

import functools
import re
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, Qwen2Config

from llm.arguments.paths import PACKAGE_DIR
from llm.data.tokenizer_files import from_tiktoken
from llm.errors import InputError
from llm.hub.snapshots import find_file
from llm.weight_formats.huggingface import (
    EMBEDDING,
    HEAD,
    LazyModel,
    TensorFiles,
    read_json,
)

MODEL_TYPE = "qwen"
_OUTSIDE = {
    "transformer.wte.weight": EMBEDDING,
    "transformer.ln_f.weight": "model.norm.weight",
    "lm_head.weight": HEAD,
}
_INSIDE = {
    "ln_1": ["input_layernorm"],
    "ln_2": ["post_attention_layernorm"],
    "attn.c_attn": [f"self_attn.{kind}_proj" for kind in "qkv"],
    "attn.c_proj": ["self_attn.o_proj"],
    "mlp.w2": ["mlp.gate_proj"],
    "mlp.w1": ["mlp.up_proj"],
    "mlp.c_proj": ["mlp.down_proj"],
}
_SAMPLING = ("do_sample", "top_k", "top_p", "repetition_penalty", "max_new_tokens")


def open_qwen(source: str, old: dict[str, Any], tokenizer: Any) -> LazyModel:
    """`old` is its config.json. Without a `tokenizer`, it takes the model's own."""
    _refuse_odd(source, old)
    length = old.get("seq_length", old.get("max_position_embeddings", 8192))
    dtype = torch.bfloat16 if old.get("bf16") else torch.float16 if old.get("fp16") else None
    config = Qwen2Config(
        **{key: old[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers")},
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), old["num_attention_heads"]),
        intermediate_size=old["intermediate_size"] // 2,
        rms_norm_eps=old.get("layer_norm_epsilon", 1e-6),
        rope_parameters={
            "rope_type": "default",
            "rope_theta": float(old.get("rotary_emb_base", 1e4)),
        },
        max_position_embeddings=length,
        tie_word_embeddings=False,
        dtype=old.get("torch_dtype") or dtype or torch.bfloat16,
        architectures=["Qwen2ForCausalLM"],
    )
    if tokenizer is None and (file := find_file(source, "qwen.tiktoken")):
        tokenizer = from_tiktoken(file)
    generation = _generation(read_json(source, "generation_config.json"), tokenizer)
    config.eos_token_id = generation.eos_token_id
    files = functools.cache(lambda: TensorFiles(source))
    origins = functools.cache(lambda: _origins(source, files()))

    def read(name: str) -> Tensor:
        key, part, parts = origins()[name]
        return files().read(key).chunk(parts)[part]

    model = LazyModel(config, lambda: list(origins()), read, tokenizer, generation)
    if old.get("use_dynamic_ntk") or old.get("use_logn_attn"):
        model.remarks.append(
            f"Beyond {length:,} tokens, Qwen-1's own code rescales positions and attention, and "
            "this Qwen2 model does not. For longer texts, set rope_scaling."
        )
    return model


def _refuse_odd(source: str, old: dict[str, Any]) -> None:
    head = old["hidden_size"] // old["num_attention_heads"]
    usual = {"rotary_pct": 1, "no_bias": True, "kv_channels": head, "scale_attn_weights": True}
    for key, value in (
        usual | {"visual": None, "audio": None, "quantization_config": None}
    ).items():
        if old.get(key, value) != value:
            raise InputError(
                f"{source} has {key} = {old[key]!r:.60}, which Qwen2's layout cannot hold. Use a "
                "float, text-only Qwen model."
            )


def _origins(source: str, files: TensorFiles) -> dict[str, tuple[str, int, int]]:
    """For each new name: the old one, and which of how many equal parts it is."""
    origins = {}
    for key in files.places:
        inner = re.fullmatch(r"transformer\.h\.(\d+)\.(.+)\.(weight|bias)", key)
        if key in _OUTSIDE:
            origins[_OUTSIDE[key]] = key, 0, 1
        elif inner and (names := _INSIDE.get(inner[2])):
            for part, name in enumerate(names):
                origins[f"model.layers.{inner[1]}.{name}.{inner[3]}"] = key, part, len(names)
        elif not key.endswith(("inv_freq", ".attn.bias", ".masked_bias")):  # those are constants
            raise InputError(
                f"{source} has a weight {key}, which Qwen-1 does not have. Use a plain one."
            )
    return origins


def _generation(old: dict[str, Any], tokenizer: Any) -> GenerationConfig:
    """A chat model says so only here. Its tokenizer gets the template that its code applied."""
    settings = {key: old[key] for key in _SAMPLING if key in old} if old.get("do_sample") else {}
    if tokenizer is None:
        return GenerationConfig(**settings)
    stops = ["<|endoftext|>"]
    if old.get("chat_format") == "chatml":
        template = (PACKAGE_DIR / "templates/chatml.jinja").read_text("utf-8")
        system = '{%- set default_system = "You are a helpful assistant." %}\n'
        tokenizer.chat_template = tokenizer.chat_template or system + template
        stops.insert(0, "<|im_end|>")
    return GenerationConfig(**settings, eos_token_id=tokenizer.convert_tokens_to_ids(stops))
