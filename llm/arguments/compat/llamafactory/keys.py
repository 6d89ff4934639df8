"""What each key means here. A key that is in neither table is ours too, or transformers'."""

from typing import Any

from llm.arguments.compat.rules import (
    GivenKey,
    Meaning,
    Rule,
    always_on,
    choice,
    for_keys,
    no_effect,
    reads_as,
    renamed,
    switch,
    unsupported,
    unsupported_parallelism,
)
from llm.arguments.compat.spellings import attention
from llm.arguments.parsing import values
from llm.arguments.paths import resolve_path

KEYS = {
    "cutoff_len": "max_length",
    "streaming": "lazy",
    "early_stopping_steps": "early_stopping_patience",
    "interleave_probs": "dataset_weights",
    "loraplus_lr_ratio": "lora_plus_scale",
    "pissa_init": "pissa",
    "add_tokens": "new_tokens",
    "add_special_tokens": "new_special_tokens",
    "double_quantization": "weight_double_quant",
    "use_reentrant_gc": "recompute_use_reentrant",
    "galore_layerwise": "galore_optim_per_parameter",
    "moe_aux_loss_coef": "router_aux_loss_coef",
    "hf_hub_token": "hub_token",
}


def _adapter(given: GivenKey) -> Meaning:
    if "," in given.read(str):
        raise given.fault("a run takes one adapter. Merge the others in with `sculler merge`.")
    return {"lora_path": given.value}


def _template(given: GivenKey) -> Meaning:
    return {"chat_template": "none"} if given.value == "empty" else {"base_template": given.value}


def _packing(given: GivenKey) -> Meaning:
    """No example attends to another here, so both kinds of packing are the neat one."""
    packs = any(reads_as(given.others.get(key), True) for key in ("packing", "neat_packing"))
    return {"zero_padding": given.read(bool) or packs}


def _mix_strategy(given: GivenKey) -> Meaning:
    if given.value not in ("concat", "interleave_over", "interleave_under", "interleave_once"):
        raise given.fault("must be concat or interleave_over.")
    try:
        count = len(values.convert(given.others.get("dataset") or [], list[str]))
    except ValueError:  # that key has its own fault
        return {}
    if given.value == "concat" or count < 2:
        return {}
    is_endless = given.value == "interleave_under" and reads_as(given.others.get("lazy"), True)
    if given.value != "interleave_over" and not is_endless:
        raise given.fault(
            "smaller datasets repeat here, until every row is seen. Use interleave_over or concat."
        )
    return {} if given.others.get("dataset_weights") else {"dataset_weights": [1] * count}


def _extra_modules(given: GivenKey) -> Meaning:
    freezes = given.others.get("finetuning_type") == "freeze"
    return {"additional_target": given.value} if freezes else "finetuning_type is not freeze"


def _pissa_iter(given: GivenKey) -> Meaning:
    return {"pissa_iter": 0 if reads_as(given.value, -1) else given.value}


def _no_recompute(given: GivenKey) -> Meaning:
    return {"recompute": not given.read(bool)}


def _quantization_bit(given: GivenKey) -> Meaning:
    four_bits = "fp4" if given.others.get("quantization_type") == "fp4" else "nf4"
    algorithms = {"4": four_bits, "8": "weight_only_int8"}
    return choice({bits: {"weight_quantize_algo": a} for bits, a in algorithms.items()})(given)


def _quantization_type(given: GivenKey) -> Meaning:
    has_four_bits = reads_as(given.others.get("quantization_bit"), 4)
    return choice({"nf4": {}, "fp4": {} if has_four_bits else "quantization_bit is not 4"})(given)


def _quantization_method(given: GivenKey) -> Meaning:
    if given.value in ("bnb", "bitsandbytes"):
        return {}
    if given.others.get("quantization_bit") is None:
        return "quantization_bit is not set"
    raise given.fault("this version quantizes as it loads with bitsandbytes alone. Use bnb.")


def _tokenized_path(given: GivenKey) -> Meaning:
    """LLaMA-Factory saves its tokens there, and reads them instead of the data if they exist."""
    if (resolve_path(given.read(str)) / "dataset_dict.json").exists():
        raise given.fault("this version has no reader of its saved tokens. Remove the key.")
    return {"data_cache": given.value}


def _oft_setting(given: GivenKey) -> Meaning:
    """All of OFT's keys become one `peft_kwargs`."""
    if given.others.get("finetuning_type") != "oft":
        return "finetuning_type is not oft"
    if given.key == "oft_target":
        return {"lora_target": given.value}
    return {"peft_kwargs": {n: given.others[k] for k, n in _OFT.items() if k in given.others}}


