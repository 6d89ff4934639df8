"""What a model's layers are called in files, which may differ from their names in memory."""

from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from quantization.experts import DOWN, GATE, UP, is_fused_experts


def file_names(model: Any) -> dict[str, str]:
    """For each module with a matrix, and each expert's matrices as `Experts` would name them.

    transformers converts a tag in place of each weight. A module that it would split or join on
    the way is left out.
    """
    names: list[str] = []

    def tags(*modules: str) -> list[list[float]]:
        names.extend(modules)
        return [[float(number)] for number in range(len(names) - len(modules), len(names))]

    plain, fused = {}, {}
    for name, module in model.named_modules():
        if is_fused_experts(module):
            experts = [f"{name}.{number}" for number in range(len(module.down_proj))]
            if hasattr(module, "up_proj"):
                fused[f"{name}.up_proj"] = [tags(f"{e}.{UP}") for e in experts]
            else:
                fused[f"{name}.gate_up_proj"] = [tags(f"{e}.{GATE}", f"{e}.{UP}") for e in experts]
            fused[f"{name}.down_proj"] = [tags(f"{e}.{DOWN}") for e in experts]
        elif getattr(module._parameters.get("weight"), "ndim", 0) == 2:
            plain[f"{name}.weight"] = tags(name)
    found = {}
    for group in (plain, fused):
        tagged = {key: torch.tensor(value, device="cpu") for key, value in group.items()}
        try:
            converted = revert_weight_conversion(model, tagged)
        except Exception:  # a converter needs the weight's real shape
            continue
        for key, tag in converted.items():
            if tag.numel() == 1 and key.endswith(".weight"):
                found[names[int(tag)]] = key.removesuffix(".weight")
    return found
