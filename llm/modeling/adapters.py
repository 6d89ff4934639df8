"""Adds a LoRA adapter to a model, new or saved."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from peft import (
    LoraConfig,
    PeftConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
)
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors import safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llm.arguments import ModelArgument
from llm.arguments.paths import source_of
from llm.errors import InputError, first_line

_ROUTERS = {"gate", "router", "shared_expert_gate"}


def add_lora(model: Any, args: ModelArgument) -> Any:
    if args.lora_path:
        return _load(model, args.lora_path)
    alpha = args.lora_alpha or 2 * args.lora_rank
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=args.lora_rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        lora_dropout=args.lora_dropout,
        target_modules=lora_targets(model, args.lora_target),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    adapted = get_peft_model(model, config)
    adapted.saves_embeddings = False
    return adapted


def adapter_state(model: Any) -> dict[str, Tensor]:
    """What a saved adapter holds."""
    return get_peft_model_state_dict(model, save_embedding_layers=saves_embeddings(model))


def saves_embeddings(model: Any) -> bool | str:
    """We know it for the adapters that we build. For a user's, PEFT asks the hub at each save."""
    return getattr(model, "saves_embeddings", "auto")


def check_adapter(model: Any) -> None:
    """Refuses a user's PEFT model that we could not train, or not save whole."""
    if model.active_peft_config.is_prompt_learning:
        raise InputError("This version cannot train prompt or prefix adapters. Use LoRA.")
    if list(model.peft_config) != ["default"]:
        raise InputError('The model must have one adapter, under PEFT\'s own name "default".')
    saved = {tensor.data_ptr() for tensor in adapter_state(model).values()}
    for name, weight in model.named_parameters():
        # PEFT may save a copy of its own weights, so only the base's can be told this way.
        if weight.requires_grad and ".default" not in name and weight.data_ptr() not in saved:
            raise InputError(
                f"{name} is trainable, but PEFT would not save it with the adapter. Freeze it, "
                "or name its module in modules_to_save."
            )


def lora_targets(model: Any, asked: list[str] | None) -> list[str]:
    """The names to give PEFT. Each asked name must match a layer, which PEFT does not check."""
    kinds = (nn.Linear, Conv1D)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}
    decoder = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    inside = [name for name in layers if layers[name] in decoder and _last(name) not in _ROUTERS]
    short = sorted({_last(name) for name in inside})
    if asked in (None, ["all"]):
        # Where a vision tower has layers of the same names, only full names tell them apart.
        ambiguous = any(_last(name) in short for name in layers.keys() - set(inside))
        return inside if ambiguous else short
    if unknown := [target for target in asked or () if not _matches(target, layers)]:
        raise InputError(
            f"lora_target: the model has no linear layer {', '.join(unknown)}. "
            f"It has {', '.join(short)}."
        )
    return list(asked or ())


def add_skeleton(model: Any, name: str) -> Any:
    """Gives a model on `meta` a saved adapter's shape, and refuses one that does not fit."""
    config, file = _load_config(name), Path(source_of(name), SAFETENSORS_WEIGHTS_NAME)
    config.inference_mode, config.init_lora_weights = False, False
    config.base_model_name_or_path = None
    try:
        adapted = get_peft_model(model, config)
        if not file.is_file():
            return adapted
        with safe_open(file, "pt") as saved:
            shapes = {key: saved.get_slice(key).get_shape() for key in saved.keys()}  # noqa: SIM118
    except Exception as error:  # safetensors and PEFT share no base class
        raise _unfit(name, first_line(error)) from None
    expected = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if any(list(expected[key].shape) != shapes[key] for key in expected.keys() & shapes):
        raise _unfit(name, "its shapes are not the model's")
    return adapted


def _unfit(name: str, cause: str) -> InputError:
    return InputError(
        f"Cannot load lora_path = {name!r}: {cause}. Give a PEFT LoRA adapter that was trained on "
        "this model."
    )


def _load_config(name: str) -> Any:
    try:
        config = PeftConfig.from_pretrained(source_of(name))
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"Cannot load lora_path = {name!r}: {first_line(error)}. Give a PEFT adapter's folder."
        ) from None
    if config.peft_type != "LORA":
        raise InputError(f"lora_path = {name!r} is a {config.peft_type.value} adapter, not LoRA.")
    return config


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _matches(target: str, names: Collection[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for name in names)


def _load(model: Any, name: str) -> Any:
    path, config = source_of(name), _load_config(name)
    try:
        adapted = PeftModel.from_pretrained(model, path, is_trainable=True, config=config)
        saved = load_peft_weights(path, device="cpu").keys()
    except Exception as error:  # the hub, safetensors and PEFT share no base class
        cause = "its shapes are not the model's" if "size mismatch" in str(error) else None
        raise _unfit(name, cause or first_line(error)) from None
    # PEFT only warns about weights that it cannot place, and leaves the adapter untrained.
    expected = get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
    if stray := sorted((expected - saved) | {key for key in saved - expected if "lora_" in key}):
        raise InputError(
            f"lora_path = {name!r} does not fit this model: {len(stray)} weights are missing or "
            f"have no place, such as {stray[0]}. Use the model that it was trained on."
        )
    adapted.saves_embeddings = bool(saved - expected)
    adapted.active_peft_config.base_model_name_or_path = model.name_or_path
    return adapted
