"""The keys that PaddleNLP added after those that are our own, and PaddleFormers' configs."""

from collections.abc import Collection, Iterator
from typing import Any

from llm.arguments.compat import preference, spellings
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
    read_by,
    renamed,
    renamed_keys,
    switch,
    unsupported,
    unsupported_parallelism,
)

_SIGNS = {"fine_tuning", "train_dataset_type", "dataset_type"}
_OWN_KERNELS = "the fast path has its own kernels"
_OWN_CHECKPOINTS = "checkpoints are Sculler's own"
_PADDLE_RUNTIME = "it configures Paddle's runtime"
_QUANT_TYPES = {
    "a8w8_fp8": "fp8",
    "fp8_dynamic": "fp8",
    "w8a8": "a8w8",
    "wint4": "weight_only_int4",
    "w4a16": "weight_only_int4",
}
_QUANT_TYPES |= {"wint8": "weight_only_int8", "w8a16": "weight_only_int8"}
_PEFT_RANKS = {"vera": "vera_rank", "lokr": "lokr_dim"}


def _rslora_plus(given: GivenKey) -> Meaning:
    """rsLoRA with LoRA+ at 4 times the learning rate."""
    return {"rslora": True, "lora_plus_scale": 4.0} if given.read(bool) else {}


def _quant_type(given: GivenKey) -> Meaning:
    name = str(given.value).lower()
    if "c8" in name:
        raise given.fault("this version has no quantization of the KV cache. Use a8w8.")
    name = _QUANT_TYPES.get(name, name)
    return {"quant_type": "fp8" if name == "a8w8" and given.others.get("use_fp8") else name}


def _use_fp8(given: GivenKey) -> Meaning:
    """Its letters name what is FP8: the weights, the activations or the cache."""
    if sorted(given.read(str).upper()) == ["A", "W"]:
        return {} if "quant_type" in given.others else {"quant_type": "fp8"}
    return unsupported("FP8 but for both weights and activations", "Set it to WA")(given)


def _fp8_type(given: GivenKey) -> Meaning:
    return {} if set(given.read(list[str])) <= {"e4m3"} else unsupported("FP8 but e4m3")(given)


def _peft_method(given: GivenKey) -> Meaning:
    rank = given.other(_PEFT_RANKS[given.key], int, 8)
    return {"peft_method": given.key, "peft_kwargs": {"r": rank}} if given.read(bool) else {}


def _max_length(given: GivenKey) -> Meaning:
    return {"max_seq_length" if given.command == "pretrain" else "max_length": given.value}


def _max_seq_length(given: GivenKey) -> Meaning:
    if given.command == "finetune" and "max_length" in given.others:
        return "max_length is set"
    return _max_length(given)


def _expert_parallel(given: GivenKey) -> Meaning:
    if given.read(bool) and given.is_distributed:
        raise given.fault("this version has no expert parallelism. Use sharding.")
    return no_effect("a single process")(given)


def _scheduler_setting(schedule: str) -> Rule:
    names = {"polynomial": ("lr_end", "power"), "cosine_with_restarts": ("num_cycles",)}[schedule]

    def rule(given: GivenKey) -> Meaning:
        if given.others.get("lr_scheduler_type") != schedule:
            return f"lr_scheduler_type is not {schedule}"
        return {"lr_scheduler_kwargs": {n: given.others[n] for n in names if n in given.others}}

    return rule