def _apollo(given: GivenKey) -> Meaning:
    """All of APOLLO's keys become one `optim_args`."""
    if not given.other("use_apollo", bool):
        return no_effect("use_apollo is off")(given)
    pairs = (f"{name}={given.others.get(key) or usual}" for key, (name, usual) in _APOLLO.items())
    return {"optim": "apollo_adamw", "optim_args": ",".join(pairs)}


def _kt_config(given: GivenKey) -> Meaning:
    if reads_as(given.other("kt_config", dict, {}).get("kt_use_lora_experts"), True):
        raise given.fault("this version has no LoRA experts. Remove kt_use_lora_experts.")
    return _OWN_BACKEND


def _export(name: str, **beside: Any) -> Rule:
    """LLaMA-Factory parses these for every command, and only `export` reads them."""

    def rule(given: GivenKey) -> Meaning:
        exports = given.command == "merge" or _exports_gptq(given)
        return {name: given.value, **beside} if exports else _MERGE

    return rule


def _exports_gptq(given: GivenKey) -> bool:
    return given.others.get("export_quantization_bit") is not None and "do_gptq" in given.fields


def _export_bit(given: GivenKey) -> Meaning:
    if not _exports_gptq(given):
        raise given.fault("that is a GPTQ export. Run `sculler quant` with these arguments.")
    return choice({b: {"do_gptq": True, "quant_type": f"weight_only_int{b}"} for b in "48"})(given)


def _calibration(name: str) -> Rule:
    reason = "export_quantization_bit is not set"
    return lambda given: {name: given.value} if _exports_gptq(given) else reason


def _infer_dtype(given: GivenKey) -> Meaning:
    return {"dtype": given.value} if "dtype" in given.fields else _export("save_dtype")(given)


_MERGE = "it is for `sculler merge`"
_OWN_BACKEND = "Sculler trains on its own backend, from the model's own weights"
# Its keys, each with the optimizer's own name for it and LLaMA-Factory's default.
_APOLLO = {
    "apollo_rank": ("rank", 16),
    "apollo_update_interval": ("update_proj_gap", 200),
    "apollo_scale": ("scale", 32.0),
    "apollo_scale_type": ("scale_type", "channel"),
}
_OFT = {"oft_rank": "r", "oft_block_size": "oft_block_size", "module_dropout": "module_dropout"}

