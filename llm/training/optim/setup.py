"""Adapts the optimizer that transformers builds to LoRA+, GaLore, Muon and APOLLO."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from llm.arguments import ModelArgument, TrainingArguments
from llm.arguments.optimizers import MATRIX_OPTIMIZERS, read_optim_args
from llm.errors import InputError
from llm.modeling import structure
from llm.modeling.hub.hub_kernels import refusing_downloads
from llm.training.optim.galore import GaLore
from llm.training.optim.muon import MUON_GROUP, MuonWithAdamW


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
        for group in split_off(optimizer, lora_b):
            group["lr"] *= model_args.lora_plus_scale
    settings = read_optim_args(args.optim, args.optim_args)
    if args.optim in MATRIX_OPTIMIZERS:
        return _with_matrix_optimizer(optimizer, hidden_matrices(model, args), args, settings)
    for group in optimizer.param_groups:
        group.update(settings)
    if args.use_galore:
        split_off(optimizer, set(weights := galore_weights(model, args)))
        return GaLore(optimizer, weights, args)
    return optimizer


def _with_matrix_optimizer(
    adamw: Any, matrices: Collection[Tensor], args: TrainingArguments, settings: dict[str, Any]
) -> Any:
    """Muon or APOLLO for the matrices, in AdamW's parameter groups and with its settings."""
    cls: type = MuonWithAdamW
    defaults: dict[str, Any] = MUON_GROUP
    if args.optim == "apollo_adamw":
        with refusing_downloads():  # the package imports bitsandbytes
            from llm.training.optim import apollo
        cls, defaults = apollo.Apollo, apollo.APOLLO_GROUP
    for group in split_off(adamw, matrices):
        group.update(defaults | settings)
    return cls(adamw.param_groups)


def hidden_matrices(model: Any, args: TrainingArguments) -> set[Tensor]:
    """The trained 2-D weights in `optim_target_modules`, except the embeddings and the head."""
    core, targets = structure.unwrap_peft(model), args.optim_target_modules or ["all"]
    ends = [core.get_submodule(name) for name in structure.embedding_and_head_names(core)]
    ends += [module for module in core.modules() if isinstance(module, nn.Embedding)]
    matrices = {
        weight
        for name, weight in core.named_parameters()
        if weight.requires_grad and weight.ndim == 2
        if targets == ["all"] or any(target in name for target in targets)
    }
    if matrices := matrices - {weight for end in ends for weight in end.parameters()}:
        return matrices
    raise InputError(
        f"optim = {args.optim} finds no trained matrix in optim_target_modules = {targets}. Change "
        "that, or use AdamW."
    )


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


def split_off(optimizer: Any, weights: Collection[Tensor]) -> list[dict[str, Any]]:
    """Moves these weights to new groups with the same settings, and returns those."""
    count = len(optimizer.param_groups)
    for group in optimizer.param_groups[:count]:
        if moved := [weight for weight in group["params"] if weight in weights]:
            group["params"] = [weight for weight in group["params"] if weight not in weights]
            optimizer.add_param_group(group | {"params": moved})
    return optimizer.param_groups[count:]
