"""Saves AdaLoRA as a plain LoRA adapter of the ranks that it kept, which more tools can load."""

import copy
from pathlib import Path
from typing import Any

from peft import LoraConfig
from peft.tuners.adalora import SVDLinear
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file

from llm.modeling.tuners.adapters import adapter_state

_CARRIED = (
    *("task_type", "base_model_name_or_path", "lora_dropout", "fan_in_fan_out", "bias"),
    *("modules_to_save", "ensure_weight_tying", "trainable_token_indices"),
)


def save_as_lora(model: Any, folder: Path) -> None:
    tensors = {key: tensor for key, tensor in adapter_state(model).items() if ".lora_" not in key}
    layers = {n: m for n, m in model.get_base_model().named_modules() if isinstance(m, SVDLinear)}
    ranks = {}
    is_untrained = not any(layer.lora_E["default"].any() for layer in layers.values())
    for name, layer in layers.items():
        gains = layer.lora_E["default"] * layer.scaling["default"]
        gains = gains / (layer.ranknum["default"] + 1e-5)
        if (kept := (gains[:, 0] != 0) | is_untrained).any():
            ranks[name], key = int(kept.sum()), f"base_model.model.{name}"
            tensors[f"{key}.lora_A.weight"] = layer.lora_A["default"][kept]
            tensors[f"{key}.lora_B.weight"] = (layer.lora_B["default"] * gains.T)[:, kept]
    largest = max(ranks.values())
    smaller = {name: rank for name, rank in ranks.items() if rank < largest}
    # Alpha equals the rank everywhere, so a loader that reads only the largest is right too.
    LoraConfig(
        **{name: copy.deepcopy(getattr(model.active_peft_config, name)) for name in _CARRIED},
        target_modules=list(ranks),
        r=largest,
        lora_alpha=largest,
        rank_pattern=smaller,
        alpha_pattern=smaller,
        inference_mode=True,
    ).save_pretrained(folder)
    copies = {key: tensor.detach().contiguous().clone() for key, tensor in tensors.items()}
    save_file(copies, folder / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
