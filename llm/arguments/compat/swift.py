"""ms-swift: the flags of `swift sft`, `swift pt` and `swift export`, and its defaults."""

import importlib.util
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from llm.arguments.compat import post_training, spellings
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
    processes,
    read_by,
    read_or,
    reads_as,
    renamed,
    renamed_keys,
    switch,
    unsupported,
    unsupported_parallelism,
)
from llm.arguments.parsing.config_files import read_text
from llm.arguments.scheduler import current_task
from llm.errors import InputError

_SURE_SIGNS = {"tuner_type", "train_type", "rlhf_type", "merge_lora"}
_SIGNS = {"model", "adapters"}
_OUR_SIGNS = {"model_name_or_path", "dataset_name_or_path"}
# Without gradient_accumulation_steps, a step has at least this many examples.
_GLOBAL_BATCH = 16
_COLUMNS = {"query": "prompt", "response": "response", "messages": "messages"}
_COLUMNS |= {part: part for part in ("system", "history", "tools", "text")}
_CALIBRATED = ("gptq", "gptq_v2", "awq")
_PEFT_KEYS = {
    "boft": ("boft_block_size", "boft_block_num", "boft_n_butterfly_factor", "boft_dropout"),
    "vera": ("vera_rank", "vera_projection_prng_key", "vera_dropout", "vera_d_initial"),
    "fourierft": ("fourier_n_frequency", "fourier_scaling"),
}
_PEFT_NAMES = {"vera_rank": "r", "vera_projection_prng_key": "projection_prng_key"}
_PEFT_NAMES |= {"vera_d_initial": "d_initial"}
_PEFT_NAMES |= {"fourier_n_frequency": "n_frequency", "fourier_scaling": "scaling"}
_PEFT_DEFAULTS = {"fourierft": {"n_frequency": 2000, "scaling": 300.0}}
_PLUGINS = unsupported("ms-swift plugins", "Give the data as files, or use SFTTrainer in Python")
_MODELSCOPE = "ModelScope client"


def _recognizes(config: Collection[str], flags: Collection[str], command: str | None) -> bool:
    if not _SURE_SIGNS.isdisjoint(config):
        return True
    return not _SIGNS.isdisjoint(config) and _OUR_SIGNS.isdisjoint(config)


def _prepare(config: dict[str, Any], flags: dict[str, Any]) -> Mapping[str, str]:
    """`swift sft` reads its number of processes from the environment."""
    is_chosen = {"nproc_per_node", "hostfile", "world_size"} & {*config, *flags}
    exports = config.get("quant_method") in _CALIBRATED or "to_cached_dataset" in config
    trains = {"dataset", "cached_dataset"} & {*config} and not exports
    if not current_task().may_start_ranks or is_chosen or not trains:
        return {}
    if read_or(os.environ.get("NNODES"), int, 1) > 1:
        raise InputError("NNODES is not read. For several nodes, set hostfile or use torchrun.")
    if count := os.environ.get("NPROC_PER_NODE"):
        config["nproc_per_node"] = count
    return {}


def _one_adapter(given: GivenKey) -> Meaning:
    paths = given.read(list[str])
    if len(paths) > 1:
        raise given.fault("a run takes one adapter. Merge the others in with `sculler merge`.")
    return {"lora_path": paths[0]} if paths else {}


def _dataset(given: GivenKey) -> Meaning:
    """`owner/name:subset` picks a configuration of a hub dataset."""
    names = given.read(list[str])
    subsets = [re.fullmatch(r"([\w.-]+/[\w.-]+):([\w.-]+)(#\d+)?", name) for name in names]
    if not (found := next(filter(None, subsets), None)):
        return {"dataset": names}
    if len(names) > 1:
        raise given.fault("with several datasets, name each subset in a dataset_info.json.")
    return {"dataset": [found[1] + (found[3] or "")], "task_name": found[2]}


def _cached(ours: str, uncached: str) -> Rule:
    """A folder that `swift export` or `sculler tokenize` wrote is read like any other data set."""

    def rule(given: GivenKey) -> Meaning:
        if given.others.get(uncached):
            raise given.fault(f"list these folders in {uncached}, with the other data sets.")
        return {ours: given.read(list[str])}

    return rule


def _for_command(command: str, **ours: Any) -> Rule:
    """A switch of `swift export` that one of our commands carries out."""

    def rule(given: GivenKey) -> Meaning:
        if given.read(bool) and given.command != command:
            raise given.fault(f"run `sculler {command}` with these arguments.")
        return ours if given.read(bool) else {}

    return rule


