"""Prefix tuning: learned keys and values that every example sees before its own."""

import inspect
from typing import Any

import torch
from peft import PeftModel, PrefixTuningConfig, get_peft_model
from torch import Tensor
from transformers import DynamicCache

from llm.errors import InputError
from llm.modeling.structure import max_positions
from quantization.architectures import head_size


def add_prefix(model: Any, length: int) -> Any:
    """A new prefix starts as the keys and values that the model gives a run of random tokens."""
    text = model.config.get_text_config()
    check_prefix(model, length)
    adapted = get_peft_model(
        model, PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=length)
    )
    table = adapted.prompt_encoder["default"].embedding.weight
    if table.is_meta:
        return adapted
    tokens = torch.randint(text.vocab_size, (1, length)).to(table.device)
    decoder, cache = model.eval().get_decoder(), DynamicCache()
    with torch.no_grad():
        decoder(tokens, use_cache=True, **{cache_keyword(decoder): cache})
        states = [state[0] for layer in cache.layers for state in (layer.keys, layer.values)]
        table.copy_(torch.stack(states).permute(2, 0, 1, 3).flatten(1))
    return adapted


def check_prefix(model: Any, length: int) -> None:
    text = model.config.get_text_config()
    kinds = set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds or not hasattr(text, "num_attention_heads") or getattr(text, "kv_lora_rank", None):
        raise InputError(
            f"prefix_tuning needs plain attention in every layer, which this {text.model_type} "
            "model lacks. Use lora."
        )
    if getattr(text, "num_kv_shared_layers", 0) or getattr(text, "is_heterogeneous", False):
        raise InputError(
            "prefix_tuning needs every layer to have keys of its own, all of one size, which this "
            f"{text.model_type} model lacks. Use lora."
        )
    if (positions := max_positions(model.config)) and length >= positions:
        raise InputError(f"num_prefix_tokens = {length}: the model has {positions} positions.")


def prefix_shape(model: Any) -> tuple[int, int]:
    """The number of layers, and the size of one token's keys in a layer."""
    text = model.config.get_text_config()
    heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    return text.num_hidden_layers, heads * head_size(text)


def prefix_length(model: Any) -> int:
    has_prefix = isinstance(model, PeftModel) and model.peft_type == "PREFIX_TUNING"
    return model.active_peft_config.num_virtual_tokens if has_prefix else 0


def cache_keyword(model: Any) -> str:
    """The name of the forward function's KV cache argument, which transformers 5.24 changed."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class PrefixCache(DynamicCache):
    """A KV cache that holds the prefix. Unlike PEFT's, it never grows, so a layer can run twice."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        config = model.active_peft_config
        self.table = model.prompt_encoder["default"].embedding.weight
        self.shape = (len(self.table), config.num_layers, 2, config.num_attention_heads, -1)
        # The model reads the prefix's length from these, to build its masks.
        for index in range(config.num_layers):
            blank = self.table.new_empty(1, 1, len(self.table), 1)
            super().update(blank, blank, index)

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        own = self.table.view(self.shape)[:, layer].permute(1, 2, 0, 3)
        return tuple(
            torch.cat([first.to(rest).expand(len(rest), -1, -1, -1), rest], 2)
            for first, rest in zip(own, (key, value), strict=True)
        )