RULES: dict[str, Rule] = {
    "quant_type": _quant_type,
    "use_fp8": _use_fp8,
    "fp8_type": _fp8_type,
    "using_fake_gate": unsupported("random routing of experts for benchmarks"),
    "rslora_plus": _rslora_plus,
    **for_keys("vera lokr", _peft_method),
    **{rank: read_by(method) for method, rank in _PEFT_RANKS.items()},
    "lokr_path": renamed("lora_path"),
    "flash_mask": switch(zero_padding=True),
    "greedy_zero_padding": always_on,
    "autoregressive": switch(train_on_prompt=True),
    "max_seq_length": _max_seq_length,
    "max_seq_len": _max_length,
    "dataset_num_proc": renamed("preprocessing_num_workers"),
    **for_keys("sharding_degree sharding_parallel_size", renamed("sharding_parallel_degree")),
    **for_keys("lr_end power", _scheduler_setting("polynomial")),
    "use_mora": unsupported("MoRA"),
    "lora_use_mixer": unsupported("MoSLoRA"),
    "lorapro": unsupported("LoRA-Pro"),
    "dislora": unsupported("DisLoRA"),
    "nola": unsupported("NOLA"),
    "reft": unsupported("ReFT"),
    "use_ssa": unsupported("shifted sparse attention by this key", "Set shift_attn"),
    "use_pose_convert": unsupported("PoSE"),
    "use_long_sequence_strategies": unsupported("such strategies", "Set rope_scaling"),
    "load_quant_model": unsupported("loading of Paddle's quantized models"),
    "skip_data_intervals": unsupported("skipping of steps"),
    "do_export": unsupported("export to Paddle's static graphs"),
    "dataloader_shuffle": unsupported("order but a shuffled one", off=True),
    "ignore_load_lr_and_optim": unsupported("such resume", "Give the checkpoint as the model"),
    **for_keys(
        "num_nextn_predict_layers mtp_num_layers train_mtp_only",
        unsupported("multi-token prediction"),
    ),
    "moe_router_bias_update_rate": unsupported("bias-based load balancing of experts"),
    **for_keys(
        "dislora_* nola_* lorapro_* use_lorapro_* ssa_group_size_ratio rope_scaling_factor "
        "strategy_type strategy_name cachekv_quant_method",
        no_effect("their method is off"),
    ),
    **for_keys("search_alpha_* search_scale_*", no_effect("the search has its own range")),
    **for_keys(
        "sep_parallel_degree sep_parallel_size context_parallel_degree",
        unsupported_parallelism("context parallelism"),
    ),
    **for_keys(
        "expert_parallel_degree expert_tensor_parallel_degree expert_tensor_model_parallel_size",
        unsupported_parallelism("expert parallelism"),
    ),
    "use_expert_parallel": _expert_parallel,
    **for_keys(
        "use_fused_linear use_fused_linear_cross_entropy use_fused_dropout_add use_fast_layer_norm "
        "use_fused_head_and_loss_fn use_sparse_head_and_loss_fn loss_subbatch_* fuse_rms_norm "
        "fuse_rope fuse_swiglu fuse_linear enable_linear_fused_grad_add tensor_parallel_output "
        "use_attn_mask_start* use_sparse_flash_attn fa_version using_flex_token "
        "moe_subbatch_token_num*",
        no_effect(_OWN_KERNELS),
    ),
    **for_keys(
        "unified_checkpoint_config save_checkpoint_format load_checkpoint_format *_sharded_model "
        "use_async_save ignore_save_lr_and_optim ckpt_quant_stage save_hf_* load_via_cpu",
        no_effect(_OWN_CHECKPOINTS),
    ),
    **for_keys("convert_from_hf save_to_hf load_from_hf", always_on),
    **for_keys(
        "*_parallel_config hybrid_parallel_topo_order amp_custom_* release_grads offload_optim "
        "tensorwise_offload_optimizer sharding_comm_* *_p2p_comm *_comm_overlap split_param "
        "stage1_* stage2_overlap pp_delay_scale_loss pp_seg_method pp_release_grads "
        "sd_release_grads tp_sync_* sync_grad partial_send_recv clear_every_step_cache "
        "p2p_cache_shape variable_seq_lengths mp_async_allreduce refined_recompute "
        "offload_recompute_inputs to_static enable_auto_parallel skip_profile_timer "
        "pre_alloc_memory gc_interval prefetch_factor flatten_param_grads count_trained_tokens",
        no_effect(_PADDLE_RUNTIME),
    ),
    **for_keys("do_quant_debug test_sample", no_effect("every export is checked")),
}


def _datasets(name: str) -> Rule:
    return lambda given: {name: given.read(list[str])}


def _mix_strategy(given: GivenKey) -> Meaning:
    """Its datasets' probabilities count only when they are interleaved."""
    weights = given.other("train_dataset_prob", list[float], [])
    meanings: dict[str, Meaning] = {"concat": {}}
    meanings |= dict.fromkeys(
        ("interleave_over", "random"), {"dataset_weights": weights} if weights[1:] else {}
    )
    return choice(meanings, {"interleave_under": "mixing that ends with the smallest dataset"})(
        given
    )


def _probabilities(given: GivenKey) -> Meaning:
    is_read = given.key == "train_dataset_prob" and given.others.get("mix_strategy") not in (
        None,
        "concat",
    )
    return {} if is_read or len(set(given.read(list[float]))) == 1 else "every row is used once"


def _output_dir(given: GivenKey) -> Meaning:
    """`paddleformers-cli export` merges the adapter in `output_dir` into a subfolder."""
    if given.command == "merge" and not given.others.get("lora_path"):
        return {"lora_path": given.value, "output_dir": f"{given.value}/export"}
    return {"output_dir": given.value}


def _fine_tuning(given: GivenKey) -> Meaning:
    if given.command == "merge":
        return {}
    return choice({"lora": {"lora": True}, "full": {"lora": False}})(given)


