"""Trades time for memory: layers run again in the backward pass, and keep no activations."""

from typing import Any

from llm.errors import InputError


def enable_recompute(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise InputError(f"A {model.config.model_type} model cannot recompute. Turn recompute off.")
    # transformers renamed this, and warns about the old name where it has the new one.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})
