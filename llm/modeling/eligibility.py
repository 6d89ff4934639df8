"""Decides how much of the fast path a model may use."""

import dataclasses
import inspect
import re
from typing import Any

from peft import PeftModel
from torch import nn

from llm.arguments.methods import PEFT_METHODS
from llm.errors import InputError
from llm.families import ModelSpec
from llm.families.table import UNLISTED, is_stock_causal, spec_of
from llm.modeling.recurrent.layers import recurrent_forwards
from llm.modeling.structure import decoder_layers, unwrap_peft

_DROPOUT = re.compile(r"dropout|layerdrop|jitter")


def choose_spec(model: Any, tries_unlisted: bool) -> ModelSpec | None:
    """What the fast path may assume about the model, or None if it must run its stock code.

    With `tries_unlisted`, a model that has no row but looks like a plain transformer gets
    `UNLISTED`. The caller must then run the start-up check before it trusts the result.
    """
    core = unwrap_peft(model)
    if not _is_plain(model) or has_own_loss(model):
        return None
    if (spec := spec_of(core.config)) is None:
        return UNLISTED if tries_unlisted and _looks_like_plain_attention(core) else None
    # accelerate's hooks, which move offloaded weights, live in the forward function.
    is_hooked = spec.is_recurrent and any(
        "forward" in vars(module) for module in recurrent_forwards(core.get_decoder())
    )
    return dataclasses.replace(spec, mixers=()) if is_hooked else spec


def expected_windows(config: Any) -> list[int | None]:
    """The sliding window that each layer should have, going by the text config."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


def has_dropout(model: nn.Module) -> bool:
    for module in model.modules():
        rates = [value for name, value in vars(module).items() if _DROPOUT.search(name)]
        rates.append(module.p if isinstance(module, nn.Dropout) else 0)
        if any(isinstance(rate, float) and rate > 0 for rate in rates):
            return True
    return False


def turn_dropout_off(model: nn.Module) -> None:
    """The config keeps its rates, so a saved model or adapter has them again."""
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = name == "p" if isinstance(module, nn.Dropout) else _DROPOUT.search(name)
            if is_rate and isinstance(value, float):
                vars(module)[name] = 0.0


def has_own_loss(model: Any) -> bool:
    """Whether `model(labels=...).loss` may be something other than the cross-entropy."""
    core = unwrap_peft(model)
    forward = inspect.unwrap(core.forward)  # accelerate wraps it, to move tensors
    if "labels" not in inspect.signature(forward).parameters and not _takes_any_keyword(forward):
        return False
    return bool(
        not (_is_stock(forward) and _is_stock(getattr(core, "loss_function", forward)))
        or model._forward_hooks
        or core._forward_hooks
        or getattr(core.config, "z_loss_coefficient", None)
    )


def _is_stock(function: Any) -> bool:
    return getattr(function, "__module__", "").startswith("transformers.")


def _takes_any_keyword(function: Any) -> bool:
    return inspect.getfullargspec(function).varkw is not None


def _is_plain(model: Any) -> bool:
    """Whether calling the decoder and the head is all that calling the model would do."""
    if model._forward_hooks or model._forward_pre_hooks:
        return False
    if isinstance(model, PeftModel):
        config = model.active_peft_config
        kinds = ("lora", "adalora", "prefix_tuning", *PEFT_METHODS)
        is_ours = config.peft_type.value.lower() in kinds
        if not is_ours or getattr(config, "alora_invocation_tokens", None):
            return False
        return _is_plain(model.get_base_model())
    return type(model).forward.__module__.startswith("transformers.")


def _looks_like_plain_attention(core: Any) -> bool:
    """Rules out what two short rows could not show, such as attention within long chunks.

    FlashAttention takes no mask. So a model that supports it passes all that shapes its attention
    as arguments, and our attention function refuses an argument that it does not know.
    """
    config = core.config.get_text_config()
    try:
        decoder_layers(core, "")
    except InputError:
        return False
    kinds = set(getattr(config, "layer_types", None) or ())
    return (
        is_stock_causal(core.config)
        and getattr(core.get_decoder(), "_supports_flash_attn", False)
        # Learned positions have offsets of their own, and in 16 bits the check could miss those.
        and bool(getattr(config, "rope_parameters", None))
        and "position_ids" in inspect.signature(core.get_decoder().forward).parameters
        and kinds <= {"full_attention", "sliding_attention"}
        and not any(isinstance(module, nn.Conv1d) for module in core.get_decoder().modules())
        and core.get_output_embeddings() is not None
        # Each family has its own formula for the balancing loss.
        and not getattr(config, "output_router_logits", False)
    )
