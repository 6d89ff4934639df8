"""The model's shape as Megatron's saved arguments have it, to and from transformers' config."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from transformers import AutoConfig

from llm.errors import InputError
from llm.families.table import exportable
from quantization.architectures import has_window, head_size

_ARCHITECTURES = exportable("megatron")
_SAME = ("hidden_size", "num_attention_heads", "max_position_embeddings")
# Settings that change what a model computes, and the only values that Llama's layout has.
_FIXED = {
    "swiglu": True,
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "rotary_percent": 1.0,
    "rotary_interleaved": False,
    "apply_layernorm_1p": False,
    "layernorm_zero_centered_gamma": False,
    "apply_residual_connection_post_layernorm": False,
    "qk_layernorm": False,
    "num_experts": None,
    "window_size": None,
}
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def megatron_args_of(config: Any, biases: Collection[str]) -> dict[str, Any]:
    """`biases` are the last names of the layers that have one."""
    rope = getattr(config, "rope_parameters", None) or {}
    if obstacle := _obstacle(config, rope):
        raise InputError(f"Megatron's layout cannot hold this model: {obstacle}.")
    args = {key: getattr(config, key) for key in _SAME} | _FIXED
    return args | {
        "num_layers": config.num_hidden_layers,
        "ffn_hidden_size": config.intermediate_size,
        "group_query_attention": config.num_key_value_heads < config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": head_size(config),
        "seq_length": config.max_position_embeddings,
        "norm_epsilon": config.rms_norm_eps,
        "hidden_dropout": 0.0,  # Megatron's defaults are 0.1
        "attention_dropout": config.attention_dropout,
        "use_rotary_position_embeddings": True,
        "add_position_embedding": False,
        "rotary_base": rope["rope_theta"],
        "rotary_seq_len_interpolation_factor": rope["factor"]
        if rope["rope_type"] == "linear"
        else None,
        "use_rope_scaling": rope["rope_type"] == "llama3",
        "rope_scaling_factor": rope.get("factor", 8.0),
        "untie_embeddings_and_output_weights": not config.tie_word_embeddings,
        "add_qkv_bias": "q_proj" in biases,
        "add_bias_linear": {"o_proj", "down_proj"} <= set(biases),
        "add_dense_bias": "o_proj" in biases,
        "vocab_size": config.vocab_size,
    }


def hf_config_of(
    saved: Mapping[str, Any], biases: Collection[str], rows: int, dtype: torch.dtype
) -> Any:
    """Its vocabulary is all of the embedding's `rows`, since Megatron's softmax is over all."""
    args: dict[str, Any] = {"normalization": "LayerNorm", "swiglu": False, **saved}
    if args.get("use_rotary_position_embeddings"):
        args["position_embedding_type"] = "rope"
    if args.get("apply_layernorm_rms"):  # FlagScale's older spelling
        args["normalization"] = "RMSNorm"
    for key, value in _FIXED.items():
        if args.get(key, value) != value:
            raise InputError(
                f"The checkpoint has {key} = {args[key]!r:.40}, and only Llama- and Qwen2-shaped "
                "models are converted."
            )
    theta = args.get("rotary_base") or args.get("rope_theta") or 10_000
    rope = {"rope_type": "default", "rope_theta": float(theta)}
    if factor := args.get("rotary_seq_len_interpolation_factor"):
        rope |= {"rope_type": "linear", "factor": float(factor)}
    if args.get("use_rope_scaling"):
        rope |= {"rope_type": "llama3", "factor": args.get("rope_scaling_factor", 8.0), **_LLAMA3}
    heads = args["num_attention_heads"]
    is_qwen = "q_proj" in biases and not {"o_proj", "down_proj"} & set(biases)
    more = (
        {} if is_qwen else {"attention_bias": "o_proj" in biases, "mlp_bias": "down_proj" in biases}
    )
    return AutoConfig.for_model(
        "qwen2" if is_qwen else "llama",
        **{key: args[key] for key in _SAME},
        **more,
        architectures=["Qwen2ForCausalLM" if is_qwen else "LlamaForCausalLM"],
        num_hidden_layers=args["num_layers"],
        intermediate_size=args["ffn_hidden_size"],
        num_key_value_heads=args["num_query_groups"]
        if args.get("group_query_attention")
        else heads,
        head_dim=args.get("kv_channels") or args["hidden_size"] // heads,
        rms_norm_eps=args.get("norm_epsilon") or args.get("layernorm_epsilon") or 1e-5,
        rope_parameters=rope,
        tie_word_embeddings=not args.get("untie_embeddings_and_output_weights"),
        vocab_size=rows,
        bos_token_id=None,
        eos_token_id=None,
        dtype=dtype,
    )


def config_differences(ours: Any, template: Any, tokens: int) -> list[str]:
    """The settings in which `template` disagrees with a checkpoint that has `tokens` real rows."""
    keys = [
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
        "tie_word_embeddings",
        "rms_norm_eps",
    ]
    found = [key for key in keys if getattr(template, key, None) != getattr(ours, key)]
    rope = getattr(template, "rope_parameters", None) or {}
    found += [key for key, value in ours.rope_parameters.items() if rope.get(key) != value]
    if _biases(template) != _biases(ours):
        found.append("biases")
    return found if tokens <= template.vocab_size <= ours.vocab_size else [*found, "vocab_size"]


def _biases(config: Any) -> list[bool]:
    switches = (getattr(config, key, False) for key in ("attention_bias", "mlp_bias"))
    return [_ARCHITECTURES.get(config.model_type) == "qwen2", *switches]


def _obstacle(config: Any, rope: Mapping[str, Any]) -> str | None:
    if config.model_type not in _ARCHITECTURES:
        return f"it is a {config.model_type}, not one of {', '.join(_ARCHITECTURES)}"
    if getattr(config, "quantization_config", None):
        return "it is quantized"
    is_llama3 = rope["rope_type"] == "llama3" and all(rope[k] == v for k, v in _LLAMA3.items())
    if rope["rope_type"] not in ("default", "linear") and not is_llama3:
        return f"its rotary scaling is {rope['rope_type']}"
    if has_window(config):
        return "it has a sliding window"
    return None if config.hidden_act == "silu" else f"its activation is {config.hidden_act}"
