"""What a PEFT model saves, and whether we can train it."""

from typing import Any

from peft import get_peft_model_state_dict
from torch import Tensor

from llm.errors import InputError


def adapter_state(model: Any) -> dict[str, Tensor]:
    """What a saved adapter holds."""
    return get_peft_model_state_dict(model, save_embedding_layers=saves_embeddings(model))


def saves_embeddings(model: Any) -> bool | str:
    """Known for the adapters that we build. With "auto", PEFT asks the hub at each save."""
    return getattr(model, "saves_embeddings", "auto")


def check_adapter(model: Any) -> None:
    """Refuses a user's PEFT model that we could not train, or not save whole."""
    config = model.active_peft_config
    if config.is_prompt_learning and getattr(config, "prefix_projection", True):
        raise InputError("Of PEFT's prompt adapters, only a prefix without projection is trained.")
    checkpoints = any(vars(module).get("gradient_checkpointing") for module in model.modules())
    if config.is_prompt_learning and checkpoints:
        raise InputError("The model's own checkpointing drops the prefix. Use recompute instead.")
    if list(model.peft_config) != ["default"]:
        raise InputError('The model must have one adapter, under PEFT\'s own name "default".')
    saved = {tensor.data_ptr() for tensor in adapter_state(model).values()}
    for name, weight in model.named_parameters():
        # PEFT may save a copy of its own weights, so this test suits only the base's weights.
        if weight.requires_grad and ".default" not in name and weight.data_ptr() not in saved:
            raise InputError(
                f"{name} is trainable, but PEFT would not save it with the adapter. Freeze it, "
                "or name its module in modules_to_save."
            )
