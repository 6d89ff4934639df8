"""What each key means here. A key that is in neither table is ours too, or transformers'."""

from collections.abc import Collection
from typing import Any

from llm.arguments import values
from llm.arguments.rules import (
    Given,
    Meaning,
    Rule,
    always_so,
    choice,
    each,
    idle,
    lacks,
    reads_as,
)

KEYS = {
    "cutoff_len": "max_length",
    "streaming": "lazy",
    "interleave_probs": "dataset_weights",
    "loraplus_lr_ratio": "lora_plus_scale",
    "pissa_init": "pissa",
    "add_tokens": "new_tokens",
    "add_special_tokens": "new_special_tokens",
    "double_quantization": "weight_double_quant",
    "use_reentrant_gc": "recompute_use_reentrant",
    "galore_layerwise": "galore_optim_per_parameter",
    "hf_hub_token": "hub_token",
}


def _adapter(given: Given) -> Meaning:
    if "," in given.read(str):
        raise given.fault("a run takes one adapter. Merge the others in with `sculler merge`.")
    return {"lora_path": given.value}


def _template(given: Given) -> Meaning:
    return {"chat_template": "none"} if given.value == "empty" else {"base_template": given.value}


def _packing(given: Given) -> Meaning:
    """No example attends to another here, so both kinds of packing are the neat one."""
    packs = any(reads_as(given.others.get(key), True) for key in ("packing", "neat_packing"))
    return {"zero_padding": given.read(bool) or packs}


def _mix_strategy(given: Given) -> Meaning:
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
            "smaller data sets repeat here, until every row is seen. Use interleave_over or concat."
        )
    return {} if given.others.get("dataset_weights") else {"dataset_weights": [1] * count}


def _extra_modules(given: Given) -> Meaning:
    freezes = given.others.get("finetuning_type") == "freeze"
    return {"additional_target": given.value} if freezes else "finetuning_type is not freeze"


def _pissa_iter(given: Given) -> Meaning:
    return {"pissa_iter": 0 if reads_as(given.value, -1) else given.value}


def _no_recompute(given: Given) -> Meaning:
    return {"recompute": not given.read(bool)}


def _quantization_bit(given: Given) -> Meaning:
    four_bits = "fp4" if given.others.get("quantization_type") == "fp4" else "nf4"
    algorithms = {"4": four_bits, "8": "weight_only_int8"}
    return choice({bits: {"weight_quantize_algo": a} for bits, a in algorithms.items()})(given)


def _quantization_type(given: Given) -> Meaning:
    has_four_bits = reads_as(given.others.get("quantization_bit"), 4)
    return choice({"nf4": {}, "fp4": {} if has_four_bits else "quantization_bit is not 4"})(given)


def _quantization_method(given: Given) -> Meaning:
    if given.value in ("bnb", "bitsandbytes"):
        return {}
    if given.others.get("quantization_bit") is None:
        return "quantization_bit is not set"
    raise given.fault("this version quantizes as it loads with bitsandbytes alone. Use bnb.")


def is_export(fields: Collection[str]) -> bool:
    return {"max_shard_size", "lora_path"} <= set(fields)


def _export(name: str, **beside: Any) -> Rule:
    """LLaMA-Factory parses these for every command, and only `export` reads them."""

    def rule(given: Given) -> Meaning:
        exports = is_export(given.fields) or _exports_gptq(given)
        return {name: given.value, **beside} if exports else _MERGE

    return rule


def _exports_gptq(given: Given) -> bool:
    return given.others.get("export_quantization_bit") is not None and "do_gptq" in given.fields


def _export_bit(given: Given) -> Meaning:
    if not _exports_gptq(given):
        raise given.fault("that is a GPTQ export. Run `sculler quant` with these arguments.")
    return choice({b: {"do_gptq": True, "quant_type": f"weight_only_int{b}"} for b in "48"})(given)


def _calibration(name: str) -> Rule:
    reason = "export_quantization_bit is not set"
    return lambda given: {name: given.value} if _exports_gptq(given) else reason


def _infer_dtype(given: Given) -> Meaning:
    return {"dtype": given.value} if "dtype" in given.fields else _export("save_dtype")(given)


_MERGE = "it is for `sculler merge`"
_FLASH = {"use_flash_attention": True}
_EAGER = "attention is chosen to suit the model"

