"""Describes a run's tuning method, for its record and for the check before a resume."""

from typing import Any

from llm.arguments import ModelArgument, TrainingArguments
from llm.arguments.methods import BADAM_FIELDS, LORA_GA_FIELDS
from llm.arguments.training import GALORE_FIELDS
from llm.modeling.loading.builder import origin_of
from llm.modeling.tuners import lora_init
from llm.modeling.tuners.prefix_tuning import prefix_length
from llm.modeling.tuners.qlora import count_parameters

# Switches that affect the result but are in no model or adapter config, each with its settings.
_SWITCHES = {
    "neftune": ("neftune_noise_alpha",),
    "shift_attn": ("model_max_length",),
    "pissa": ("pissa_iter",),
    "olora": (),
    "lora_ga": LORA_GA_FIELDS,
    "lisa_activated_layers": ("lisa_step_interval",),
    "use_badam": BADAM_FIELDS,
    "adalora": ("adalora_tinit", "adalora_tfinal"),
    "lora_plus_scale": (),
    "llamapro_num_new_blocks": (),
}


def method_settings(model: Any, training: TrainingArguments) -> dict[str, Any]:
    origin = origin_of(model)
    args, packing = origin.args or ModelArgument(), origin.changes.packing
    settings: dict[str, Any] = {"weight_quantize_algo": None, "use_galore": training.use_galore}
    settings["do_qat"] = origin.simulated
    settings |= vars(packing) if packing else {}
    settings |= {name: getattr(training, name) for name in GALORE_FIELDS if training.use_galore}
    for switch, details in _SWITCHES.items():
        names = (switch, *details) if getattr(args, switch) else (switch,)
        settings |= {name: getattr(args, name) for name in names}
    return settings


def count_trained(model: Any) -> int:
    args = origin_of(model).args
    held = lora_init.frozen_halves(model) if args and args.lora_init else ()
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return trained - sum(weight[half].numel() for weight, half in held)


def describe_model(model: Any, training: TrainingArguments) -> dict[str, Any]:
    args, config = origin_of(model).args, getattr(model, "active_peft_config", None)
    total, trained = count_parameters(model), count_trained(model)
    if config:
        method = config.peft_type.value.lower()
    elif args and args.llamapro_num_new_blocks:
        method = "llamapro"
    else:
        method = "freeze" if args and args.freeze_trainable_layers else "full"
    return {
        "name": model.name_or_path,
        "type": model.config.model_type,
        "method": method,
        "quantization": (scheme := origin_of(model).scheme) and scheme.summary(),
        "adapter": _adapter(model, config) if config else None,
        "settings": method_settings(model, training),
        "parameters": total,
        "trainable_parameters": trained,
        "trainable_percent": 100 * trained / total,
    }


def _adapter(model: Any, config: Any) -> dict[str, Any] | None:
    if length := prefix_length(model):
        return {"prefix_tokens": length}
    if config.peft_type not in ("LORA", "ADALORA"):
        return None
    targets = config.target_modules
    return {
        "rank": getattr(config, "target_r", config.r),
        "alpha": config.lora_alpha,
        "dropout": config.lora_dropout,
        "targets": targets if isinstance(targets, str) else sorted(targets or ()),
        "experts": sorted(config.target_parameters or ()),
        "rslora": config.use_rslora,
        "dora": config.use_dora,
    }
