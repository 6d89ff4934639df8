"""LLaMA-Factory's v1 format. A block's keys are read as `peft_config.r`, as on its command line."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from llm.arguments.compat import spellings
from llm.arguments.compat.llamafactory import keys
from llm.arguments.compat.rules import (
    Config,
    GivenKey,
    Meaning,
    Rule,
    Tool,
    always_on,
    choice,
    for_keys,
    no_effect,
    read_or,
    renamed,
    renamed_keys,
    unsupported,
    unsupported_parallelism,
)
from llm.arguments.parsing.config_files import read_config
from llm.errors import InputError

_BLOCKS = (
    *("peft_config", "quant_config", "dist_config", "optim_config"),
    *("lr_scheduler_config", "kernel_config", "init_config"),
)
_SIGNS = {*_BLOCKS, "train_dataset", "model_class"}
_DATASET_KEYS = {"path", "source", "converter", "size", "weight", "split"}


def _recognizes(config: Collection[str], flags: Collection[str], command: str | None) -> bool:
    return any(key.partition(".")[0] in _SIGNS for key in config)


def _flatten(config: dict[str, Any], flags: dict[str, Any]) -> Mapping[str, str]:
    for given in (config, flags):
        for block in _BLOCKS:
            if (value := given.pop(block, None)) is None:
                continue
            if (settings := read_or(value, dict)) is None:
                raise InputError(f"{block} must hold keys and values, starting with its name.")
            given |= {f"{block}.{key}": setting for key, setting in settings.items()}
    return {}


def _datasets(name: str) -> Rule:
    """A path, a hub name, or a YAML file that lists datasets."""

    def rule(given: GivenKey) -> Meaning:
        if not given.read(str).endswith(".yaml"):
            return {name: given.value}
        names = []
        for label, entry in read_config(given.value):
            if not isinstance(entry, dict) or "path" not in entry:
                raise given.fault(f"its entry {label!r:.40} needs a path.")
            unread = entry.keys() - _DATASET_KEYS
            if read_or(entry.get("weight"), float, 1) != 1:
                unread.add("weight")
            if entry.get("split", "train") != "train":
                unread.add("split")
            if unread:
                raise given.fault(
                    f"this version does not read {min(unread)} in the entry {label!r:.40}. List "
                    "the data in dataset, and see dataset_weights and lazy."
                )
            names.append(f"{entry['path']}#{entry['size']}" if entry.get("size") else entry["path"])
        return {name: names}

    return rule


def _as_in_v0(key: str) -> Rule:
    """A block's key that means what this key of the earlier format means."""

    def rule(given: GivenKey) -> Meaning:
        others = {name.rpartition(".")[2]: value for name, value in given.others.items()}
        others["finetuning_type"] = given.others.get("peft_config.name")
        return keys.RULES[key](dataclasses.replace(given, others=others))

    return rule


def _backend(given: GivenKey) -> Meaning:
    if not given.is_distributed:
        return "a single process"
    fsdp: Meaning = {"sharding": "stage3"}
    return choice({"fsdp2": fsdp, "fsdpturbo": fsdp, "deepspeed": {}})(given)


def _betas(given: GivenKey) -> Meaning:
    if len(betas := given.read(list[float])) != 2:
        raise given.fault("must be two numbers.")
    return {"adam_beta1": betas[0], "adam_beta2": betas[1]}


def _muon_setting(given: GivenKey) -> Meaning:
    names = ("momentum", "nesterov", "ns_steps")
    settings = {name: given.others.get(f"optim_config.{name}") for name in names}
    return {"optim_args": ",".join(f"{k}={v}" for k, v in settings.items() if v is not None)}


def _save_epochs(given: GivenKey) -> Meaning:
    if given.read(float) != 1:
        raise given.fault("this version saves after every epoch, or by save_steps. Use one.")
    return {"save_strategy": "epoch"}


def _resume(given: GivenKey) -> Meaning:
    """A run resumes from its own folder anyway."""
    return {} if given.value == "auto" else {"resume_from_checkpoint": given.value}


