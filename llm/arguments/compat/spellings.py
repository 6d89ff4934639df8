"""The spellings that several tools share. Most are those of transformers' TrainingArguments."""

import math
import re
from typing import Any

from llm.arguments.compat.rules import (
    GivenKey,
    Keys,
    Meaning,
    Rule,
    always_on,
    choice,
    for_keys,
    no_effect,
    processes,
    reads_as,
    switch,
    unsupported,
)
from llm.arguments.parsing.config_files import read_config
from llm.arguments.paths import resolve_path

KEYS = {
    # transformers
    "eval_strategy": "evaluation_strategy",
    "gradient_checkpointing": "recompute",
    "stop": "stop_strings",
    # ms-swift
    "use_rslora": "rslora",
    "lora_lr_ratio": "lora_plus_scale",
    "lora_target_modules": "lora_target",
    "adalora_target_r": "lora_rank",
    "adalora_deltat": "adalora_interval",
    "galore_update_proj_gap": "galore_update_interval",
}

# PaddleNLP's model names, and Hugging Face's for the same weights.
MODELS = {
    "gpt2-en": "openai-community/gpt2",
    "gpt2-medium-en": "openai-community/gpt2-medium",
    "gpt2-large-en": "openai-community/gpt2-large",
    "gpt2-xl-en": "openai-community/gpt2-xl",
    "qwen/qwen-7b": "Qwen/Qwen-7B",
    "qwen/qwen-7b-chat": "Qwen/Qwen-7B-Chat",
    "qwen/qwen-14b": "Qwen/Qwen-14B",
    "qwen/qwen-14b-chat": "Qwen/Qwen-14B-Chat",
    "qwen/qwen-72b": "Qwen/Qwen-72B",
    "qwen/qwen-72b-chat": "Qwen/Qwen-72B-Chat",
}


def our_value(key: str, value: Any) -> Any:
    if key in ("model_name_or_path", "tokenizer_name_or_path") and isinstance(value, str):
        return value if resolve_path(value).exists() else MODELS.get(value, value)
    if key == "lora_target" and value in ("all-linear", ["all-linear"], "ALL", ["ALL"]):
        return "all"
    if key == "recompute_granularity" and value == "selective":
        return "core_attn"
    if key == "eval_tasks" and isinstance(value, list | str) and "{" not in value:
        return {"task": value}
    if key == "resume_from_checkpoint" and str(value).lower() in ("true", "false"):
        return "true" if str(value).lower() == "true" else None
    return value


def attention(given: GivenKey) -> Meaning:
    """Any tool's choice of attention kernel. We choose it, and can confirm that it is fused."""
    name = str(given.value).lower()
    if name in ("eager", "disabled", "flex_attention", "unfused", "local"):
        return "attention is chosen to suit the model"
    is_flash = name in ("fa2", "fa3", "true", "fused") or "flash" in name
    if not (is_flash or name in ("auto", "sdpa", "false")):
        raise given.fault("must be auto, sdpa, eager, or a kind of flash attention.")
    return {"use_flash_attention": True} if is_flash else {}


def model_dtype(given: GivenKey) -> Meaning:
    """The dtype that ms-swift or TRL loads a model in. In training it sets the precision."""
    if "dtype" in given.fields:
        return {"dtype": given.value}
    if given.command == "merge":
        return {"save_dtype": given.value}
    if {"bf16", "fp16"} & given.others.keys():
        return "bf16 and fp16 set the precision"
    meanings = {"bfloat16": {"bf16": True}, "float16": {"fp16": True}, "float32": {"bf16": False}}
    return choice(meanings | {"auto": {}})(given)


def stage_of(keys: Keys) -> str:
    """Our stage, from keys in any tool's spelling."""
    stage = str(keys.get("stage") or keys.get("rlhf_type") or "sft").lower()
    return "distill" if stage == "gkd" else stage


def _stage(given: GivenKey) -> Meaning:
    """`pt` in `finetune` learns every token. `sculler pretrain` is for a corpus in `input_dir`."""
    stage = stage_of({"stage": given.value})
    if stage.startswith("vl-") or stage in _MISSING_STAGES:
        raise given.fault(f"this version has no {_MISSING_STAGES.get(stage, 'image training')}.")
    if given.command == "pretrain" and not {"input_dir", "data_path"} & given.others.keys():
        raise given.fault("without input_dir, run `sculler finetune` with these arguments.")
    if stage == "pt":
        return {} if given.command == "pretrain" else {"train_on_prompt": True}
    return {} if stage == "sft" and "stage" not in given.fields else {"stage": stage}


