"""The flags of Megatron, FlagScale and ModelLink, for `pretrain`, `preprocess` and `convert`."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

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
    reads_as,
    renamed,
    renamed_keys,
    switch,
    unsupported,
    unsupported_parallelism,
)
from llm.arguments.compat.spellings import attention
from llm.arguments.paths import resolve_path

# Only a Megatron command line has these.
_SIGNS = {
    "pretrain": {"micro_batch_size", "seq_length", "data_path", "train_iters", "lr"},
    "preprocess": {"tokenizer_type", "handler_name", "dataset_impl", "partitions", "chunk_size"},
}
_TRACKER = "latest_checkpointed_iteration.txt"
_SPLIT = "969,30,1"
_DEFAULTS = {
    "do_train": True,
    "weight_decay": 0.01,
    "seed": 1234,
    "min_learning_rate": 0.0,
    "logging_steps": 100,
    "split": _SPLIT,
}
# Its own model is GPT-2.
_SHAPE = {
    "swiglu": False,
    "normalization": "LayerNorm",
    "position_embedding_type": "learned_absolute",
    "add_bias_linear": True,
    "attention_dropout": 0.1,
    "hidden_dropout": 0.1,
}


def _tokenizer_type(given: GivenKey) -> Meaning:
    """The files tell the kind. Only Aquila's ends a document with another token."""
    if not re.search(
        "PretrainedFromHF|HuggingFace|GPT2BPE|Aquila|Qwen|Llama", str(given.value), re.I
    ):
        raise given.fault(
            "this version has no such tokenizer. Use PretrainedFromHF, with its folder."
        )
    is_aquila = given.value == "AquilaTokenizer" and not given.others.get("eod_token")
    return {"eod_token": "</s>"} if is_aquila else {}


def _newest_checkpoint(others: Mapping[str, Any]) -> Path | None:
    """In `load`, if that is the folder of one of our runs."""
    if not others.get("load"):
        return None
    steps = (
        path.name.partition("-")[2]
        for path in resolve_path(str(others["load"])).glob("checkpoint-*")
    )
    step = max(map(int, filter(str.isdecimal, steps)), default=None)
    return None if step is None else Path(str(others["load"]), f"checkpoint-{step}")


def _loads_own_folder(others: Mapping[str, Any]) -> bool:
    out = others.get("output_dir") or others.get("save")
    return (
        out is not None
        and resolve_path(str(others["load"])).resolve() == resolve_path(str(out)).resolve()
    )


def _wants_state(others: Mapping[str, Any]) -> bool:
    return _loads_own_folder(others) or not reads_as(others.get("finetune"), True)


def _load(given: GivenKey) -> Meaning:
    source, others = resolve_path(given.read(str)), given.others
    if _loads_own_folder(others):
        if (source / _TRACKER).exists():
            raise given.fault(
                "it holds Megatron's own checkpoints. Choose another folder for save."
            )
        return {}  # a run resumes from its own folder anyway
    if given.value == others.get("save") and not source.exists():  # `save` moved
        return {}
    newest = _newest_checkpoint(others)
    if newest and _wants_state(others):
        return {"resume_from_checkpoint": str(newest)}
    weights = newest if newest and not (source / "config.json").exists() else given.value
    return {"model_name_or_path": str(weights), "continue_training": True}


def _without_state(given: GivenKey) -> Meaning:
    """That is how any weights load. Only a resume brings the rest, and then all of it."""
    resumes = given.read(bool) and _newest_checkpoint(given.others) and _wants_state(given.others)
    return "the run resumes with all its state" if resumes else {}


def _eval_iters(given: GivenKey) -> Meaning:
    return {"eval_iters": given.value} if given.read(int) else {"do_eval": False}


def _query_groups(given: GivenKey) -> Meaning:
    """In Megatron's own flags, it counts only beside the switch."""
    is_idle = {"micro_batch_size", "seq_length"} <= given.others.keys() and not reads_as(
        given.others.get("group_query_attention"), True
    )
    return "group_query_attention is off" if is_idle else {"num_query_groups": given.value}


def _grouped(given: GivenKey) -> Meaning:
    return (
        {"num_query_groups": 1}
        if given.read(bool) and "num_query_groups" not in given.others
        else {}
    )


def _tensorboard(given: GivenKey) -> Meaning:
    return {"logging_dir": given.value} | (
        {} if "report_to" in given.others else {"report_to": "tensorboard"}
    )