_TOKEN_BUDGET: Meaning = {"zero_padding": True}
_PEFT = {
    "name": _as_in_v0("finetuning_type"),
    **renamed_keys(
        r="lora_rank",
        lora_alpha="lora_alpha",
        lora_dropout="lora_dropout",
        target_modules="lora_target",
        use_rslora="rslora",
        use_dora="use_dora",
        modules_to_save="additional_target",
        freeze_trainable_layers="freeze_trainable_layers",
        freeze_trainable_modules="freeze_trainable_modules",
    ),
    "cast_trainable_params_to_fp32": lambda given: {} if given.read(bool) else {"pure_bf16": True},
    **{key: _as_in_v0(key) for key in ("adapter_name_or_path", "freeze_extra_modules")},
    **{key: _as_in_v0(key) for key in keys.RULES if key.startswith(("export_", "infer_dtype"))},
}
_RULES: dict[str, Rule] = {
    **renamed_keys(
        model="model_name_or_path",
        micro_batch_size="per_device_train_batch_size",
        enable_activation_checkpointing="recompute",
        mp_shard_size="sharding_parallel_degree",
    ),
    "train_dataset": _datasets("dataset"),
    "eval_dataset": _datasets("eval_dataset"),
    "model_class": choice({"llm": {}}, {"cls": "classification", "other": "other model classes"}),
    "custom_chat_template": unsupported("inline template", "Save it, and set chat_template"),
    "batching_strategy": choice(
        {"normal": {}, "padding_free": {}}
        | {"dynamic_batching": _TOKEN_BUDGET, "dynamic_padding_free": _TOKEN_BUDGET}
    ),
    "save_epochs": _save_epochs,
    "resume_from_checkpoint": _resume,
    "save_ckpt_as_hf": always_on,
    "sample_backend": no_effect("Sculler generates itself", off="hf"),
    "batching_workers": no_effect("examples are tokenized before training"),
    "dist_timeout": renamed("ddp_timeout"),
    "cp_size": unsupported_parallelism("context parallelism"),
    **for_keys(
        "cp_mode dp_size mp_replicate_size",
        no_effect("torchrun sets up the processes"),
    ),
    **{f"peft_config.{key}": rule for key, rule in _PEFT.items()},
    "quant_config.name": choice({"bnb": {}, "auto": {}}),
    "quant_config.quantization_bit": _as_in_v0("quantization_bit"),
    "quant_config.quantization_type": _as_in_v0("quantization_type"),
    "quant_config.double_quantization": renamed("weight_double_quant"),
    "quant_config.compute_dtype": no_effect("bf16 sets the precision"),
    "dist_config.name": _backend,
    "dist_config.config_file": spellings.RULES["deepspeed"],
    "dist_config.ep_size": unsupported_parallelism("expert parallelism"),
    "dist_config.dcp_path": unsupported("loading of DCP checkpoints", "Convert it to a model"),
    "dist_config.*": no_effect("sharding has its own settings"),
    "optim_config.name": choice({"muon": {"optim": "muon"}}),
    "optim_config.wd": renamed("weight_decay"),
    "optim_config.adamw_eps": renamed("adam_epsilon"),
    "optim_config.adamw_betas": _betas,
    "optim_config.lr": no_effect("learning_rate overrides it"),
    **for_keys("optim_config.momentum optim_config.nesterov optim_config.ns_steps", _muon_setting),
    "lr_scheduler_config.*": unsupported("scheduler plugins", "Set lr_scheduler_type"),
    "kernel_config.*": no_effect("the fast path has its own kernels", off="auto"),
    "init_config.*": no_effect("each rank loads only the weights that it needs"),
}


def _defaults(config: Config) -> Iterator[tuple[str, Any]]:
    ours = config.ours
    if config.command != "finetune":
        yield "max_shard_size", 5.0
        return
    yield from {"do_train": True, "recompute": True, "per_device_train_batch_size": 1}.items()
    yield from {"learning_rate": 1e-4, "lr_scheduler_type": "constant"}.items()
    yield from {"max_length": 2048, "logging_steps": 1.0}.items()
    if not ours.get("fp16"):
        yield "bf16", True
    if ours.get("optim") == "muon":
        yield from {"weight_decay": 0.1, "adam_beta2": 0.95}.items()
    yield "weight_decay", 0.01  # that of torch's AdamW
    if ours.get("max_steps", -1) < 0:
        yield "num_train_epochs", 3.0
    if "save_steps" not in ours:
        yield "save_strategy", "no"
    if ours.get("weight_quantize_algo") in ("nf4", "fp4"):
        yield "weight_double_quant", True
    if config.typed.get("peft_config.name") == "freeze":
        yield "freeze_trainable_layers", 2
    elif ours.get("lora") and not ours.get("lora_path"):
        yield from {"lora_alpha": 16.0, "lora_dropout": 0.05}.items()


TOOL = Tool(
    "LLaMA-Factory v1",
    _recognizes,
    _RULES,
    _defaults,
    _flatten,
    differences={
        "dataset": "A conversation is one example, and not one for each of its replies.",
        "max_length": "A long conversation loses its oldest turns before it is skipped.",
        "weight_decay": "Biases and norms get no weight decay.",
        "zero_padding": "Dynamic batching becomes packing, with the same budget of tokens.",
    },
)