_METHOD: dict[str, Rule] = {
    "stage": choice(
        {"sft": {}},
        lacking={
            "pt": "stage pt, but a command for it, `sculler pretrain`",
            "rm": "reward modelling",
            **{stage: f"{stage.upper()} stage" for stage in ("ppo", "dpo", "kto")},
        },
    ),
    "finetuning_type": choice(
        {"lora": {"lora": True}, "freeze": {"lora": False}, "full": {"lora": False}},
        lacking={"oft": "OFT"},
    ),
    "adapter_name_or_path": _adapter,
    "freeze_extra_modules": _extra_modules,
    "pissa_iter": _pissa_iter,
    **each("compute_accuracy include_effective_tokens_per_second", always_so),
    "create_new_adapter": lacks("new adapter over an old one", "Run `sculler merge` first"),
    "galore_proj_type": lacks("GaLore projection but std", off="std"),
    "use_apollo": lacks("APOLLO optimizer", "use_galore is the nearest"),
    "use_badam": lacks("BAdam optimizer", "use_galore or LoRA saves memory too"),
    "use_adam_mini": lacks("Adam-mini optimizer", "Choose one in optim"),
    "use_muon": lacks("Muon optimizer", "Choose one in optim"),
    **each("use_dft_loss use_asft_loss use_eaft_loss", lacks("loss but cross-entropy")),
    "early_stopping_steps": lacks("early stopping", "load_best_model_at_end keeps the best"),
    "disable_shuffling": lacks("order but a shuffled one"),
    "freeze_language_model": lacks("training of anything but the language model"),
    "pissa_convert": always_so,
    "loraplus_lr_embedding": idle("LoRA+ speeds up B alone", off=1e-6),
    **each("oft_* module_dropout", idle("there is no OFT")),
    **each("apollo_* badam_* asft_alpha eaft_alpha", idle("their method is off")),
    **each("pref_* dpo_* kto_* ppo_* simpo_gamma ld_alpha", idle("stage is sft")),
    **each("ref_model* reward_model*", idle("stage is sft")),
}
_MODEL: dict[str, Rule] = {
    "flash_attn": choice(
        {"auto": {}, "sdpa": {}, "fa2": _FLASH, "fa3": _FLASH, "true": _FLASH}
        | {"disabled": _EAGER, "false": {}}
    ),
    "disable_gradient_checkpointing": _no_recompute,
    "quantization_bit": _quantization_bit,
    "quantization_type": _quantization_type,
    "quantization_method": _quantization_method,
    "adapter_folder": lacks("adapter_folder", "Download the adapter, and give its whole path"),
    "model_revision": lacks("choice of revision", "Download it, and give its folder", off="main"),
    "split_special_tokens": lacks("way to read special tokens as text"),
    "new_special_tokens_config": lacks("token descriptions", "List them in add_special_tokens"),
    "init_special_tokens": lacks("token descriptions", off="noise_init"),
    "mixture_of_depths": lacks("mixture of depths"),
    "moe_aux_loss_coef": lacks(
        "such override", "Set output_router_logits and router_aux_loss_coef in config.json"
    ),
    "train_from_scratch": lacks("such key here", "Use `sculler pretrain`"),
    "fp8": lacks("FP8 training", "Use bf16"),
    "cache_dir": idle("HF_HOME says where downloads go"),
    "use_fast_tokenizer": idle("transformers chooses the tokenizer", off=True),
    "low_cpu_mem_usage": idle("weights always load that way", off=True),
    **each("quantization_device_map offload_folder", idle("the model is on one device")),
    **each("upcast_layernorm upcast_lmhead_output", idle("bf16 and fp16 set the precision")),
    **each(
        "use_unsloth use_unsloth_gc enable_liger_kernel use_v1_kernels",
        idle("the fast path has its own kernels"),
    ),
    "fp8_*": idle("fp8 is off"),
    "print_param_status": idle("run.json counts the trainable weights"),
    **each("ms_hub_token om_hub_token", idle("that hub is not used")),
}
_DATA: dict[str, Rule] = {
    "template": _template,
    "mix_strategy": _mix_strategy,
    **each("packing neat_packing", _packing),
    "eval_on_each_dataset": always_so,
    "tokenized_path": lacks("reader of its saved tokens", "Name the data; tokens are cached"),
    "tool_format": lacks("tool format but the chat template's", "Set chat_template"),
    "preserve_thinking": lacks("way to overrule the chat template", "Set chat_template"),
    "ignore_pad_token_for_loss": lacks("loss on padding", off=True),
    "buffer_size": idle("a stream is shuffled in windows of 4,096 rows", off=4096),
    "preprocessing_batch_size": idle("rows are grouped by their size"),
    "data_shared_file_system": idle("the token cache is locked either way"),
    **each("freeze_vision_tower freeze_multi_modal_projector", idle("only text is read", off=True)),
    **each(
        "media_dir image_* video_* audio_sampling_rate use_audio_in_video crop_to_patches",
        idle("only text is read"),
    ),
}
_EXPORT: dict[str, Rule] = {
    "export_dir": _export("output_dir"),
    "export_size": _export("max_shard_size"),
    "export_device": _export("device"),
    "export_hub_model_id": _export("hub_model_id", push_to_hub=True),
    "infer_dtype": _infer_dtype,
    "export_legacy_format": lacks("format but safetensors"),
    "export_quantization_bit": _export_bit,
    "export_quantization_dataset": _calibration("dataset_name_or_path"),
    "export_quantization_nsamples": _calibration("gptq_step"),
    "export_quantization_maxlen": _calibration("max_length"),
}
_SERVICES: dict[str, Rule] = {
    **each("use_kt use_mca use_hyper_parallel", lacks("backend but torch's own")),
    **each("kt_* hyper_parallel_args", idle("their backend is off")),
    "master_port": lambda given: {"master_port": given.value},
    **each("ray_* master_addr", idle("torchrun sets up the processes")),
    **each("use_swanlab swanlab_*", idle("logs go to report_to")),
    **each("enable_torch_profiler profiler_* profile_modules", idle("there is no profiler")),
    "eval_num_beams": lacks("beam search", off=1),
    "length_penalty": idle("there is no beam search", off=1.0),
    "skip_special_tokens": idle("scored text never has them, and a reply always"),
    "use_kv_cache": idle("generation always has a cache", off=True),
    **each("infer_backend vllm_* sglang_*", idle("Sculler generates itself", off="huggingface")),
}
RULES = _METHOD | _MODEL | _DATA | _EXPORT | _SERVICES