def _virtual_stages(given: GivenKey) -> Meaning:
    keys = ("pipeline_model_parallel_size", "pipeline_parallel_degree")
    stages = next(filter(None, map(given.others.get, keys)), 1)
    if not given.is_distributed:
        return "a single process"
    if not (layers := given.others.get("num_layers")):
        raise given.fault("it needs num_layers. Set that, or virtual_pp_degree instead.")
    layers, stages = (GivenKey(given.key, each, {}, ()).read(int) for each in (layers, stages))
    chunks, rest = divmod(layers, max(stages * given.read(int), 1))
    if rest:
        raise given.fault(f"such chunks on {stages} stages do not make {layers} layers.")
    return {"virtual_pp_degree": chunks}


def _aux_loss(given: GivenKey) -> Meaning:
    """Megatron adds up the layers' losses, each divided by top-k. transformers takes their mean."""
    if given.others.get("moe_router_load_balancing_type") == "none":
        return "moe_router_load_balancing_type is none"
    if not (layers := given.other("num_layers", int)):
        raise given.fault("it needs num_layers. Set that, or router_aux_loss_coef instead.")
    top_k = max(given.other("moe_router_topk", int, 2), 1)
    return {"router_aux_loss_coef": given.read(float) * layers / top_k}


def _saver(given: GivenKey) -> Meaning:
    if given.others.get("save_model_type") in (None, "megatron"):
        word = str(given.value).lower()
        is_hf = word.endswith("hf") or word.startswith("huggingface")
        if not (is_hf or word in ("megatron", "mcore", "core", "legacy")):
            raise given.fault("must be megatron or huggingface.")
        return {"saver": "huggingface" if is_hf else "megatron"}
    return {}


def _save_model_type(given: GivenKey) -> Meaning:
    if "huggingface" in str(given.value) or given.value == "hf":
        return {"saver": "huggingface"}
    return choice({"megatron": {"saver": "megatron"}, "mg": {"saver": "megatron"}})(given)


def _save_dir(given: GivenKey) -> Meaning:
    """ModelLink takes the original model's folder, and writes into `mg2hg` there."""
    is_back = str(given.others.get("save_model_type")).startswith("save_huggingface")
    if is_back and (resolve_path(given.read(str)) / "config.json").is_file():
        return {"output_dir": str(Path(given.value, "mg2hg")), "template_model": given.value}
    return {"output_dir": given.value}


