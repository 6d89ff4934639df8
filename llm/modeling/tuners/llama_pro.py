"""LLaMA-Pro: adds copies of a model's layers that start as the identity."""

import copy
from typing import Any

import torch
from torch import nn

from llm.errors import InputError
from llm.families import ModelSpec, spec_of
from llm.modeling.structure import decoder_layers

# What writes to the residual stream: a norm after the block, else its last linear layer.
_LAST_NORMS = {"post_attention_layernorm", "post_feedforward_layernorm"}
_LAST_LINEARS = {"o_proj", "down_proj", "out_proj", "c_proj", "fc2", "dense", "dense_4h_to_h"}
_BY_LAYER = ("layer_types", "no_rope_layers", "mlp_layer_types")
# Settings under which a layer depends on its number, or for which zeros make no identity.
_OBSTACLES = {
    "scale_attn_by_inverse_layer_idx": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "do_layer_norm_before": True,
    "apply_residual_connection_post_layernorm": False,
}


def add_blocks(model: Any, count: int) -> list[int]:
    """Spreads the new layers evenly, each after the one that it copies. Returns their numbers."""
    config, spec = model.config.get_text_config(), spec_of(model.config) or ModelSpec()
    obstacles = [key for key, fine in _OBSTACLES.items() if getattr(config, key, fine) != fine]
    if not spec.llama_pro or obstacles:
        cause = f"its config has {obstacles[0]}" if obstacles else "its family is not supported"
        raise InputError(
            f"llamapro_num_new_blocks: a layer of this {config.model_type} model cannot start as "
            f"the identity, since {cause}. Use freeze_trainable_layers or lora."
        )
    layers = decoder_layers(model, "llamapro_num_new_blocks")
    before = len(layers)
    if count > before:
        raise InputError(f"llamapro_num_new_blocks = {count}: at most the model's {before} layers.")
    added = [(number + 1) * before // count + number for number in range(count)]
    lists = {key: list(values) for key in _BY_LAYER if (values := vars(config).get(key))}
    for place in added:
        block = copy.deepcopy(layers[place - 1], {id(config): config})
        _make_identity(block, spec.norm_offset)
        layers.insert(place, block)
        for values in lists.values():
            values.insert(place, values[place - 1])
    config.update({"num_hidden_layers": len(layers), **lists})
    for number, layer in enumerate(layers):
        for module in layer.modules():
            if hasattr(module, "layer_idx"):
                vars(module)["layer_idx"] = number  # its place in a cache
    return added


@torch.no_grad()
def _make_identity(block: nn.Module, norm_offset: float) -> None:
    # A zero before a norm would do too, but the norm would blow up the first update.
    has_norms = hasattr(block, "post_feedforward_layernorm")
    for name, weight in block.named_parameters():
        if set(name.split(".")) & (_LAST_NORMS if has_norms else _LAST_LINEARS):
            weight.fill_(-norm_offset if has_norms else 0.0)