def _target_modules(given: GivenKey) -> Meaning:
    names = given.read(list[str])
    return {"lora_target": ["all" if name == "all-linear" else name for name in names]}


def _loss_type(given: GivenKey) -> Meaning:
    """In `swift sft` it names a plugin. These two are cross-entropy on the `loss_scale` tokens."""
    if {"rlhf_type", "stage"} & given.others.keys():
        return {"loss_type": given.value}
    return {} if given.value in ("cross_entropy", "loss_scale") else _PLUGINS(given)


def _init_weights(given: GivenKey) -> Meaning:
    start, _, rounds = str(given.value).lower().partition("_niter_")
    if start == "pissa":
        return {"pissa": True, "pissa_iter": rounds or 0}
    if start in ("olora", "lora-ga"):
        return {start.replace("-", "_"): True}
    way_out = "Use true, pissa, olora or lora-ga"
    return unsupported(f"{start} initialization of LoRA", way_out, off=True)(given)


def _lora_ga_samples(given: GivenKey) -> Meaning:
    given.read(int)
    sizes = (given.other(key, int, 2) for key in ("lora_ga_batch_size", "lora_ga_iters"))
    return {"lora_ga_samples": math.prod(sizes)}


def _peft_setting(given: GivenKey) -> Meaning:
    """All keys of one PEFT method become one `peft_kwargs`."""
    method = _tuner(given.others)
    if given.key not in _PEFT_KEYS.get(method, ()):
        return f"tuner_type is {method}"
    keys = (key for key in _PEFT_KEYS[method] if given.others.get(key) is not None)
    settings = {_PEFT_NAMES.get(key, key): given.others[key] for key in keys}
    return {"peft_kwargs": _PEFT_DEFAULTS.get(method, {}) | settings}


def _tuner(keys: Mapping[str, Any]) -> str:
    return str(keys.get("tuner_type") or keys.get("train_type") or "lora").lower()


def _system(given: GivenKey) -> Meaning:
    text = given.read(str)
    return {
        "default_system": read_text(text) if text.endswith(".txt") else text.replace("\\n", "\n")
    }


def _new_special_tokens(given: GivenKey) -> Meaning:
    tokens: list[str] = []
    for item in given.read(list[str]):
        tokens += read_text(item).split() if item.endswith(".txt") else [item]
    return {"new_special_tokens": tokens}


def _columns(given: GivenKey) -> Meaning:
    """ms-swift maps a column to its standard name, and we map a part of a row to its column."""
    mapping = given.read(dict)
    if unknown := [name for name in mapping.values() if str(name) not in _COLUMNS]:
        raise given.fault(f"{unknown[0]!r:.40} is not read here. Map to {', '.join(_COLUMNS)}.")
    columns = {_COLUMNS[name]: column for column, name in mapping.items()}
    if columns.keys() & {"prompt", "response"}:
        columns = {"prompt": "query", "response": "response"} | columns
    return {"columns": columns}


def _loss_scale(given: GivenKey) -> Meaning:
    meanings: dict[str, dict[str, Any]] = {
        "default": {},
        "last_round": {"mask_history": True},
        "all": {"train_on_prompt": True},
        "ignore_empty_think": {"ignore_empty_think": True},
    }
    ours: dict[str, Any] = {}
    for part in given.read(str).split("+"):
        if part not in meanings:
            raise given.fault(
                f"this version has no per-token loss weights. It has: {', '.join(meanings)}."
            )
        ours |= meanings[part]
    return ours


def _self_cognition(given: GivenKey) -> Meaning:
    if "self-cognition" not in str(given.others.get("dataset")):
        return "the self-cognition dataset is not used"
    raise given.fault(
        "this version has no substitution of names in the self-cognition dataset. Save that data "
        "with your names in it, and give the file."
    )


def _on_hugging_face(rule: Rule) -> Rule:
    """Without `use_hf`, ms-swift's hub is ModelScope, whose token must not go to Hugging Face."""
    refused = unsupported(_MODELSCOPE, "Set use_hf to use Hugging Face's hub")
    return lambda given: (rule if given.other("use_hf", bool) else refused)(given)