# Other tools that wrap Megatron have these keys too, so every command knows them.
PARALLEL_RULES: dict[str, Rule] = {
    **renamed_keys(
        tensor_model_parallel_size="tensor_parallel_degree",
        pipeline_model_parallel_size="pipeline_parallel_degree",
        virtual_pipeline_model_parallel_size="virtual_pp_degree",
    ),
    "context_parallel_size": unsupported_parallelism("context parallelism"),
    "expert_model_parallel_size": unsupported_parallelism("expert parallelism"),
    "calculate_per_token_loss": always_on,
    **for_keys(
        "*_fusion moe_grouped_gemm moe_token_dispatcher_type",
        no_effect("the fast path has its own kernels"),
    ),
    **for_keys(
        "overlap_* account_for_*_in_pipeline_split grad_reduce_in_bf16",
        no_effect("Sculler schedules its own communication"),
    ),
    **for_keys("fp8 fp8_format", unsupported("FP8 training", "Remove the key to train in bf16")),
    "fp8_*": no_effect("FP8 training is off"),
}
_TOKENIZER: dict[str, Rule] = {
    "tokenizer_type": _tokenizer_type,
    "tokenizer_not_use_fast": no_effect("the fast tokenizer gives the same tokens"),
}
_PRETRAIN: dict[str, Rule] = {
    **renamed_keys(
        data_path="input_dir",
        data_cache_path="data_cache",
        seq_length="max_seq_length",
        max_length="max_seq_length",  # as the other commands call it
        micro_batch_size="per_device_train_batch_size",
        train_iters="max_steps",
        lr="learning_rate",
        min_lr="min_learning_rate",
        lr_decay_iters="decay_steps",
        lr_decay_samples="decay_samples",
        lr_warmup_iters="warmup_steps",
        lr_warmup_samples="warmup_samples",
        clip_grad="max_grad_norm",
        adam_eps="adam_epsilon",
        initial_loss_scale="scale_loss",
        save="output_dir",
        save_interval="save_steps",
        eval_interval="eval_steps",
        log_interval="logging_steps",
        layernorm_epsilon="norm_epsilon",
        rope_theta="rotary_base",
        use_flash_attn="use_flash_attention",
        use_fused_rmsnorm="use_fused_rms_norm",
        use_fused_rotary_pos_emb="use_fused_rope",
        wandb_exp_name="run_name",
    ),
    "load": _load,
    "eval_iters": _eval_iters,
    "num_query_groups": _query_groups,
    "group_query_attention": _grouped,
    "tensorboard_dir": _tensorboard,
    "lr_decay_style": choice(
        {style: {"lr_scheduler_type": style} for style in ("linear", "cosine")}
        | {"constant": {"lr_scheduler_type": "constant_with_warmup"}}
    ),
    "optimizer": choice({"adam": {}}),
    "disable_bias_linear": switch(add_bias_linear=False),
    "use_rotary_position_embeddings": switch(position_embedding_type="rope"),
    "apply_layernorm_rms": switch(normalization="RMSNorm"),
    "no_position_embedding": always_on,
    **for_keys(
        "attention_softmax_in_fp32 accumulate_allreduce_grads_in_fp32 log_throughput", always_on
    ),
    **for_keys("finetune no_load_optim no_load_rng", _without_state),
    **for_keys("use_mcore_models use_legacy_models", always_on),
    "num_layers_per_virtual_pipeline_stage": _virtual_stages,
    "attention_backend": attention,
    "apply_layernorm_1p": no_effect("the norms compute the same, with a weight that starts at 1"),
    **for_keys(
        "manual_gc* empty_unused_memory_level profile profile_*",
        no_effect("it configures Megatron's runtime"),
    ),
    **for_keys("no_save_optim no_save_rng ckpt_format", no_effect("checkpoints are Sculler's own")),
    **for_keys(
        "use_fused_swiglu use_mc2 transformer_impl",
        no_effect("the fast path has its own kernels"),
    ),
    "distributed_timeout_minutes": lambda given: {"ddp_timeout": 60 * given.read(int)},
    **for_keys("distributed_* local_rank", no_effect("torchrun sets up the processes")),
    **for_keys(
        "data_impl num_workers skip_warmup share_folder no_shared_storage no_mmap_bin_files "
        "no_create_attention_mask_in_dataloader",
        no_effect("the data is memory-mapped"),
    ),
    "dataloader_type": unsupported("order but a single shuffled one", off="single"),
    **for_keys(
        "tensorboard_log_interval tensorboard_queue_size log_*_to_tensorboard",
        no_effect("each log goes to TensorBoard"),
    ),
    "wandb_*": no_effect("set report_to, and W&B's own variables such as WANDB_PROJECT"),
    **for_keys("min_loss_scale loss_scale_window hysteresis", no_effect("torch scales the loss")),
    **for_keys("loss_scale", unsupported("fixed loss scale", "scale_loss sets the first one")),
    "moe_router_load_balancing_type": choice(
        {"aux_loss": {}, "none": {"router_aux_loss_coef": 0.0}},
        {
            kind: f"{kind} load balancing"
            for kind in ("seq_aux_loss", "global_aux_loss", "sinkhorn")
        },
    ),
    "moe_*": unsupported("flag for that MoE design", "Give a config in model_name_or_path"),
    "moe_aux_loss_coeff": _aux_loss,
    "exit_interval": unsupported("exit by steps", "Set exit_duration_in_mins"),
    "mock_data": unsupported("mock data", "Give data_path"),
    "tiktoken_pattern": no_effect("the tokenizer's files have their own pattern"),
    "rotary_percent": unsupported("partial rotary embedding", off=1.0),
    **for_keys(
        "qk_layernorm rotary_interleaved squared_relu",
        unsupported("flag for that design", "Give a config in model_name_or_path"),
    ),
    **for_keys(
        "is_instruction_dataset",
        unsupported("indexed conversations", "`sculler finetune` reads them as they are"),
    ),
}
_PREPROCESS: dict[str, Rule] = {
    "seq_length": no_effect("samples are cut when training"),
    "append_eos": renamed("append_eod"),
    "json_key": renamed("json_keys"),
    # As the other commands call them.
    "dataset_name_or_path": renamed("input"),
    "preprocessing_num_workers": renamed("workers"),
    "overwrite_output_dir": renamed("overwrite_output"),
    "handler_name": choice({"generalpretrainhandler": {}}),
    "dataset_impl": choice({"mmap": {}}),
    **for_keys(
        "partitions chunk_size keep_sequential_samples",
        no_effect("one pair of files is written, in order"),
    ),
    **for_keys("make_vocab_size_divisible_by vocab_size", no_effect("the files have no padding")),
    "split_sentences": unsupported("splitting into sentences"),
    "keep_newlines": always_on,
}
_CONVERT: dict[str, Rule] = {
    **renamed_keys(
        load_dir="model_name_or_path",
        target_tensor_parallel_size="tensor_parallel_degree",
        target_pipeline_parallel_size="pipeline_parallel_degree",
    ),
    "save_dir": _save_dir,
    "saver": _saver,
    "save_model_type": _save_model_type,
    "model_type": choice({"gpt": {}}),
    "use_mcore_models": switch(legacy_names=False),
    # The files tell all that these say.
    **for_keys("loader load_model_type add_qkv_bias add_dense_bias w_pack", always_on),
    **for_keys("megatron_path max_queue_size", no_effect("Megatron is not run")),
    "params_dtype": no_effect("weights keep their type"),
}
_TABLES = {
    "pretrain": _PRETRAIN | _TOKENIZER,
    "preprocess": _PREPROCESS | _TOKENIZER,
    "convert": _CONVERT | _TOKENIZER,
}


