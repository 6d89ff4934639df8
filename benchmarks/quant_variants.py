"""Rewrites SmolLM2-135M without changing what it computes, for `quant_quality.py`."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

_WIDTH = 768


@torch.no_grad()
def wide(model: Any) -> Any:
    """Pads it with zeros to a width that 256 divides, so that no K-quant falls back."""
    config = copy.deepcopy(model.config)
    share = config.hidden_size / _WIDTH
    config.hidden_size, config.rms_norm_eps = _WIDTH, config.rms_norm_eps * share
    config.num_attention_heads, config.num_key_value_heads = 12, 4
    padded = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, weight in padded.named_parameters():
        own = model.get_parameter(name)
        # A norm now divides by the root of a smaller mean.
        weight.zero_()[tuple(map(slice, own.shape))] = own * share**0.5 if own.ndim == 1 else own
    return padded


@torch.no_grad()
def rotated(model: Any) -> Any:
    """Folds random rotations of the residual stream and of each head's values into the weights.

    These are QuaRot's two rotations that need no support at run time. They untie the head.
    """
    torch.manual_seed(0)
    config, decoder = model.config, model.model
    stream, head = (_rotation(size) for size in (config.hidden_size, config.head_dim))

    def fold(norm: Any, *readers: Any) -> None:
        for reader in readers:
            reader.weight = torch.nn.Parameter(reader.weight * norm.weight @ stream)
        norm.weight.fill_(1)

    fold(decoder.norm, model.lm_head)
    decoder.embed_tokens.weight.copy_(decoder.embed_tokens.weight @ stream)
    for layer in decoder.layers:
        attention, mlp = layer.self_attn, layer.mlp
        fold(layer.input_layernorm, attention.q_proj, attention.k_proj, attention.v_proj)
        fold(layer.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
        for by_head in (attention.v_proj.weight.T, attention.o_proj.weight):
            by_head.copy_((by_head.unflatten(1, (-1, config.head_dim)) @ head).flatten(1))
        for writer in (attention.o_proj, mlp.down_proj):
            writer.weight.copy_(stream.T @ writer.weight)
    config.tie_word_embeddings, model.all_tied_weights_keys = False, {}
    return model


def _rotation(size: int) -> Tensor:
    return torch.linalg.qr(torch.randn(size, size)).Q


VARIANTS = {"wide": wide, "rotated": rotated}