def _evalscope(given: GivenKey) -> Meaning:
    if not given.read(bool):
        return {}
    tasks: dict[str, Any] = {"task": given.other("eval_dataset", list[str], [])}
    if limit := given.other("eval_limit", int):
        tasks["limit"] = limit
    settings = list(given.other("eval_dataset_args", dict, {}).values())
    is_plain = all(isinstance(each, dict) and set(each) <= {"few_shot_num"} for each in settings)
    if not is_plain or any(each != settings[0] for each in settings):
        raise given.fault(
            "of eval_dataset_args, only one few_shot_num carries over. Use eval_tasks."
        )
    if settings and settings[0]:
        tasks["num_fewshot"] = settings[0]["few_shot_num"]
    return {"eval_tasks": tasks | {"apply_chat_template": True}}


def _eval_dataset(given: GivenKey) -> Meaning:
    """In ms-swift it names EvalScope's benchmarks. Without EvalScope it keeps our meaning."""
    return {} if given.other("eval_use_evalscope", bool) else {"eval_dataset": given.value}


def _quant_method(given: GivenKey) -> Meaning:
    """In `swift sft`, bnb and hqq quantize the frozen base. In `swift export`, all are exports."""
    method, bits = str(given.value).lower(), given.other("quant_bits", int)
    four_bits = given.other("bnb_4bit_quant_type", str, "nf4")
    weights = {"quant_type": f"weight_only_int{bits}"}
    by_command: dict[str, dict[str, Meaning]] = {
        "finetune": {
            "bnb": {"weight_quantize_algo": four_bits if bits == 4 else "weight_only_int8"},
            "hqq": {"weight_quantize_algo": "hqq"},
        },
        "merge": {"bnb": {"quantize_to": four_bits}},
        "quant": {
            **dict.fromkeys(("gptq", "gptq_v2"), weights | {"do_gptq": True}),
            "awq": weights | {"do_awq": True},
            "fp8": {"quant_type": "fp8_block", "do_ptq": True},
        },
    }
    meanings = by_command.get(given.command or "", {})
    if method not in meanings and method in (*by_command["merge"], *by_command["quant"]):
        command = "merge" if method == "bnb" else "quant"
        raise given.fault(
            f"that is a quantized export. Run `sculler {command}` with these arguments."
        )
    allowed = (4,) if method == "hqq" or given.command == "merge" else (4, 8)
    if method in meanings and method != "fp8" and bits not in allowed:
        raise given.fault(f"quant_bits must be {' or '.join(map(str, allowed))}.")
    missing = {name: f"{name.upper()} quantization" for name in ("eetq", "quanto")}
    return choice(meanings, missing | ({} if "hqq" in meanings else {"hqq": "HQQ export"}))(given)


def _max_shard_size(given: GivenKey) -> Meaning:
    size = str(given.value).upper()
    if size.endswith("MB"):
        return {"max_shard_size": read_or(size[:-2], float, 0) / 1000}
    return {"max_shard_size": size.removesuffix("GB")}


def _merge_lora(given: GivenKey) -> Meaning:
    if given.read(bool) and given.command == "finetune":
        raise given.fault("run `sculler merge` with these arguments.")
    return (
        {} if given.command in ("merge", "quant") else no_effect("the adapter stays apart")(given)
    )


def _limit(given: GivenKey) -> Meaning:
    return {"save_total_limit": given.value} if given.read(int) > 0 else {}