def rules(command: str | None) -> Mapping[str, Rule]:
    """These hold in every config of the command, since its own keys follow Megatron's."""
    return _TABLES.get(command or "", {})


def _recognizes(config: Collection[str], flags: Collection[str], command: str | None) -> bool:
    return not _SIGNS.get(command or "", set()).isdisjoint(config)


def implied_defaults(config: Config) -> Iterator[tuple[str, Any]]:
    """The defaults that come with one of Megatron's keys, in anyone's config."""
    typed, ours = config.typed, config.ours
    if _says_how_to_recompute(typed) and ours.get("do_train"):
        yield "recompute", True
    if config.command == "convert" and "loader" in typed and ours.get("saver") == "megatron":
        yield "legacy_names", typed.get("saver") in ("megatron", "legacy")
    if (
        config.command == "convert"
        and "use_mcore_models" in typed
        and ours.get("saver") == "megatron"
    ):
        yield (
            "transformer_impl",
            "local",
        )  # the flag is ModelLink's, which has no Transformer Engine


def _says_how_to_recompute(typed: Mapping[str, Any]) -> bool:
    """Megatron has no switch for gradient checkpointing. Choosing a method turns it on."""
    return bool(typed.get("recompute_method")) or typed.get("recompute_granularity") == "selective"


def _defaults(config: Config) -> Iterator[tuple[str, Any]]:
    ours = config.ours
    if config.command == "preprocess":
        yield "append_eod", False
        return
    if _says_how_to_recompute(config.typed) and ours.get("do_train", True):
        yield "recompute", True
    yield from _DEFAULTS.items()
    yield from _scoring_defaults(ours)
    if not ours.get("model_name_or_path"):
        yield from _SHAPE.items()


def _scoring_defaults(ours: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    shares = re.split("[,/]", str(ours.get("split", _SPLIT)))
    switches = [
        switch
        for switch, share in zip(("do_eval", "do_predict"), shares[1:], strict=False)
        if ours.get("do_eval", True) and not reads_as(share, 0.0)
    ]
    yield from ((switch, True) for switch in switches)
    if switches and "eval_samples" not in ours:
        yield "eval_iters", 100
    if switches and (size := ours.get("per_device_train_batch_size")):
        yield "per_device_eval_batch_size", size
    by_steps = ours.get("do_train", True) and ours.get("evaluation_strategy", "steps") == "steps"
    if "do_eval" in switches and by_steps:
        yield "eval_steps", 1000


TOOL = Tool(
    "Megatron",
    _recognizes,
    defaults=_defaults,
    differences={
        "input_dir": "Samples are drawn by the same scheme, but in another order.",
        "router_aux_loss_coef": "The balancing loss pools all layers, with a weight to match.",
        "output_dir": "The result is a Hugging Face model. `sculler convert` writes Megatron's.",
    },
)
