"""Mappings of decoder layers: which linear layers read one input, and which weight produces it.

AWQ and smoothing need this to fold a scale into the producing weight. Each function below takes a
model's config and returns the mapping for one layout of layer. The caller chooses the function. A
model without a mapping can still be rounded, but nothing can be folded into its weights.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

# How an input's channels map to the outputs of the module that produces it:
#   norm         one to one, through a norm's weight
#   gated        the last outputs, through a product with a gate, or a ReLU
#   values       the last outputs, through attention, where grouped heads share them
#   interleaved  the last third of each head, through attention
Link = Literal["norm", "gated", "values", "interleaved"]


@dataclass(frozen=True)
class LayerInput:
    """One input, and the linear layers that read it. Names are relative to the decoder layer.

    A layer need not have every reader, so one mapping can describe a hybrid's kinds of layer.
    """

    readers: tuple[str, ...]
    link: Link
    # The module whose weight scales this input and nothing else, if there is one.
    source: str | None = None
    # The block (attention or MLP) whose output is the reader's output, if there is one.
    closes: str | None = None
    # The norm in front of that block, if nothing else reads it.
    behind: str | None = None


# A decoder layer's inputs, in the order in which they are quantized. The inputs in one phase do
# not depend on each other.
Phases = list[list[LayerInput]]

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
_OUT = LayerInput(("self_attn.o_proj",), "values", "self_attn.v_proj", "self_attn")
_UNFOLDED_OUT = LayerInput(("self_attn.o_proj",), "gated")
_DOWN = LayerInput(("mlp.down_proj",), "gated", "mlp.up_proj", "mlp")
# An MoE layer's experts take the place of the dense readers, and its router is not quantized.
EXPERTS = "mlp.experts"
# What reads an MoE's input besides its experts: the router, and any shared expert with its gate.
MOE_READERS = (
    "mlp.gate",
    "mlp.shared_expert_gate",
    *(
        f"mlp.{expert}.{name}"
        for expert in ("shared_expert", "shared_experts")
        for name in ("gate_proj", "up_proj")
    ),
)
# Layers that read one input, and that vLLM joins into one matrix. They must share a number format.
JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_NORMS = ("input_layernorm", "post_attention_layernorm")


def llama(config: Any) -> Phases:
    return _attention_then_mlp(*_NORMS)


def gemma2(config: Any) -> Phases:
    return _attention_then_mlp("input_layernorm", "pre_feedforward_layernorm")


def olmo2(config: Any) -> Phases:
    """Its norms come after the blocks, so none of them produces an input."""
    return _attention_then_mlp(None, None)


def gemma4(config: Any) -> Phases:
    """A norm stands between v_proj and o_proj. Some layers have no keys of their own."""
    return [
        [LayerInput(_QKV, "norm", _NORMS[0])],
        [_UNFOLDED_OUT],
        *_mlp("pre_feedforward_layernorm"),
    ]


def deepseek(config: Any) -> Phases:
    """Multi-head latent attention: two low-rank projections, each with a norm in the middle."""
    first = _in("self_attn", "q_proj", "q_a_proj", "kv_a_proj_with_mqa")
    second = [
        LayerInput((f"self_attn.{kind}_b_proj",), "norm", f"self_attn.{kind}_a_layernorm")
        for kind in ("q", "kv")
    ]
    return [[LayerInput(first, "norm", _NORMS[0])], second, [_UNFOLDED_OUT], *_mlp(_NORMS[1])]


def qwen3_next(config: Any) -> Phases:
    """Each layer has either attention or a gated DeltaNet. Qwen3.5 splits the latter's inputs."""
    parts = (f"in_proj_{part}" for part in ("qkvz", "ba", "qkv", "z", "b", "a"))
    readers = _QKV + _in("linear_attn", *parts)
    out = [_OUT, LayerInput(("linear_attn.out_proj",), "gated")]
    return [[LayerInput(readers, "norm", _NORMS[0])], out, *_mlp(_NORMS[1])]


def lfm2(config: Any) -> Phases:
    return [
        [LayerInput((*_QKV, "conv.in_proj"), "norm", "operator_norm")],
        [LayerInput((f"{mixer}.out_proj",), "gated") for mixer in ("self_attn", "conv")],
        [LayerInput(_in("feed_forward", "w1", "w3"), "norm", "ffn_norm")],
        [LayerInput(("feed_forward.w2",), "gated", "feed_forward.w3")],
    ]


def first_norm_only(config: Any) -> Phases:
    """For layers that start with attention, a Mamba mixer or both, and whose MLPs vary."""
    return [[LayerInput((*_QKV, "mamba.in_proj"), "norm", _NORMS[0])]]