_TUNERS: dict[str, Meaning] = {
    "lora": {"lora": True},
    "full": {"lora": False},
    "llamapro": {"lora": False},
    "adalora": {"adalora": True},
    "longlora": {"longlora": True},
    **{method: {"peft_method": method} for method in _PEFT_KEYS},
    "bone": {"peft_method": "miss"},  # PEFT's new name for it
}
_METHOD: dict[str, Rule] = {
    **for_keys(
        "tuner_type train_type", choice(_TUNERS, {"adapter": "bottleneck adapters", "reft": "ReFT"})
    ),
    **renamed_keys(modules_to_save="additional_target", lorap_lr_ratio="lora_plus_scale"),
    **renamed_keys(galore_target_modules="galore_target"),
    "adapters": _one_adapter,
    "target_modules": _target_modules,
    "init_weights": _init_weights,
    "loss_type": _loss_type,
    **for_keys(" ".join(key for keys in _PEFT_KEYS.values() for key in keys), _peft_setting),
    "tuner_backend": no_effect("adapters are PEFT's, with Sculler's own kernels", off="peft"),
    "task_type": unsupported("classification, embedding or reranking", off="causal_lm"),
    "optimizer": choice(
        {"default": {}, "lorap": {}, "galore": {"use_galore": True}, "muon": {"optim": "muon"}},
        {"muonclip": "MuonClip optimizer"},
    ),
    "enable_dft_loss": switch(token_weighting="dft"),
    "early_stop_interval": renamed("early_stopping_patience"),
    **for_keys(
        "target_regex target_parameters trainable_parameters* freeze_parameters*",
        unsupported("choice of weights by pattern", "Use lora_target or freeze_trainable_layers"),
    ),
    "lora_bias": unsupported("training of biases with LoRA", off="none"),
    **for_keys("adalora_beta1 adalora_beta2", unsupported("setting of AdaLoRA's betas", off=0.85)),
    "llamapro_num_groups": unsupported("grouping of LLaMA-Pro's layers"),
    **for_keys("lora_ga_batch_size lora_ga_iters", _lora_ga_samples),
    "lora_ga_direction": unsupported("LoRA-GA direction but ArB2r", off="ArB2r"),
    "lora_ga_scale": unsupported("LoRA-GA scale but stable", off="stable"),
    "hqq_axis": unsupported("HQQ groups along another axis", off=1),
    **for_keys("galore_quantization galore_proj_quant", unsupported("Q-GaLore")),
    **for_keys("freeze_llm", unsupported("training of anything but the language model")),
    **for_keys("resume_only_model", unsupported("such resume", "Give the checkpoint as model")),
    "max_epochs": unsupported("max_epochs", "Set num_train_epochs or max_steps"),
    "init_strategy": unsupported("initialization of missing weights"),
    **for_keys(
        "external_plugins custom_register_path callbacks",
        _PLUGINS,
    ),
    **for_keys(
        "reft_* adapter_act adapter_length galore_proj_bits "
        "galore_proj_group_size galore_cos_threshold galore_gamma_proj galore_queue_size "
        "num_labels problem_type mrl_dims",
        no_effect("their method is off"),
    ),
    "lora_dtype": no_effect("adapters are trained in float32", off="float32"),
    "sequence_parallel_size": unsupported_parallelism("context parallelism"),
    "deepspeed_autotp_size": renamed("tensor_parallel_degree"),
    "save_total_limit": _limit,
}
_MODEL: dict[str, Rule] = {
    **renamed_keys(model="model_name_or_path", max_model_len="model_max_length"),
    "torch_dtype": spellings.model_dtype,
    "attn_impl": spellings.attention,
    "new_special_tokens": _new_special_tokens,
    "model_type": no_effect("the model's config tells its type"),
    "use_hf": no_effect("hub names are looked up on Hugging Face, not ModelScope", off=True),
    "hub_token": _on_hugging_face(renamed("hub_token")),
    "push_to_hub": _on_hugging_face(renamed("push_to_hub")),
    **for_keys(
        "device_map max_memory",
        lambda given: {given.key: given.value} if given.key in given.fields else _ONE_DEVICE,
    ),
    **for_keys("model_kwargs local_repo_path", unsupported("custom model code settings")),
    **for_keys(
        "freeze_vit freeze_aligner vit_gradient_checkpointing",
        no_effect("only text is read", off=True),
    ),
    **for_keys("max_pixels norm_bbox vit_lr aligner_lr", no_effect("only text is read")),
    **for_keys(
        "experts_impl use_logits_to_keep enable_npu_model_patch use_swift_lora",
        no_effect("the fast path has its own kernels"),
    ),
}
_ONE_DEVICE = "each process uses one device"
_DATA: dict[str, Rule] = {
    **renamed_keys(
        val_dataset="eval_dataset",
        split_dataset_ratio="val_size",
        interleave_prob="dataset_weights",
        stop_words="stop_strings",
    ),
    "dataset": _dataset,
    "system": _system,
    "columns": _columns,
    "loss_scale": _loss_scale,
    "strict": lambda given: {"skip_bad_rows": not given.read(bool)},
    "load_from_cache_file": lambda given: {"overwrite_cache": not given.read(bool)},
    "use_chat_template": lambda given: {} if given.read(bool) else {"chat_template": "none"},
    "truncation_strategy": choice(
        {
            "delete": {"long_rows": "drop"},
            "left": {"long_rows": "truncate"},
            "right": {"long_rows": "balance"},
            "split": {},  # plain text is always cut into windows
        }
    ),
    "stopping_strategy": unsupported(
        "mixing that ends with the smallest dataset", "Use all_exhausted", off="all_exhausted"
    ),
    **for_keys("model_name model_author", _self_cognition),
    "cached_dataset": _cached("dataset", "dataset"),
    "cached_val_dataset": _cached("eval_dataset", "val_dataset"),
    "custom_dataset_info": unsupported("reader of that registry", "Give the files, with columns"),
    "agent_template": choice(
        {"hermes": "the model's chat template formats tool calls"},
        {name: f"{name} tool format" for name in ("react_en", "react_zh", "toolbench", "glm4")},
    ),
    "response_prefix": unsupported("reply prefix", "Set enable_thinking, or chat_template"),
    **for_keys(
        "dataset_shuffle train_dataloader_shuffle",
        unsupported("order but a shuffled one", off=True),
    ),
    "enable_channel_loss": no_effect("evaluation gives each dataset's loss"),
    "padding_free": always_on,
    "disable_ignore_empty_think": switch(ignore_empty_think=False),
    **for_keys(
        "lazy_tokenize download_mode packing_length packing_num_proc packing_strategy padding_side "
        "shuffle_buffer_size val_dataset_shuffle disable_auto_column_mapping",
        no_effect("Sculler prepares the data in its own way"),
    ),
    **for_keys(
        "template_backend add_non_thinking_prefix is_binary_loss_scale",
        no_effect("the model's chat template is used"),
    ),
}
_RUN: dict[str, Rule] = {
    "top_k": lambda given: {"top_k": max(given.read(int), 0)},  # -1 allows all tokens
    "eval_use_evalscope": _evalscope,
    "eval_dataset": _eval_dataset,
    **for_keys("eval_limit eval_dataset_args", read_by("eval_use_evalscope")),
    **for_keys(
        "eval_generation_config extra_eval_args eval_metric acc_strategy",
        no_effect("evaluation has its own settings"),
    ),
    **for_keys("load_args load_data_args", no_effect("ms-swift's args.json is not read")),
    **for_keys(
        "add_version create_checkpoint_symlink use_flash_ckpt",
        no_effect("the run writes into output_dir itself"),
    ),
    **for_keys("ignore_args_error check_model stream", no_effect("it configures ms-swift itself")),
    **for_keys("zero_hpz_partition_size ds3_gather_for_generation", no_effect("FSDP is used")),
    "use_ray": no_effect("torchrun sets up the processes"),
    "device_groups": no_effect("torchrun sets up the processes"),
    "safe_serialization": unsupported("format but safetensors", off=True),
}
_EXPORT: dict[str, Rule] = {
    "merge_lora": _merge_lora,
    "quant_method": _quant_method,
    **for_keys(
        "quant_bits bnb_4bit_quant_type quant_n_samples quant_batch_size", read_by("quant_method")
    ),
    "bnb_4bit_use_double_quant": renamed("weight_double_quant"),
    **for_keys(
        "bnb_4bit_compute_dtype bnb_4bit_quant_storage", no_effect("torch_dtype sets the precision")
    ),
    "max_shard_size": _max_shard_size,
    "exist_ok": renamed("overwrite_output_dir"),
    "to_ollama": _for_command("quant", export_format="gguf", quant_type="float16", do_ptq=True),
    "to_cached_dataset": _for_command("tokenize"),
    **for_keys(
        "to_mcore to_hf mcore_model mcore_adapter",
        unsupported("such conversion in this command", "Use `sculler convert`"),
    ),
    "to_peft_format": no_effect("adapters are always in PEFT's format"),
    "commit_message": no_effect("uploads have their own message"),
}


