"""What a model's layers are called in files, which may differ from their names in memory."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from quantization.experts import DOWN, GATE, UP, can_split

_USUAL_NAMES = {GATE: "gate_proj", UP: "up_proj", DOWN: "down_proj"}


class FileNames(dict[str, str]):
    """For each module with a matrix, and each expert's matrices as `Experts` would name them.

    transformers converts a tag in place of each weight. A module that it would split or join on
    the way is left out.
    """

    def __init__(self, model: Any) -> None:
        modules = dict(model.named_modules())
        experts = {name: module for name, module in modules.items() if can_split(module)}
        # For each module of experts, the names of each expert's matrices, by their kinds.
        self.experts = {name: _matrices(name, module) for name, module in experts.items()}
        plain = {
            f"{name}.weight": [name]
            for name, module in modules.items()
            if getattr(module._parameters.get("weight"), "ndim", 0) == 2
        }
        stacks: dict[str, list[Any]] = {}
        for name, each in self.experts.items():
            first = "gate_up_proj" if GATE in each[0] else "up_proj"
            stacks[f"{name}.{first}"] = [[n for k, n in e.items() if k != DOWN] for e in each]
            stacks[f"{name}.down_proj"] = [[expert[DOWN]] for expert in each]
        super().__init__(_converted(model, plain) | _converted(model, stacks))
        # The experts that transformers saves only as stacks. They get the names that vLLM reads.
        self.always_stacked = {name for name in experts if f"{name}.0.{DOWN}" not in self}
        usual = {
            f"{name}.{number}.{_USUAL_NAMES[kind]}.weight": [matrix]
            for name in self.always_stacked
            for number, expert in enumerate(self.experts[name])
            for kind, matrix in expert.items()
        }
        self.update(_converted(model, usual))


def _matrices(name: str, fused: Any) -> list[dict[int, str]]:
    kinds = (GATE, UP, DOWN) if hasattr(fused, "gate_up_proj") else (UP, DOWN)
    return [{k: f"{name}.{number}.{k}" for k in kinds} for number in range(len(fused.down_proj))]


def _converted(model: Any, weights: Mapping[str, list[Any]]) -> dict[str, str]:
    """`weights` has, for each weight, the name of each of its rows, nested as the rows are."""
    names: list[str] = []

    def tags(rows: Any) -> list[Any]:
        if isinstance(rows, list):
            return [tags(row) for row in rows]
        names.append(rows)
        return [len(names) - 1.0]

    tagged = {key: torch.tensor(tags(rows), device="cpu") for key, rows in weights.items()}
    try:
        converted = revert_weight_conversion(model, tagged)
    except Exception:  # a converter needs the weight's real shape
        return {}
    return {
        names[int(tag)]: key.removesuffix(".weight")
        for key, tag in converted.items()
        if tag.numel() == 1 and key.endswith(".weight")
    }
