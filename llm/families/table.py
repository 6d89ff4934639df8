"""The model families on the fast path, and what sets each apart.

The fast path goes round a model's own mask and output code, so a family is listed only once the
tests show that it gives the stock loss and gradients. Any other runs its stock code.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

# What configs call the dropout on attention's scores.
ATTENTION_DROPOUT_KEYS = ("attention_dropout", "attn_pdrop")


def _unchanged(logits: Tensor, config: Any) -> Tensor:
    return logits


def _soft_capped(logits: Tensor, config: Any) -> Tensor:
    cap = config.final_logit_softcapping
    return logits if cap is None else (logits / cap).tanh() * cap


@dataclass(frozen=True)
class ModelSpec:
    # Whether attention goes through transformers' interface, and alone mixes tokens.
    flat: bool = True
    # What the model does to its head's output.
    transform_logits: Callable[[Tensor, Any], Tensor] = _unchanged
    # Its RMS norms scale by this plus their weight.
    norm_offset: float = 0.0
    # Whether any rotary embedding pairs a head's first half with its second.
    rotates_halves: bool = True
    # Whether positions index a table, so that a longer example cannot run at all.
    learned_positions: bool = False
    # The config keys that each of our dropout fields sets.
    dropouts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


MODEL_SPECS = {
    "bloom": ModelSpec(flat=False),
    "cohere": ModelSpec(
        transform_logits=lambda logits, config: logits * config.logit_scale, rotates_halves=False
    ),
    "gemma": ModelSpec(norm_offset=1.0),
    "gemma2": ModelSpec(transform_logits=_soft_capped, norm_offset=1.0),
    "gemma3": ModelSpec(norm_offset=1.0),
    "gemma3_text": ModelSpec(transform_logits=_soft_capped, norm_offset=1.0),
    "gpt2": ModelSpec(
        learned_positions=True,
        dropouts={
            "hidden_dropout_prob": ("resid_pdrop", "embd_pdrop"),
            "attention_probs_dropout_prob": ("attn_pdrop",),
        },
    ),
    "gpt_neox": ModelSpec(),
    "granite": ModelSpec(transform_logits=lambda logits, config: logits / config.logits_scaling),
    "llama": ModelSpec(),
    "mistral": ModelSpec(),
    "mixtral": ModelSpec(),
    "olmo2": ModelSpec(),
    "opt": ModelSpec(
        learned_positions=True,
        dropouts={
            "hidden_dropout_prob": ("dropout",),
            "attention_probs_dropout_prob": ("attention_dropout",),
        },
    ),
    "phi3": ModelSpec(),
    "qwen2": ModelSpec(),
    "qwen3": ModelSpec(),
    "qwen3_moe": ModelSpec(),
    "smollm3": ModelSpec(),
}


# Families that transformers lacks, by `model_type`: their name, their hub names, and the way out.
_LACKING = {
    "baichuan": ("Baichuan", r"baichuan-inc/baichuan2?-\d", "a copy converted to Llama's layout"),
    "chatglm": ("ChatGLM", r"(thudm|zai-org)/chatglm", "a GLM-4 model whose name ends in -hf"),
    # It is converted by itself, unless its name on a hub does not tell what it is.
    "qwen": ("Qwen-1", "(?!)", "`sculler convert` to make it a Qwen2 model"),
}


def why_unavailable(hub_name: str = "", model_type: str = "") -> str | None:
    """Why a model cannot be loaded without remote code, if it is of a family that we know of."""
    for kind, (family, pattern, instead) in _LACKING.items():
        if kind == model_type or re.match(pattern, hub_name, re.IGNORECASE):
            return (
                f"transformers has no {family} model. Use {instead}. trust_remote_code would run "
                "the model's own code, which was written for transformers 4"
            )
    return None


def spec_of(config: Any) -> ModelSpec | None:
    is_stock = type(config).__module__.startswith("transformers.models.")
    text = config.get_text_config()
    is_causal = getattr(text, "is_causal", True) and not getattr(
        text, "use_bidirectional_attention", False
    )
    return MODEL_SPECS.get(config.model_type) if is_stock and is_causal else None
