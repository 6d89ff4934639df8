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


# Attention, RMS norms, RoPE and a gated MLP, under Llama's module names.
_LLAMA_LIKE = ModelSpec(
    mixers=("attention",),
    fusions=("rms_norm", "rope", "gated_mlp"),
    pipeline=True,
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

MODEL_SPECS = {
    "bloom": ModelSpec(layers_return_tuples=True, quant_mappings=architectures.bloom),
    "cohere": replace(
        _LLAMA_LIKE,
        fusions=("gated_mlp",),
        transform_logits=lambda logits, config: logits * config.logit_scale,
        quant_mappings=architectures.cohere,
    ),
    "gemma": replace(_LLAMA, norm_offset=1.0),
    "gemma2": _GEMMA2,
    # The vision wrapper, which does not cap its logits.
    "gemma3": replace(
        _LLAMA_LIKE, norm_offset=1.0, pipeline=False, quant_mappings=architectures.gemma2
    ),
    "gemma3_text": _GEMMA2,
    "gpt2": ModelSpec(
        mixers=("attention",),
        learned_positions=True,
        dropouts={
            "hidden_dropout_prob": ("resid_pdrop", "embd_pdrop"),
            "attention_probs_dropout_prob": ("attn_pdrop",),
        },
        quant_mappings=architectures.gpt2,
    ),
    "gpt_neox": ModelSpec(
        mixers=("attention",), fusions=("rope",), quant_mappings=architectures.gpt_neox
    ),
    "granite": replace(
        _LLAMA, transform_logits=lambda logits, config: logits / config.logits_scaling
    ),
    "llama": replace(_LLAMA, exports={"gguf": "llama", "megatron": "llama"}),
    "mistral": replace(_LLAMA, exports={"gguf": "llama", "megatron": "llama"}),
    "mixtral": _LLAMA_LIKE,
    "olmo2": replace(_LLAMA_LIKE, quant_mappings=architectures.olmo2),
    "opt": ModelSpec(
        mixers=("attention",),
        learned_positions=True,
        dropouts={
            "hidden_dropout_prob": ("dropout",),
            "attention_probs_dropout_prob": ("attention_dropout",),
        },
        quant_mappings=architectures.opt,
    ),
    "phi3": replace(_LLAMA_LIKE, quant_mappings=architectures.phi3),
    "qwen2": replace(_LLAMA, exports={"gguf": "qwen2", "megatron": "qwen2"}),
    "qwen3": replace(_LLAMA, exports={"gguf": "qwen3"}),
    "qwen3_moe": _LLAMA_LIKE,
    "smollm3": _LLAMA,
}


def spec_of(config: Any) -> ModelSpec | None:
    """The model's row. None if it has none, if it runs remote code, or if it is not causal."""
    is_stock = type(config).__module__.startswith("transformers.models.")
    text = config.get_text_config()
    is_causal = getattr(text, "is_causal", True) and not getattr(
        text, "use_bidirectional_attention", False
    )
    return MODEL_SPECS.get(config.model_type) if is_stock and is_causal else None


def model_types(supports: Callable[[ModelSpec], object]) -> list[str]:
    """The sorted model types whose rows pass a test, such as `lambda spec: spec.pipeline`."""
    return sorted(name for name, spec in MODEL_SPECS.items() if supports(spec))


def exportable(file_format: str) -> dict[str, str]:
    """The model types that can be written as "gguf" or "megatron", with their architectures."""
    specs = MODEL_SPECS.items()
    return {name: spec.exports[file_format] for name, spec in specs if file_format in spec.exports}