def _global_batch_size(given: GivenKey) -> Meaning:
    """It is a key of `pretrain`. For `finetune` it becomes a number of accumulation steps."""
    if given.key in given.fields:
        return {given.key: given.value}
    if (size := given.read(int)) < 1:
        return {}
    if given.others.get("hostfile"):
        raise given.fault("with hostfile, set gradient_accumulation_steps instead.")
    per_device = given.other("micro_batch_size", int, 1 if "train_dataset" in given.others else 8)
    per_device = given.other("per_device_train_batch_size", int, per_device)
    model_ranks = math.prod(max(given.other(key, int, 1), 1) for key in _MODEL_PARALLEL_KEYS)
    unit = max(per_device * max(processes(given.others) // model_ranks, 1), 1)
    if size % unit:
        raise given.fault(f"must be a multiple of the batch size x the data ranks, {unit}.")
    return {"gradient_accumulation_steps": size // unit}


def _optim(given: GivenKey) -> Meaning:
    """transformers names GaLore as a kind of optimizer. Here it goes around any optimizer."""
    name = str(given.value).lower()
    for start, feature in _MISSING_OPTIMIZERS.items():
        if name.startswith(start):
            raise given.fault(f"this version has no {feature}. --help lists the optimizers.")
    if not name.startswith("galore_"):
        return {"optim": "adamw_torch" if name == "adamw" else given.value}
    inner = name.removeprefix("galore_").removesuffix("_layerwise")
    return {
        "optim": "adamw_torch" if inner == "adamw" else inner,
        "use_galore": True,
        "galore_optim_per_parameter": name.endswith("_layerwise"),
        "galore_scale": _optim_settings(given).get("scale", 0.25),
    }


def _optim_settings(given: GivenKey) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in given.other("optim_args", list[str], []))
    return {name.strip(): value for name, _, value in pairs}


def _optim_args(given: GivenKey) -> Meaning:
    if not str(given.others.get("optim")).startswith("galore_"):
        return {"optim_args": given.value}
    names = {"rank": "galore_rank", "update_proj_gap": "galore_update_interval"}
    settings = _optim_settings(given)
    if unknown := settings.keys() - {*names, "scale"}:
        raise given.fault(f"this version has no {min(unknown)} for GaLore. Remove it.")
    return {ours: settings[name] for name, ours in names.items() if name in settings}


def _optim_target_modules(given: GivenKey) -> Meaning:
    is_galore = str(given.others.get("optim")).startswith("galore_")
    modules = "all" if given.value in ("all-linear", ["all-linear"]) else given.value
    return {"galore_target" if is_galore else "optim_target_modules": modules}


def _warmup_steps(given: GivenKey) -> Meaning:
    """transformers 5 reads a value below 1 as a fraction."""
    return {"warmup_ratio" if 0 < given.read(float) < 1 else "warmup_steps": given.value}


def _recompute_kwargs(given: GivenKey) -> Meaning:
    settings = given.read(dict)
    if settings.keys() - {"use_reentrant"}:
        raise given.fault("only use_reentrant can be set. Remove the others.")
    return {"recompute_use_reentrant": settings["use_reentrant"]} if settings else {}


def _deepspeed(given: GivenKey) -> Meaning:
    """Only its ZeRO stage and offloading carry over."""
    if not (given.is_distributed and given.value):
        return no_effect("a single process")(given)
    if preset := re.fullmatch(r"zero([0-3])(_offload)?", str(given.value)):  # ms-swift's
        return _zero_sharding(preset[1], bool(preset[2]))
    is_file = isinstance(given.value, str) and "{" not in given.value
    config = dict(read_config(given.value)) if is_file else given.read(dict)

    def section(parent: dict[str, Any], key: str) -> dict[str, Any]:
        if not isinstance(found := parent.get(key) or {}, dict):
            raise given.fault(f"its {key} must hold keys and values.")
        return found

    zero = section(config, "zero_optimization")
    offloads = section(zero, "offload_optimizer").get("device", "none") != "none"
    own = (section(section(config, key), "params") for key in ("optimizer", "scheduler"))
    if any(value != "auto" for params in own for value in params.values()):
        raise given.fault("it has an optimizer or a schedule of its own. Use our keys for those.")
    return _zero_sharding(zero.get("stage", 0), offloads)


def _zero_sharding(stage: object, offloads: bool) -> Meaning:
    sharding = f"stage{stage} offload" if offloads else f"stage{stage}"
    return {} if str(stage) == "0" else {"sharding": sharding}


def _fsdp(given: GivenKey) -> Meaning:
    words = str(given.value).lower()
    if words in ("", "[]", "false", "no_shard"):
        return {}
    if not given.is_distributed:
        return "a single process"
    if words.endswith(".json"):  # ms-swift's file holds the options
        words = str(dict(read_config(given.value)).get("fsdp"))
    is_second = "shard_grad_op" in words or "zero2" in words
    return _zero_sharding(2 if is_second else 3, "offload" in words)


def _parallelism(given: GivenKey) -> Meaning:
    way_out = "Set sharding, tensor_parallel_degree and pipeline_parallel_degree"
    return (
        unsupported(given.key, way_out) if given.is_distributed else no_effect("a single process")
    )(given)


def _distributed_optimizer(given: GivenKey) -> Meaning:
    return {"sharding": "stage1"} if given.read(bool) and "sharding" not in given.others else {}


def _predict_with_generate(given: GivenKey) -> Meaning:
    return dict.fromkeys(("eval_with_do_generation", "save_generation_output"), given.read(bool))


def _do_sample(given: GivenKey) -> Meaning:
    """transformers samples among 50 tokens, unless it is told otherwise."""
    if not given.read(bool):
        return {"top_k": 1}
    return {} if given.others.get("top_k") is not None else {"top_k": 50}


def _sampling(given: GivenKey) -> Meaning:
    if reads_as(given.value, "group_by_length"):
        return _NO_PADDING
    return unsupported("order but a shuffled one", off="random")(given)


_MISSING_STAGES = {"ppo": "PPO"}
_MISSING_OPTIMIZERS = {
    "apollo_adamw_layerwise": "layer-wise APOLLO",
    "schedule_free": "schedule-free optimizers",
    **dict.fromkeys(("lomo", "adalomo"), "LOMO optimizer"),
}
_MODEL_PARALLEL_KEYS = (
    *("tensor_parallel_degree", "tensor_model_parallel_size"),
    *("pipeline_parallel_degree", "pipeline_model_parallel_size"),
)
_NO_PADDING = "batches have no padding"
_OWN_LOOP = "it configures transformers' own loop"

RULES: dict[str, Rule] = {
    "stage": _stage,
    "global_batch_size": _global_batch_size,
    # Megatron
    "recompute_activations": switch(recompute=True, recompute_granularity="core_attn"),
    "use_distributed_optimizer": _distributed_optimizer,
    # transformers' TrainingArguments and Seq2SeqTrainingArguments
    "warmup_steps": _warmup_steps,
    "gradient_checkpointing_kwargs": _recompute_kwargs,
    "train_sampling_strategy": _sampling,
    **for_keys("use_cpu no_cuda", switch(device="cpu")),
    "deepspeed": _deepspeed,
    "fsdp": _fsdp,
    "fsdp_*": no_effect("sharding wraps each layer by itself"),
    "parallelism_config": _parallelism,
    **for_keys("include_num_input_tokens_seen include_tokens_per_second", always_on),
    "label_smoothing_factor": unsupported("label smoothing"),
    "dataloader_drop_last": unsupported("way to drop an epoch's last rows"),
    "ignore_data_skip": unsupported("way to resume at the start of the data"),
    "auto_find_batch_size": unsupported(
        "search for a batch size", "--dry_run estimates the memory"
    ),
    "optim": _optim,
    "optim_args": _optim_args,
    "optim_target_modules": _optim_target_modules,
    "attn_implementation": attention,
    "predict_with_generate": _predict_with_generate,
    "do_sample": _do_sample,
    **for_keys("num_beams generation_num_beams", unsupported("beam search", off=1)),
    "hub_revision": unsupported("upload to a branch", off="main"),
    "average_tokens_across_devices": no_effect("the loss is the mean over all devices", off=True),
    "save_only_model": no_effect("a checkpoint holds all that a resume needs"),
    "save_safetensors": no_effect("weights are always safetensors", off=True),
    "hub_strategy": no_effect("only the result is uploaded", off="end"),
    "hub_always_push": no_effect("only the result is uploaded"),
    "eval_delay": no_effect("every evaluation is run"),
    "local_rank": no_effect("torchrun sets up the processes", off=-1),
    "ddp_*": no_effect("torchrun sets up the processes"),
    "dataloader_*": no_effect("examples are tokenized before training"),
    **for_keys("group_by_length sortish_sampler length_column_name", no_effect(_NO_PADDING)),
    **for_keys("bf16_full_eval fp16_full_eval", no_effect("evaluation has training's precision")),
    **for_keys(
        "tf32 full_determinism torch_compile*", no_effect("torch's own settings are left alone")
    ),
    **for_keys(
        "use_liger_kernel liger_kernel_config", no_effect("the fast path has its own kernels")
    ),
    **for_keys("project trackio_*", no_effect("logs go to report_to")),
    "generation_*": no_effect("max_new_tokens and the sampling keys say how to generate"),
    "use_cache": no_effect("generation always has a cache, and training never", off=True),
    **for_keys(
        "log_level log_level_replica log_on_each_node logging_nan_inf_filter", no_effect(_OWN_LOOP)
    ),
    **for_keys(
        "debug skip_memory_metrics torch_empty_cache_steps accelerator_config", no_effect(_OWN_LOOP)
    ),
    **for_keys("remove_unused_columns label_names prediction_loss_only", no_effect(_OWN_LOOP)),
    **for_keys(
        "batch_eval_metrics include_for_metrics eval_do_concat_batches", no_effect(_OWN_LOOP)
    ),
    **for_keys(
        "eval_use_gather_object save_on_each_node enable_jit_checkpoint", no_effect(_OWN_LOOP)
    ),
    "restore_callback_states_from_checkpoint": no_effect(_OWN_LOOP),
}
