"""One row for each model family, by the `model_type` in its config.

To add a family, copy the row of the most similar one. Then add a tiny config to the tests'
`CONFIGS`, and the tests compare its loss and gradients with those of stock transformers.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from llm.families.spec import ModelSpec
from quantization import architectures

# The config keys under which families keep the dropout rate of their attention weights.
ATTENTION_DROPOUT_KEYS = ("attention_dropout", "attn_pdrop")


def _softcap(logits: Any, config: Any) -> Any:
    cap = config.final_logit_softcapping
    return logits if cap is None else (logits / cap).tanh() * cap


def _granite_scale(logits: Any, config: Any) -> Any:
    return logits / config.logits_scaling


# Attention, RMS norms, RoPE and a gated MLP, under Llama's module names.
_LLAMA_LIKE = ModelSpec(
    mixers=("attention",),
    fusions=("rms_norm", "rope", "gated_mlp"),
    pipeline=True,
    llama_pro=True,
    quant_mappings=architectures.llama,
)
# The same with a dense MLP, and with no norm across heads, so that tensor ranks can split it.
_LLAMA = replace(
    _LLAMA_LIKE,
    tp_plan={
        **dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), 0),
        **dict.fromkeys(("o_proj", "down_proj"), 1),
        **dict.fromkeys(("embed_tokens", "lm_head"), 0),
    },
)
_GEMMA2 = replace(
    _LLAMA, norm_offset=1.0, transform_logits=_softcap, quant_mappings=architectures.gemma2
)
_GEMMA4 = ModelSpec(
    mixers=("attention",),
    fusions=("rms_norm", "gated_mlp"),
    transform_logits=_softcap,
    quant_mappings=architectures.gemma4,
)
# Multi-head latent attention, which rotates only a part of each head.
_DEEPSEEK = ModelSpec(
    mixers=("attention",), fusions=("rms_norm", "gated_mlp"), quant_mappings=architectures.deepseek
)
_LFM2 = ModelSpec(mixers=("attention", "convolution"), fusions=("rms_norm", "rope"))
_MAMBA2_HYBRID = ModelSpec(
    mixers=("attention", "convolution", "mamba2"),
    fusions=("rms_norm", "rope"),
    quant_mappings=architectures.first_norm_only,
)
_QWEN3_NEXT = ModelSpec(
    mixers=("attention", "convolution", "gated_deltanet"),
    fusions=("rms_norm", "rope", "gated_mlp"),
    norm_offset=1.0,
    quant_mappings=architectures.qwen3_next,
)

# What training tries on a model that has no row, if the start-up check agrees.
UNLISTED = ModelSpec(mixers=("attention",))

MODEL_SPECS = {
    "bloom": ModelSpec(
        layers_return_tuples=True, llama_pro=True, quant_mappings=architectures.bloom
    ),
    "cohere": replace(
        _LLAMA_LIKE,
        fusions=("gated_mlp",),
        transform_logits=lambda logits, config: logits * config.logit_scale,
        quant_mappings=architectures.cohere,
    ),
    "deepseek_v3": _DEEPSEEK,
    "ernie4_5": replace(_LLAMA_LIKE, fusions=("rms_norm", "gated_mlp"), pipeline=False),
    "falcon_h1": replace(
        _MAMBA2_HYBRID,
        transform_logits=lambda logits, config: logits * config.lm_head_multiplier,
        layers_return_tuples=True,
    ),
    "gemma": replace(_LLAMA, norm_offset=1.0),
    "gemma2": _GEMMA2,
    # The vision wrapper, which does not cap its logits.
    "gemma3": replace(
        _LLAMA_LIKE,
        overflows_fp16=True,
        norm_offset=1.0,
        pipeline=False,
        quant_mappings=architectures.gemma2,
    ),
    "gemma3_text": replace(_GEMMA2, overflows_fp16=True),
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "glm4_moe": ModelSpec(
        mixers=("attention",),
        fusions=("rms_norm", "rope", "gated_mlp"),
        quant_mappings=architectures.llama,
    ),
    "glm4_moe_lite": _DEEPSEEK,
    "gpt2": ModelSpec(
        mixers=("attention",),
        learned_positions=True,
        dropouts={
            "hidden_dropout_prob": ("resid_pdrop", "embd_pdrop"),
            "attention_probs_dropout_prob": ("attn_pdrop",),
        },
        llama_pro=True,
        quant_mappings=architectures.gpt2,
    ),
    "gpt_neox": ModelSpec(
        mixers=("attention",),
        fusions=("rope",),
        llama_pro=True,
        quant_mappings=architectures.gpt_neox,
    ),
    "gpt_oss": ModelSpec(
        mixers=("attention",), fusions=("rms_norm",), quant_mappings=architectures.first_norm_only
    ),
    "granite": replace(_LLAMA, transform_logits=_granite_scale),
    "granitemoehybrid": replace(_MAMBA2_HYBRID, transform_logits=_granite_scale),
    "lfm2": replace(_LFM2, quant_mappings=architectures.lfm2),
    "lfm2_moe": _LFM2,
    "llama": replace(_LLAMA, exports={"gguf": "llama", "megatron": "llama"}),
    "ministral3": replace(_LLAMA_LIKE, pipeline=False),
    "mistral": replace(_LLAMA, exports={"gguf": "llama", "megatron": "llama"}),
    "mixtral": _LLAMA_LIKE,
    "nemotron_h": replace(
        _MAMBA2_HYBRID, fusions=("rms_norm",), quant_mappings=architectures.nemotron_h
    ),
    "olmo2": replace(_LLAMA_LIKE, quant_mappings=architectures.olmo2),
    "olmo3": replace(_LLAMA_LIKE, pipeline=False, quant_mappings=architectures.olmo2),
    "opt": ModelSpec(
        mixers=("attention",),
        learned_positions=True,
        dropouts={
            "hidden_dropout_prob": ("dropout",),
            "attention_probs_dropout_prob": ("attention_dropout",),
        },
        llama_pro=True,
        quant_mappings=architectures.opt,
    ),
    "phi3": replace(_LLAMA_LIKE, quant_mappings=architectures.phi3),
    "qwen2": replace(_LLAMA, exports={"gguf": "qwen2", "megatron": "qwen2"}),
    "qwen3": replace(_LLAMA, exports={"gguf": "qwen3"}),
    "qwen3_5": _QWEN3_NEXT,
    "qwen3_5_moe": _QWEN3_NEXT,
    "qwen3_5_moe_text": _QWEN3_NEXT,
    "qwen3_5_text": _QWEN3_NEXT,
    "qwen3_moe": _LLAMA_LIKE,
    "qwen3_next": _QWEN3_NEXT,
    "smollm3": _LLAMA,
}


def spec_of(config: Any) -> ModelSpec | None:
    """The model's row. None if it has none, if it runs remote code, or if it is not causal."""
    return MODEL_SPECS.get(config.model_type) if is_stock_causal(config) else None


def is_stock_causal(config: Any) -> bool:
    """Whether the model's code is transformers' own, and its text attends only to the past."""
    text = config.get_text_config()
    return (
        type(config).__module__.startswith("transformers.models.")
        and getattr(text, "is_causal", True)
        and getattr(text, "use_bidirectional_attention", None) in (None, False, "vision")
    )


def model_types(supports: Callable[[ModelSpec], object]) -> list[str]:
    """The sorted model types whose rows pass a test, such as `lambda spec: spec.pipeline`."""
    return sorted(name for name, spec in MODEL_SPECS.items() if supports(spec))


def exportable(file_format: str) -> dict[str, str]:
    """The model types that can be written as "gguf" or "megatron", with their architectures."""
    specs = MODEL_SPECS.items()
    return {name: spec.exports[file_format] for name, spec in specs if file_format in spec.exports}
