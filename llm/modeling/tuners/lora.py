"""Adds a new LoRA adapter, or one of its variants, to a model."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from peft import AdaLoraConfig, LoraConfig, get_peft_model
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    get_model_conversion_mapping,
)
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from llm.arguments import ModelArgument
from llm.arguments.methods import LORA_INITS
from llm.errors import InputError, first_line
from llm.modeling import structure
from llm.modeling.multimodal import tower_tensors
from llm.modeling.reward_model import is_reward_model
from llm.modeling.structure import LINEAR, leaf_name, matches_target
from llm.modeling.tuners import lora_init
from llm.modeling.tuners.freezing import chosen_layers, norm_names, whole_modules
from llm.modeling.tuners.peft_methods import add_peft_method
from llm.modeling.tuners.qlora import QuantizedLinear

# PEFT adapts an MoE's experts by plain LoRA alone.
_NOT_FOR_EXPERTS = ("lora_dropout", "use_dora", *LORA_INITS, "adalora", "peft_method")
_EXPERT_NAMES = {
    "gate_up_proj": {"experts", "gate_up_proj", "gate_proj", "up_proj", "w1", "w3"},
    "down_proj": {"experts", "down_proj", "w2"},
}


def add_lora(model: Any, args: ModelArgument, rows: Sequence[int] = ()) -> Any:
    """`rows` are the tokens whose embedding and output rows the adapter trains."""
    layers, experts = lora_targets(model, args.lora_target)
    if obstacle := experts and why_not_experts(args):
        if args.lora_target and "all" not in args.lora_target:
            raise InputError(
                f"lora_target names MoE experts, which PEFT cannot adapt under {obstacle}. Remove "
                "one of the two."
            )
        experts = []
    if numbers := chosen_layers(model, args):
        stack = structure.name_of(model, structure.decoder_layers(model, "freeze_trainable_layers"))
        chosen = tuple(f"{stack}.{number}." for number in numbers)
        layers = _within(dict(model.named_modules()), layers, chosen)
        experts = _within(structure.expert_weights(model), experts, chosen)

    alpha = args.lora_alpha or (4 if args.rslora else args.lora_rank * (1 if args.pissa else 2))
    if args.lora_init:  # it has twice the rank, at the same scale
        alpha *= math.sqrt(2) if args.rslora else 2
    settings = _trained_whole(model, args, rows) | {
        "task_type": "SEQ_CLS" if is_reward_model(model) else "CAUSAL_LM",
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": args.lora_dropout,
        "target_modules": layers,
        "fan_in_fan_out": any(isinstance(module, Conv1D) for module in model.modules()),
    }
    if args.peft_method:
        return add_peft_method(model, args, settings)
    if args.adalora:
        start = args.adalora_init_r or math.ceil(1.5 * args.lora_rank)
        config = AdaLoraConfig(
            **settings,
            init_r=start,
            target_r=args.lora_rank,
            deltaT=args.adalora_interval,
            orth_reg_weight=args.adalora_orth_reg_weight,
            total_step=1,  # the trainer sets the schedule, once it knows the run's length
        )
    else:
        config = LoraConfig(
            **settings,
            r=args.lora_rank * (2 if args.lora_init else 1),
            use_rslora=args.rslora,
            use_dora=args.use_dora,
            target_parameters=experts or None,
        )
    try:
        adapted = get_peft_model(model, config)
    except ValueError as error:
        raise InputError(
            f"PEFT cannot adapt this model's layers: {first_line(error)}. "
            "Name others in lora_target."
        ) from None
    if args.lora_init:
        lora_init.init_from_weights(adapted, args)
    return adapted


def why_not_experts(args: ModelArgument) -> str | None:
    return next((name for name in _NOT_FOR_EXPERTS if getattr(args, name)), None)


def lora_targets(model: Any, asked: list[str] | None) -> tuple[list[str], list[str]]:
    """Returns PEFT's `target_modules` and `target_parameters`. Refuses a target with no match."""
    modules = dict(model.named_modules())
    layers = [name for name, layer in modules.items() if isinstance(layer, LINEAR)]
    inside = list(_adaptable(model, structure.decoder_linears(model)))
    short = sorted({leaf_name(name) for name in inside})
    kinds = sorted({leaf_name(name) for name in structure.expert_weights(model)})
    if asked is None or "all" in asked:
        # Where other modules, such as a vision tower's, have the same names, full names are needed.
        others = modules.keys() - set(inside)
        ambiguous = any(leaf_name(name) in short for name in others)
        ends = zip(
            ("embed_tokens", "lm_head"), structure.embedding_and_head_names(model), strict=True
        )
        named = [path for name, path in ends if name in (asked or ())]
        return [*(inside if ambiguous else short), *named], [f"experts.{kind}" for kind in kinds]
    names = {kind: _EXPERT_NAMES.get(kind, {"experts", kind}) for kind in kinds}
    linear = [target for target in asked if any(matches_target(name, target) for name in layers)]
    if unknown := [t for t in asked if t not in set(linear).union(*names.values())]:
        raise InputError(
            f"lora_target: the model has no linear layer {', '.join(unknown)}. "
            f"It has {', '.join([*short, 'experts'] if kinds else short)}."
        )
    towers = {name.rpartition(".")[0] for name in tower_tensors(model)}
    if any(leaf_name(name) in linear for name in modules.keys() - set(layers)):
        # PEFT would stop at a tower's own kind of layer that has one of these names.
        linear = [n for n in _within(layers, linear, ("",)) if n not in towers]
    return linear, [f"experts.{kind}" for kind in kinds if names[kind] & set(asked)]