def _defaults(config: Config) -> Iterator[tuple[str, Any]]:
    typed, ours = config.typed, config.ours
    source = Path(ours.get("lora_path") or Path(ours.get("model_name_or_path", "model")).name)
    method, bits = typed.get("quant_method"), typed.get("quant_bits")
    suffix = f"{method}-int{bits}" if bits else method
    if config.command == "merge":
        yield from {"output_dir": f"{source}-{suffix or 'merged'}", "max_shard_size": 5.0}.items()
        if ours.get("quantize_to"):
            yield "weight_double_quant", True
    elif config.command == "tokenize":
        yield from {"output_dir": f"{source}-cached_dataset", "ignore_empty_think": True}.items()
    elif config.command == "quant":
        yield "output_dir", f"{source}-{suffix or 'ollama'}"
        if method in _CALIBRATED:
            yield from _calibration_defaults(config)
    elif config.command == "finetune":
        yield "output_dir", f"output/{Path(ours.get('model_name_or_path', 'model')).name}"
        yield from post_training.swift_defaults(config)
        yield from _training_defaults(config)
        yield from _method_defaults(config)
        yield from _reference_free_defaults(config)


def _calibration_defaults(config: Config) -> Iterator[tuple[str, Any]]:
    samples = max(read_or(config.typed.get("quant_n_samples"), int, 256), 1)
    yield "per_device_train_batch_size", 1  # so that a calibration step is one sample
    yield "gptq_step" if config.ours.get("do_gptq") else "awq_step", samples
    yield "max_length", 2048


