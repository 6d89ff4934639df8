"""Each family's decoder layer: which linear layers share an input, and which weight makes it.

A family that is not here can still be rounded, all layers at once, but nothing can be folded.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

# How an input's channels map to its source's outputs:
#   norm         one to one, through a norm's weight
#   gated        the last outputs, through a product with a gate, or a ReLU
#   values       the last outputs, through attention, where grouped heads share them
#   interleaved  each head's last third, through attention
Link = Literal["norm", "gated", "values", "interleaved"]


@dataclass(frozen=True)
class LayerInput:
    """One input, and the layers that read it. Names are relative to the decoder layer."""

    readers: tuple[str, ...]
    link: Link
    # The module whose weight scales this input and nothing else, if there is one.
    source: str | None = None
    # The module whose whole output is the reader's, if there is one.
    closes: str | None = None
    # The norm that only that module reads.
    behind: str | None = None


# A layer's feeds, in stages. The feeds of one stage do not depend on each other.
Stages = list[list[LayerInput]]

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
_OUT = LayerInput(("self_attn.o_proj",), "values", "self_attn.v_proj", "self_attn")
_DOWN = LayerInput(("mlp.down_proj",), "gated", "mlp.up_proj", "mlp")
# An MoE layer's experts take the place of the dense readers, and its router stays float.
EXPERTS, ROUTER = "mlp.experts", "mlp.gate"
_NORMS = ("input_layernorm", "post_attention_layernorm")

_LLAMAS = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "smollm3", "gemma")
_GEMMAS = ("gemma2", "gemma3", "gemma3_text")


def stages_of(config: Any) -> Stages | None:
    kind = config.model_type
    if not type(config).__module__.startswith("transformers.models."):
        return None
    if kind in (*_LLAMAS, "granite"):
        return _llama(*_NORMS)
    if kind in _GEMMAS:
        return _llama("input_layernorm", "pre_feedforward_layernorm")
    if kind == "olmo2":  # its norms come after
        return _llama(None, None)
    if kind == "cohere":  # attention and the MLP run side by side
        return [[LayerInput(_QKV + _GATE_UP, "norm", "input_layernorm")], [_OUT, _DOWN]]
    builders = {"phi3": _phi3, "gpt2": _gpt2, "opt": _opt, "bloom": _bloom, "gpt_neox": _neox}
    return [[feed] for feed in builders[kind](config)] if kind in builders else None


def norm_offset(config: Any) -> float:
    """The family's norms scale by this plus their weight."""
    return float(config.model_type in ("gemma", *_GEMMAS))


def source_rows(link: Link, inputs: int, outputs: int, config: Any) -> Tensor:
    """For each channel of an input, the output of the source that it comes from."""
    channels = torch.arange(inputs)
    if link in ("norm", "gated"):
        return channels + outputs - inputs
    heads = config.num_attention_heads
    size = inputs // heads
    head, within = channels // size, channels % size
    if link == "interleaved":
        return (3 * head + 2) * size + within
    shared = getattr(config, "num_key_value_heads", None) or heads
    return outputs - shared * size + head // (heads // shared) * size + within


def _llama(first: str | None, second: str | None) -> Stages:
    return [
        [LayerInput(_QKV, "norm", first)],
        [replace(_OUT, behind=first)],
        [LayerInput(_GATE_UP, "norm", second)],
        [replace(_DOWN, behind=second)],
    ]


def _phi3(config: Any) -> list[LayerInput]:
    return [
        LayerInput(("self_attn.qkv_proj",), "norm", _NORMS[0]),
        replace(_OUT, source="self_attn.qkv_proj"),
        LayerInput(("mlp.gate_up_proj",), "norm", _NORMS[1]),
        replace(_DOWN, source="mlp.gate_up_proj"),
    ]


def _gpt2(config: Any) -> list[LayerInput]:
    return [
        LayerInput(("attn.c_attn",), "norm", "ln_1"),
        LayerInput(("attn.c_proj",), "values", "attn.c_attn", "attn"),
        LayerInput(("mlp.c_fc",), "norm", "ln_2"),
        LayerInput(("mlp.c_proj",), "gated", closes="mlp"),
    ]


def _opt(config: Any) -> list[LayerInput]:
    folds = config.do_layer_norm_before and config.layer_norm_elementwise_affine
    return [
        LayerInput(_QKV, "norm", "self_attn_layer_norm" if folds else None),
        LayerInput(("self_attn.out_proj",), "values", "self_attn.v_proj", "self_attn"),
        LayerInput(("fc1",), "norm", "final_layer_norm" if folds else None),
        LayerInput(("fc2",), "gated", "fc1" if config.activation_function == "relu" else None),
    ]


def _bloom(config: Any) -> list[LayerInput]:
    norms = (None, None) if config.apply_residual_connection_post_layernorm else _NORMS
    return _interleaved("self_attention", *norms)


def _neox(config: Any) -> list[LayerInput]:
    return _interleaved("attention", *_NORMS)


def _interleaved(attention: str, first: str | None, second: str | None) -> list[LayerInput]:
    return [
        LayerInput((f"{attention}.query_key_value",), "norm", first),
        LayerInput((f"{attention}.dense",), "interleaved", f"{attention}.query_key_value"),
        LayerInput(("mlp.dense_h_to_4h",), "norm", second),
        LayerInput(("mlp.dense_4h_to_h",), "gated"),
    ]


def has_window(config: Any) -> bool:
    """Whether some layer sees fewer tokens than a text may have."""
    slides = "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"])
    window = slides and getattr(config, "sliding_window", None)
    return bool(window and window < config.max_position_embeddings)


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