def _adaptable(model: Any, names: Iterable[str]) -> Iterator[str]:
    """The layers for which PEFT can make an adapter, and load it again."""
    converts = get_checkpoint_conversion_mapping(model.config.model_type) is not None
    conversions, config = get_model_conversion_mapping(model) if converts else [], LoraConfig()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    for name in names:
        # PEFT renames a saved adapter's weights as if they were the model's, and can lose some.
        key = f"{name}.lora_A.weight"
        renamed, _ = rename_source_key(key, renamings, [])
        with suppress(ValueError):  # Mamba's fused kernel would bypass an adapter on `out_proj`
            _check_lora_target_modules_mamba(config, model, leaf_name(name))
            if renamed.split(".")[-4:] == key.split(".")[-4:]:
                yield name


def _within(names: Any, targets: list[str], starts: tuple[str, ...]) -> list[str]:
    return [n for n in names if n.startswith(starts) and any(matches_target(n, t) for t in targets)]


def _trained_whole(model: Any, args: ModelArgument, rows: Sequence[int]) -> dict[str, Any]:
    """PEFT's settings for what the adapter holds in full: modules, or embedding rows."""
    targets = list(args.additional_target or ())
    if args.longlora:
        targets += ["embed_tokens", *norm_names(model)]
    if rows and getattr(model.get_output_embeddings(), "bias", None) is not None:
        targets.append("lm_head")  # PEFT's rows leave a bias out
    whole = whole_modules(model, targets)
    for name in whole:
        if any(isinstance(part, QuantizedLinear) for part in model.get_submodule(name).modules()):
            raise InputError(
                f"additional_target: {name} is quantized, so it cannot be "
                "trained in full. Leave it to LoRA."
            )
    (embedding, head), is_tied = structure.embedding_and_head_names(model), structure.is_tied(model)
    ends = [embedding] if is_tied else [embedding, head]  # PEFT ties a head's rows by itself
    if is_reward_model(model):  # PEFT itself adds the head to `modules_to_save`
        ends = [embedding]
    by_row = {end: list(rows) for end in ends if rows and end not in whole}
    if by_row and any(matches_target(head, target) for target in args.lora_target or ()):
        raise InputError(
            "New tokens train rows of the output head, so lora_target cannot name it too. Move it "
            "to additional_target."
        )
    return {
        "modules_to_save": whole or None,
        "ensure_weight_tying": is_tied and embedding in whole,
        "trainable_token_indices": by_row or None,
    }