def _reference_free_defaults(config: Config) -> Iterator[tuple[str, Any]]:
    """ORPO, SimPO and CPO are losses of our `dpo` stage."""
    kind = str(config.typed.get("rlhf_type")).lower()
    if kind == "orpo":
        yield from {"loss_type": ["orpo"], "sft_loss_average": "reply_tokens"}.items()
    if kind == "simpo":
        yield from {"loss_type": ["simpo"], "beta": 2.0}.items()
    if kind in ("simpo", "cpo"):
        losses = config.ours.get("loss_type", ["simpo" if kind == "simpo" else "sigmoid"])
        yield "sft_loss_ratio", 1.0
        yield ("simpo_gamma", 1.0) if "simpo" in losses else ("reference_free", True)


def _training_defaults(config: Config) -> Iterator[tuple[str, Any]]:
    ours = config.ours
    yield from {"do_train": True, "recompute": True, "lr_scheduler_type": "cosine"}.items()
    yield from {"weight_decay": 0.1, "adam_beta2": 0.95, "ignore_empty_think": True}.items()
    yield from {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}.items()
    yield from {"logging_steps": 5.0, "logging_first_step": True}.items()
    yield "learning_rate", 1e-5 if _tuner(config.typed) == "full" else 1e-4
    per_step = ours.get("per_device_train_batch_size", 1) * processes(ours)
    yield "gradient_accumulation_steps", math.ceil(_GLOBAL_BATCH / per_step)
    if ours.get("max_steps", -1) < 0:
        yield "num_train_epochs", 3.0
    if not ours.get("fp16"):
        yield "bf16", True
    if importlib.util.find_spec("tensorboard"):
        yield "report_to", ["tensorboard"]
    has_dev_data = ours.get("val_size") or ours.get("eval_dataset")
    strategy = ours.get("evaluation_strategy", ours.get("save_strategy", "steps"))
    yield "do_eval", bool(has_dev_data) and strategy != "no"
    if has_dev_data:
        yield "evaluation_strategy", strategy
    if has_dev_data and strategy == "steps":
        yield "eval_steps", ours.get("save_steps", 500.0)
    if ours.get("eval_with_do_generation"):
        yield "max_new_tokens", 64
    if ours.get("neftune_noise_alpha"):
        yield "neftune", True
    if ours.get("use_galore"):
        yield "galore_update_interval", 50


def _method_defaults(config: Config) -> Iterator[tuple[str, Any]]:
    ours, tuner = config.ours, _tuner(config.typed)
    if ours.get("weight_quantize_algo") in ("nf4", "fp4"):
        yield "weight_double_quant", True
    if tuner == "llamapro":
        yield "llamapro_num_new_blocks", 4
    if tuner == "adalora":
        yield from {"adalora_init_r": 12, "adalora_tinit": 0.0, "adalora_tfinal": 0.0}.items()
    if tuner in _PEFT_DEFAULTS:
        yield "peft_kwargs", _PEFT_DEFAULTS[tuner]
    is_other = ours.get("lora_path") or ours.get("prefix_tuning") or ours.get("peft_method")
    is_lora = tuner in ("lora", "adalora", "longlora") and not reads_as(ours.get("lora"), False)
    if is_lora and not is_other:
        yield from {"lora": True, "lora_alpha": 32.0, "lora_dropout": 0.05}.items()


TOOL = Tool(
    "ms-swift",
    _recognizes,
    _METHOD | _MODEL | _DATA | _RUN | _EXPORT,
    _defaults,
    _prepare,
    differences={
        "model_name_or_path": "Hub names are looked up on Hugging Face, not on ModelScope.",
        "dataset": "A row that cannot be read stops the run, unless you set skip_bad_rows.",
        "max_length": "A long conversation loses its oldest turns before it is skipped.",
        "output_dir": "The run writes into output_dir itself, with no v0-DATE subfolder.",
        "do_train": "The model's own chat template is used, and the loss ends at each end token.",
        "bf16": "Trainable weights stay in float32, unless you set pure_bf16.",
        "eval_tasks": "Sculler's own benchmarks run once, at the end, instead of EvalScope's.",
    },
)