def nemotron_h(config: Any) -> Phases:
    """Each layer is one norm and one mixer: attention, Mamba, an MLP or an MoE."""
    readers = _in("mixer", "q_proj", "k_proj", "v_proj", "in_proj", "up_proj")
    return [[LayerInput(readers, "norm", "norm")]]


def cohere(config: Any) -> Phases:
    """Attention and the MLP run side by side."""
    return [[LayerInput(_QKV + _GATE_UP, "norm", "input_layernorm")], [_OUT, _DOWN]]


def phi3(config: Any) -> Phases:
    return [
        [LayerInput(("self_attn.qkv_proj",), "norm", _NORMS[0])],
        [replace(_OUT, source="self_attn.qkv_proj")],
        [LayerInput(("mlp.gate_up_proj",), "norm", _NORMS[1])],
        [replace(_DOWN, source="mlp.gate_up_proj")],
    ]


def gpt2(config: Any) -> Phases:
    return [
        [LayerInput(("attn.c_attn",), "norm", "ln_1")],
        [LayerInput(("attn.c_proj",), "values", "attn.c_attn", "attn")],
        [LayerInput(("mlp.c_fc",), "norm", "ln_2")],
        [LayerInput(("mlp.c_proj",), "gated", closes="mlp")],
    ]


def opt(config: Any) -> Phases:
    folds = config.do_layer_norm_before and config.layer_norm_elementwise_affine
    return [
        [LayerInput(_QKV, "norm", "self_attn_layer_norm" if folds else None)],
        [LayerInput(("self_attn.out_proj",), "values", "self_attn.v_proj", "self_attn")],
        [LayerInput(("fc1",), "norm", "final_layer_norm" if folds else None)],
        [LayerInput(("fc2",), "gated", "fc1" if config.activation_function == "relu" else None)],
    ]


def bloom(config: Any) -> Phases:
    norms = (None, None) if config.apply_residual_connection_post_layernorm else _NORMS
    return _interleaved("self_attention", *norms)


def gpt_neox(config: Any) -> Phases:
    return _interleaved("attention", *_NORMS)


def _in(module: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{module}.{name}" for name in names)


def _mlp(norm: str) -> Phases:
    return [[LayerInput(_GATE_UP, "norm", norm)], [_DOWN]]


def _attention_then_mlp(attention_norm: str | None, mlp_norm: str | None) -> Phases:
    return [
        [LayerInput(_QKV, "norm", attention_norm)],
        [replace(_OUT, behind=attention_norm)],
        [LayerInput(_GATE_UP, "norm", mlp_norm)],
        [replace(_DOWN, behind=mlp_norm)],
    ]


def _interleaved(attention: str, attention_norm: str | None, mlp_norm: str | None) -> Phases:
    return [
        [LayerInput((f"{attention}.query_key_value",), "norm", attention_norm)],
        [LayerInput((f"{attention}.dense",), "interleaved", f"{attention}.query_key_value")],
        [LayerInput(("mlp.dense_h_to_4h",), "norm", mlp_norm)],
        [LayerInput(("mlp.dense_4h_to_h",), "gated")],
    ]


def joined_with(name: str) -> tuple[str, ...]:
    """The names of the layers that would be joined with this one, itself included."""
    parent, dot, last = name.rpartition(".")
    group = next((group for group in JOINED if last in group), (last,))
    return tuple(parent + dot + each for each in group)


def source_rows(link: Link, inputs: int, outputs: int, config: Any) -> Tensor:
    """For each of an input's channels, the index of the source's output that it comes from."""
    channels = torch.arange(inputs)
    if link in ("norm", "gated"):
        return channels + outputs - inputs
    heads = config.num_attention_heads
    size = inputs // heads
    head, within = channels // size, channels % size
    if link == "interleaved":
        return (3 * head + 2) * size + within
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return outputs - key_heads * size + head // (heads // key_heads) * size + within


def has_window(config: Any) -> bool:
    """Whether some layer has a sliding window that is shorter than the model's context."""
    slides = "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"])
    window = slides and getattr(config, "sliding_window", None)
    return bool(window and window < config.max_position_embeddings)


def largest_size(config: Any, name: str) -> Any:
    """A config's size, or None. If it differs between layers, as in Gemma 4, the largest."""
    if getattr(config, "is_heterogeneous", False):
        sizes = (getattr(layer, name, None) for layer in config.per_layer_config)
        return max(filter(None, sizes), default=None)
    return getattr(config, name, None)


def head_size(config: Any) -> int:
    return largest_size(config, "head_dim") or config.hidden_size // config.num_attention_heads
