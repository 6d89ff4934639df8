"""Tiny random models, wide enough for the servers' kernels, and Sculler's commands on them."""

import contextlib
import io
import json
import shlex
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from llm import cli
from llm.arguments import InferenceArgument
from llm.inference import load_pretrained

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "a parcel of 2024?"},
    {"role": "assistant", "content": "It is late."},
    {"role": "user", "content": "Why?"},
]

_SIZES = {"vocab_size": 384, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_ROUTED |= {"n_group": 1, "topk_group": 1}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 16}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": _SIZES | {"rope_parameters": _LLAMA3},
    "qwen2": _SIZES | _ROPE | {"tie_word_embeddings": True},
    "qwen3": _SIZES | _ROPE,
    "qwen3_moe": _SIZES
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "lfm2": _SIZES
    | {
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
        "conv_dim": 256,
        "block_dim": 256,
    },
    "mixtral": _SIZES | _EXPERTS,
    "llama4_text": _SIZES | _EXPERTS | {"intermediate_size_mlp": 256, "num_experts_per_tok": 1},
    "gpt_oss": _SIZES | _EXPERTS | _WINDOWS,
    "gemma3": {"text_config": _SIZES, "vision_config": _VISION, "mm_tokens_per_image": 4},
    "gemma4_text": _SIZES
    | _WINDOWS
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
    | {"global_head_dim": 64, "hidden_size_per_layer_input": 0},
    "granitemoehybrid": _SIZES | _HYBRID | _MAMBA | _EXPERTS | {"shared_intermediate_size": 128},
    "nemotron_h": {key: value for key, value in _SIZES.items() if key != "num_hidden_layers"}
    | _ROUTED
    | {"hybrid_override_pattern": "M*E", "moe_shared_expert_intermediate_size": 128}
    | {
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "falcon": {
        key: value
        for key, value in _SIZES.items()
        if key not in ("head_dim", "num_key_value_heads")
    },
    "mamba2": _SIZES | {"num_heads": 8, "state_size": 16, "n_groups": 1, "chunk_size": 16},
    "gpt2": {key: value for key, value in _SIZES.items() if key != "num_key_value_heads"},
}


def save_model(family: str, folder: Path, tokenizer: Any = None) -> Path:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **CONFIGS[family]))
    with torch.no_grad():  # as they start, the weights are too small and regular to show a mistake
        for weight in model.parameters():
            weight += 0.04 * torch.randn_like(weight)
    model.save_pretrained(folder)
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    if family == "gemma3":  # as it is published
        tensors = load_file(file := folder / "model.safetensors").items()
        old = {key.replace("vision_tower.", "vision_tower.vision_model."): t for key, t in tensors}
        save_file(old, file, {"format": "pt"})
    return folder


def byte_level_tokenizer(template: str = CHATML) -> Any:
    backend = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), "\u0120")
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=template
    )


def sentencepiece_tokenizer() -> Any:
    pieces = [*(f"<0x{number:02X}>" for number in range(256)), *"\u2581ais"]
    backend = _bpe(pieces, "\u2581", byte_fallback=True)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=CHATML
    )


def _bpe(pieces: list[str], space: str, **options: Any) -> Tokenizer:
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    merges = [(space, "a"), ("i", "s"), (space, "is")]
    tokens = [*special, *pieces, *map("".join, merges)]
    backend = Tokenizer(
        models.BPE({token: at for at, token in enumerate(tokens)}, merges, **options)
    )
    backend.add_special_tokens(special)
    return backend


def sculler(command: str, source: Path | str, out: Path, flags: str) -> dict[str, Any] | None:
    """The run's record, or None if the command refuses."""
    words = [command, f"--model_name_or_path={source}", f"--output_dir={out}", *shlex.split(flags)]
    with contextlib.redirect_stdout(printed := io.StringIO()), contextlib.redirect_stderr(printed):
        status = cli.main([*words, "--device=cpu"])
    if status not in (0, 2):
        raise RuntimeError(printed.getvalue())
    return (
        None
        if status
        else {}
        if "--dry_run" in flags
        else json.loads((out / "run.json").read_text())
    )


def load(path: Path) -> tuple[Any, Any]:
    model, tokenizer = load_pretrained(
        InferenceArgument(model_name_or_path=str(path), device="cpu")
    )
    return model.requires_grad_(False), tokenizer
