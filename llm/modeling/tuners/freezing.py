"""Chooses the layers and modules that a run trains, where it does not train all."""

from collections.abc import Sequence
from typing import Any

from llm.arguments import ModelArgument
from llm.errors import InputError
from llm.modeling.structure import (
    decoder_layers,
    embedding_and_head_names,
    is_inside_module,
    is_tied,
    leaf_name,
    matches_target,
)


def chosen_layers(model: Any, args: ModelArgument) -> list[int] | None:
    """The layers that `freeze_trainable_layers` names, or None for all."""
    if not (count := args.freeze_trainable_layers):
        return None
    total = len(decoder_layers(model, "freeze_trainable_layers"))
    if abs(count) > total or (args.use_llama_pro and total % count):
        rule = "must divide" if abs(count) <= total else "must be within"
        raise InputError(f"freeze_trainable_layers = {count}: {rule} the model's {total} layers.")
    if args.use_llama_pro:
        return list(range(total // count - 1, total, total // count))
    return list(range(total - count, total) if count > 0 else range(-count))


def whole_modules(model: Any, targets: Sequence[str]) -> list[str]:
    """The full names of the modules in `additional_target`. Tied ones come together.

    `embed_tokens` and `lm_head` mean the embedding and the output head, in any family.
    """
    ends = embedding_and_head_names(model)
    aliases = dict(zip(("embed_tokens", "lm_head"), ends, strict=True))
    names = [name for name, module in model.named_modules() if name and list(module.parameters())]
    found: list[str] = []
    for target in targets:
        matches = [name for name in names if matches_target(name, aliases.get(target, target))]
        if not matches:
            leaves = sorted({leaf_name(name) for name in names if not leaf_name(name).isdigit()})
            raise InputError(
                f"additional_target: the model has no module {target}. It has {', '.join(leaves)}."
            )
        found += matches
    if is_tied(model) and set(ends) & set(found):
        found += ends
    return list(dict.fromkeys(found))


def norm_names(model: Any) -> list[str]:
    inside = set(model.get_decoder().modules())
    return [
        n for n, m in model.named_modules() if m in inside and type(m).__name__.endswith("Norm")
    ]


def train_only(model: Any, numbers: Sequence[int], args: ModelArgument, rows: bool) -> None:
    """Trains only these layers, `additional_target` and, with `rows`, the embedding and head."""
    layers = decoder_layers(model, "freeze_trainable_layers")
    weights = [pair for number in numbers for pair in layers[number].named_parameters()]
    model.requires_grad_(False)
    for part in args.freeze_trainable_modules or ["all"]:
        matches = [
            weight for name, weight in weights if part == "all" or is_inside_module(name, part)
        ]
        if not matches:
            parts = ", ".join(sorted({name.partition(".")[0] for name, _ in weights}))
            raise InputError(f"freeze_trainable_modules: a layer has no {part}. It has {parts}.")
        for weight in matches:
            weight.requires_grad_(True)
    targets = [*(args.additional_target or ()), *(("embed_tokens", "lm_head") if rows else ())]
    for name in whole_modules(model, targets):
        model.get_submodule(name).requires_grad_(True)