def _continue_training(given: GivenKey) -> Meaning:
    if given.command == "finetune" and not given.read(bool):
        raise given.fault("to start from random weights, run `sculler pretrain` with input_dir.")
    return {"continue_training": given.value}


def _min_lr(given: GivenKey) -> Meaning:
    if given.command == "pretrain" or not given.read(float):
        return {"min_learning_rate": given.value} if given.command == "pretrain" else {}
    if given.others.get("lr_scheduler_type") != "cosine":
        return "lr_scheduler_type is not cosine"
    return {"lr_scheduler_kwargs": {"min_lr": given.value}}


def _lr_scheduler_type(given: GivenKey) -> Meaning:
    has_floor = given.command == "finetune" and given.other("min_lr", float)
    is_floored = has_floor and given.value == "cosine"
    return {"lr_scheduler_type": "cosine_with_min_lr" if is_floored else given.value}


def _compute_type(given: GivenKey) -> Meaning:
    quantized = {
        "nf4": "nf4",
        "fp4": "fp4",
        "wint4": "weight_only_int4",
        "wint8": "weight_only_int8",
    }
    meanings: dict[str, Meaning] = {"bf16": {"bf16": True}, "fp16": {"fp16": True}, "float32": {}}
    meanings |= {name: {"weight_quantize_algo": ours} for name, ours in quantized.items()}
    return choice(meanings, {"fp8": "FP8 weights", "wint4/8": "mix of 4 and 8 bits"})(given)


def _packing(given: GivenKey) -> Meaning:
    return {} if given.command == "pretrain" else {"zero_padding": given.value}


_PADDLEFORMERS: dict[str, Rule] = {
    **preference.PADDLE_LOSS_RULES,
    "fine_tuning": _fine_tuning,
    "output_dir": _output_dir,
    "continue_training": _continue_training,
    "train_dataset_path": _datasets("dataset"),
    "eval_dataset_path": _datasets("eval_dataset"),
    "mix_strategy": _mix_strategy,
    **for_keys("train_dataset_prob eval_dataset_prob", _probabilities),
    # Each row's format is detected.
    **for_keys("train_dataset_type eval_dataset_type", always_on),
    "dataset_type": choice({"iterable": {}, "map": {}, "pretrain": {}}, {"offline": "its caches"}),
    "packing": _packing,
    "min_lr": _min_lr,
    "lr_scheduler_type": _lr_scheduler_type,
    "compute_type": _compute_type,
    "lora_alpha": lambda given: {"lora_alpha": given.value} if given.read(float) > 0 else {},
    "use_template": lambda given: {} if given.read(bool) else {"chat_template": "none"},
    "split_multi_turn": unsupported("splitting of conversations into turns"),
    **renamed_keys(max_prompt_len="src_length"),
    **for_keys("attn_impl _attn_implementation", spellings.attention),
    "random_shuffle": unsupported("order but a shuffled one", off=True),
    "new_special_tokens_path": unsupported("such file", "List them in new_special_tokens"),
    "download_hub": choice(
        {"huggingface": {}, "aistudio": {"from_aistudio": True}},
        {"modelscope": "ModelScope client"},
    ),
    "template_backend": no_effect("the model's chat template is used", off="jinja"),
    **for_keys("greedy_intokens binpacking padding_free copy_tokenizer encode_one_turn", always_on),
    **for_keys(
        "num_samples_each_epoch truncate_packing packing_interval packed_idx_cache_dir "
        "max_estimate_samples",
        no_effect("Sculler prepares the data in its own way"),
    ),
}


def _recognizes(config: Collection[str], flags: Collection[str], command: str | None) -> bool:
    return not _SIGNS.isdisjoint(config)


def _defaults(config: Config) -> Iterator[tuple[str, Any]]:
    ours = config.ours
    if config.command == "pretrain":
        yield from {"continue_training": True, "max_seq_length": 4096, "split": "950,50"}.items()
        yield "min_learning_rate", 0.0
    else:
        yield "max_length", 4096
    if not ours.get("do_train"):
        return
    yield "lora", True
    yield "recompute", "recompute_granularity" in ours
    if not ours.get("fp16") and "compute_type" not in config.typed:
        yield "bf16", True


PADDLEFORMERS = Tool(
    "PaddleFormers",
    _recognizes,
    _PADDLEFORMERS,
    _defaults,
    differences={
        "model_name_or_path": "Weights are read and saved in Hugging Face's format.",
        "max_length": "A long conversation loses its oldest turns before it is skipped.",
        "do_train": "The model's own chat template is used, and the loss ends at each end token.",
    },
)
