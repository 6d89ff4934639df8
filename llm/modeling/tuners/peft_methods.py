"""Adds one of PEFT's other adapters, such as OFT, to the layers that LoRA would get."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftConfig, PeftType, get_peft_model

from llm.arguments import ModelArgument
from llm.errors import InputError, first_line

# Sculler sets these from its own keys.
_OURS = {"target_modules", "modules_to_save", "fan_in_fan_out"}
_OURS |= {field.name for field in dataclasses.fields(PeftConfig)}
# Each adapter starts as its method prescribes, and saves everything that loading it needs.
_FIXED = {"init_weights", "bias", "save_projection"}


def with_adapter(model: Any, config: PeftConfig) -> Any:
    """`get_peft_model`, also on `meta`, where BOFT could not compute its permutations."""
    if config.peft_type != PeftType.BOFT or model.device.type != "meta":
        return get_peft_model(model, config)
    with torch.device("cpu"):
        return get_peft_model(model, config).to("meta")


def add_peft_method(model: Any, args: ModelArgument, settings: Mapping[str, Any]) -> Any:
    """`settings` are those of a LoRA config for the same layers. The ones that apply are kept."""
    cls = PEFT_TYPE_TO_CONFIG_MAPPING[PeftType(str(args.peft_method).upper())]
    names = [field.name for field in dataclasses.fields(cls)]
    allowed, own = [name for name in names if name not in _OURS | _FIXED], args.peft_kwargs or {}
    if unknown := [name for name in own if name not in allowed]:
        raise InputError(
            f"peft_kwargs: {args.peft_method} has no setting {unknown[0]!r:.40}. It has "
            f"{', '.join(allowed)}."
        )
    if settings["ensure_weight_tying"] and "ensure_weight_tying" not in names:
        raise InputError(
            f"additional_target: {args.peft_method} would untie the embeddings from the output "
            "head. Remove them, or use LoRA."
        )
    shared = {name: value for name, value in settings.items() if name in names}
    try:
        return with_adapter(model, cls(**shared | own))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"peft_method = {args.peft_method} does not suit this model: {first_line(error)}. "
            "Change peft_kwargs or lora_target."
        ) from None