_METHOD: dict[str, Rule] = {
    "finetuning_type": choice(
        {"lora": {"lora": True}, "freeze": {"lora": False}, "full": {"lora": False}}
        | {"oft": {"peft_method": "oft"}}
    ),
    "adapter_name_or_path": _adapter,
    "freeze_extra_modules": _extra_modules,
    "pissa_iter": _pissa_iter,
    **for_keys("compute_accuracy include_effective_tokens_per_second", always_on),
    "create_new_adapter": unsupported("new adapter over an old one", "Run `sculler merge` first"),
    "galore_proj_type": unsupported("GaLore projection but std", off="std"),
    **for_keys(" ".join(["use_apollo", *_APOLLO]), _apollo),
    "apollo_target": renamed("optim_target_modules"),
    "apollo_layerwise": no_effect("gradients are kept until the optimizer's step"),
    "apollo_proj": unsupported("APOLLO projection but a random one", off="random"),
    "apollo_proj_type": unsupported("APOLLO projection but std", off="std"),
    "apollo_scale_front": unsupported("scaling before APOLLO's limiter"),
    "badam_mode": unsupported("BAdam mode but layer", off="layer"),
    **for_keys("badam_update_ratio badam_mask_mode", no_effect("badam_mode is layer")),
    "badam_verbose": no_effect("the order of the layers is not logged"),
    "use_adam_mini": unsupported("Adam-mini optimizer", "Choose one in optim"),
    "use_muon": switch(optim="muon"),
    "use_dft_loss": switch(token_weighting="dft"),
    "use_eaft_loss": switch(token_weighting="eaft"),
    "use_asft_loss": unsupported("ASFT loss", "use_dft_loss is ASFT without its KL term"),
    "disable_shuffling": unsupported("order but a shuffled one"),
    "freeze_language_model": unsupported("training of anything but the language model"),
    "pissa_convert": always_on,
    "loraplus_lr_embedding": no_effect("LoRA+ speeds up B alone", off=1e-6),
    **for_keys("oft_rank oft_block_size oft_target module_dropout", _oft_setting),
    "asft_alpha": no_effect("its method is off"),
}
_MODEL: dict[str, Rule] = {
    "flash_attn": attention,
    "disable_gradient_checkpointing": _no_recompute,
    "quantization_bit": _quantization_bit,
    "quantization_type": _quantization_type,
    "quantization_method": _quantization_method,
    "adapter_folder": unsupported(
        "adapter_folder", "Download the adapter, and give its whole path"
    ),
    "split_special_tokens": unsupported("way to read special tokens as text"),
    "new_special_tokens_config": unsupported(
        "token descriptions", "List them in add_special_tokens"
    ),
    "init_special_tokens": unsupported("token descriptions", off="noise_init"),
    "mixture_of_depths": unsupported("mixture of depths"),
    "train_from_scratch": unsupported("such key here", "Use `sculler pretrain`"),
    "cache_dir": no_effect("HF_HOME says where downloads go"),
    "use_fast_tokenizer": no_effect("transformers chooses the tokenizer", off=True),
    "low_cpu_mem_usage": no_effect("weights always load that way", off=True),
    **for_keys("quantization_device_map offload_folder", no_effect("the model is on one device")),
    **for_keys(
        "upcast_layernorm upcast_lmhead_output", no_effect("bf16 and fp16 set the precision")
    ),
    **for_keys(
        "use_unsloth use_unsloth_gc enable_liger_kernel use_v1_kernels",
        no_effect("the fast path has its own kernels"),
    ),
    "print_param_status": no_effect("run.json counts the trainable weights"),
    **for_keys("ms_hub_token om_hub_token", no_effect("that hub is not used")),
}
_DATA: dict[str, Rule] = {
    "template": _template,
    "mix_strategy": _mix_strategy,
    **for_keys("packing neat_packing", _packing),
    "eval_on_each_dataset": always_on,
    "tokenized_path": _tokenized_path,
    "tool_format": unsupported("tool format but the chat template's", "Set chat_template"),
    "preserve_thinking": unsupported("way to overrule the chat template", "Set chat_template"),
    "ignore_pad_token_for_loss": unsupported("loss on padding", off=True),
    "buffer_size": no_effect("a stream is shuffled in windows of 4,096 rows", off=4096),
    "preprocessing_batch_size": no_effect("rows are grouped by their size"),
    "data_shared_file_system": no_effect("the token cache is locked either way"),
    **for_keys(
        "freeze_vision_tower freeze_multi_modal_projector", no_effect("only text is read", off=True)
    ),
    **for_keys(
        "media_dir image_* video_* audio_sampling_rate use_audio_in_video crop_to_patches",
        no_effect("only text is read"),
    ),
}
_EXPORT: dict[str, Rule] = {
    "export_dir": _export("output_dir"),
    "export_size": _export("max_shard_size"),
    "export_device": _export("device"),
    "export_hub_model_id": _export("hub_model_id", push_to_hub=True),
    "infer_dtype": _infer_dtype,
    "export_legacy_format": unsupported("format but safetensors"),
    "export_quantization_bit": _export_bit,
    "export_quantization_dataset": _calibration("dataset_name_or_path"),
    "export_quantization_nsamples": _calibration("gptq_step"),
    "export_quantization_maxlen": _calibration("max_length"),
}
_SERVICES: dict[str, Rule] = {
    **for_keys(
        "use_kt kt_* use_mca use_megatron_bridge use_hyper_parallel hyper_parallel_args",
        no_effect(_OWN_BACKEND),
    ),
    "kt_config": _kt_config,
    "kt_use_lora_experts": unsupported("LoRA experts"),
    "hyper_parallel_cp_size": unsupported_parallelism("context parallelism"),
    "mixed_precision": choice({"bf16_mixed": {"bf16": True}, "fp16_mixed": {"fp16": True}}),
    "use_packed_sequences": switch(zero_padding=True),
    "export_hf_on_finish": always_on,
    "megatron_pretrained_checkpoint": no_effect("the weights come from model_name_or_path"),
    "extra_config": unsupported("overrides of Megatron Bridge's config"),
    "master_port": lambda given: {"master_port": given.value},
    **for_keys("ray_* master_addr", no_effect("torchrun sets up the processes")),
    **for_keys("use_swanlab swanlab_*", no_effect("logs go to report_to")),
    **for_keys(
        "enable_torch_profiler profiler_* profile_modules", no_effect("there is no profiler")
    ),
    "eval_num_beams": unsupported("beam search", off=1),
    "length_penalty": no_effect("there is no beam search", off=1.0),
    "skip_special_tokens": no_effect("scored text never has them, and a reply always"),
    "use_kv_cache": no_effect("generation always has a cache", off=True),
    **for_keys(
        "infer_backend vllm_* sglang_*", no_effect("Sculler generates itself", off="huggingface")
    ),
}
RULES = _METHOD | _MODEL | _DATA | _EXPORT | _SERVICES
