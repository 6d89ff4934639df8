"""Adapts the optimizer that transformers builds to LoRA+ and GaLore."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from llm.arguments import ModelArgument, TrainingArguments
from llm.errors import InputError
from llm.modeling import structure
from llm.training.optim.galore import GaLore


def adapt_optimizer(
    optimizer: Any, model: Any, model_args: ModelArgument | None, args: TrainingArguments
) -> Any:
    if model_args and model_args.is_non_default("lora_plus_scale"):
        names = ("lora_B", "lora_embedding_B")
        lora_b = {
            p
            for n, p in model.named_parameters()
            if any(structure.is_inside_module(n, b) for b in names)
        }
        for group in _split_off(optimizer, lora_b):
            group["lr"] *= model_args.lora_plus_scale
    if args.use_galore:
        _split_off(optimizer, set(weights := galore_weights(model, args)))
        return GaLore(optimizer, weights, args)
    return optimizer


def galore_weights(model: Any, args: TrainingArguments) -> list[Tensor]:
    """The trained matrices that GaLore covers. One no wider than the rank would gain nothing."""
    core = structure.unwrap_peft(model)
    weights = {name: layer.weight for name, layer in structure.decoder_linears(core).items()}
    weights |= structure.expert_weights(core)
    if (targets := args.galore_target) and targets != ["all"]:
        if unknown := [target for target in targets if not any(target in n for n in weights)]:
            raise InputError(
                f"galore_target: no layer's name contains {unknown[0]}. "
                f"The first is {min(weights)}."
            )
        weights = {n: w for n, w in weights.items() if any(target in n for target in targets)}
    if args.galore_with_embedding:
        weights |= {
            name: core.get_submodule(name).weight
            for name in structure.embedding_and_head_names(core)
        }
    trained = [weight for weight in dict.fromkeys(weights.values()) if weight.requires_grad]
    if wide := [weight for weight in trained if min(weight.shape[-2:]) > args.galore_rank]:
        return wide
    widest = max((min(weight.shape[-2:]) for weight in trained), default=0)
    raise InputError(
        f"galore_rank = {args.galore_rank} would save nothing: the trained layers that it covers "
        f"have a rank of at most {widest}. Lower it, or remove use_galore."
    )


def _split_off(optimizer: Any, weights: Collection[Tensor]) -> list[dict[str, Any]]:
    """Moves these weights to new groups with the same settings, and returns those."""
    count = len(optimizer.param_groups)
    for group in optimizer.param_groups[:count]:
        if moved := [weight for weight in group["params"] if weight in weights]:
            group["params"] = [weight for weight in group["params"] if weight not in weights]
            optimizer.add_param_group(group | {"params": moved})
    return optimizer.param_groups[count:]
