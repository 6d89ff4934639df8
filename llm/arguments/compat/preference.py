"""Other tools' keys for DPO, KTO and reward models, and the configs of TRL and PaddleNLP."""

from collections.abc import Collection, Iterator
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
    reads_as,
    renamed,
    renamed_keys,
    switch,
    unsupported,
)

_PREFERENCE_STAGES = ("dpo", "kto", "rm")
_OTHER_REFERENCE = "The reference is the model that the run starts from, with its lora_path"


def _in_stages(stages: Collection[str], rule: Rule) -> Rule:
    """LLaMA-Factory parses every stage's keys, and each stage reads only its own."""

    def checked(given: GivenKey) -> Meaning:
        stage = spellings.stage_of(given.others)
        return rule(given) if stage in stages else f"stage is {stage}"

    return checked


def _pref_ftx(given: GivenKey) -> Meaning:
    if spellings.stage_of(given.others) == "kto":
        return unsupported("cross-entropy term in KTO")(given)
    return {"sft_loss_ratio": given.value}


def _ref_model(given: GivenKey) -> Meaning:
    """These keys may only name the model and the adapter that the run starts from anyway."""

    def named(*keys: str) -> list[str]:
        return next(filter(None, (given.other(key, list[str]) for key in keys)), [])

    is_same_model = named("ref_model") in ([], named("model_name_or_path", "model"))
    adapter = named("lora_path", "adapter_name_or_path", "adapters")
    if is_same_model and named("ref_model_adapters", "ref_adapters") == adapter:
        return {}
    return unsupported("separate reference model", _OTHER_REFERENCE)(given)


RULES: dict[str, Rule] = {
    # LLaMA-Factory
    "pref_beta": _in_stages(("dpo", "kto"), renamed("beta")),
    "pref_loss": _in_stages(("dpo",), renamed("loss_type")),
    "pref_bco_weight": _in_stages(("dpo",), unsupported("BCO term with a running baseline")),
    "pref_ftx": _in_stages(("dpo", "kto"), _pref_ftx),
    "dpo_label_smoothing": _in_stages(("dpo",), renamed("label_smoothing")),
    "kto_chosen_weight": _in_stages(("kto",), renamed("desirable_weight")),
    "kto_rejected_weight": _in_stages(("kto",), renamed("undesirable_weight")),
    **for_keys(
        "ref_model ref_model_adapters ref_adapters", _in_stages(("dpo", "kto", "grpo"), _ref_model)
    ),
    "ref_model_quantization_bit": no_effect("the reference has the trained model's precision"),
    **for_keys("ppo_* reward_model*", no_effect("it is for PPO")),
    # ms-swift
    "rlhf_type": choice(
        {stage: {"stage": stage} for stage in (*_PREFERENCE_STAGES, "grpo")}
        | {"gkd": {"stage": "distill"}}
        | {loss: {"stage": "dpo"} for loss in ("orpo", "simpo", "cpo")},  # see swift.py's defaults
        {"ppo": "PPO"},
    ),
    "rpo_alpha": renamed("sft_loss_ratio"),
    # PaddleNLP
    "pref_loss_ratio": lambda given: {"loss_weights": [given.read(float)]},
    "ref_model_update_steps": unsupported("reference that follows the trained model", off=-1),
    "regularization": renamed("reward_regularization"),
    "normalize_score_during_training": unsupported("running normalization of rewards"),
    "normalizer_*": no_effect("rewards are not normalized"),
    # TRL
    "sync_ref_model": unsupported("reference that follows the trained model"),
    **for_keys("ref_model_mixup_alpha ref_model_sync_steps", no_effect("sync_ref_model is off")),
    "precompute_ref_log_probs": always_on,
    "precompute_ref_batch_size": no_effect("the reference's pass chooses its own batches"),
    "f_divergence_type": unsupported("divergence but reverse_kl", off="reverse_kl"),
    **for_keys("f_alpha_divergence_coef discopop_tau", no_effect("its loss is not used")),
    "use_weighting": unsupported("WPO weighting"),
    "cpo_alpha": renamed("sft_loss_ratio"),
}


def llamafactory_defaults(config: Config) -> Iterator[tuple[str, Any]]:
    ours = config.ours
    if ours.get("stage") == "dpo":
        if ours.get("sft_loss_ratio") or "orpo" in ours.get("loss_type", ()):
            yield "sft_loss_average", "replies"
        if "ld_alpha" in ours:
            yield "ld_reference", False


def _paddle_loss(given: GivenKey) -> Meaning:
    if spellings.stage_of(given.others) == "rm":
        return choice({"sequence-wise": {}}, {"token-wise": "reward loss on every token"})(given)
    if given.value == "orpo":  # there, pref_loss_ratio weighs the odds term, and beta does not
        return {"loss_type": ["or"], "sft_loss_ratio": 1.0}
    return {"loss_type": given.value}


def _paddle_sft_ratio(given: GivenKey) -> Meaning:
    is_orpo = given.others.get("loss_type") == "orpo"
    return "ORPO sets it to 1" if is_orpo else {"sft_loss_ratio": given.value}


# PaddleFormers has kept PaddleNLP's meaning of these keys.
PADDLE_LOSS_RULES: dict[str, Rule] = {
    "loss_type": _paddle_loss,
    "sft_loss_ratio": _paddle_sft_ratio,
}


def _paddle_defaults(config: Config) -> Iterator[tuple[str, Any]]:
    yield from {"max_length": 4096, "long_rows": "truncate"}.items()
    # Only its older script for reward models does not pack.
    if {"train_datasets", "normalizer_type"}.isdisjoint(config.typed):
        yield "zero_padding", True
        yield "src_length", min(2048, config.ours.get("max_length", 4096) // 2)


def _is_paddles(config: Collection[str], flags: Collection[str], command: str | None) -> bool:
    signs = {"dev_dataset_path", "max_prompt_len", "train_datasets", "normalizer_type"}
    return not signs.isdisjoint(config)


PADDLENLP = Tool(
    "PaddleNLP",
    _is_paddles,
    {
        **for_keys("train_dataset_path train_datasets", renamed("dataset")),
        **for_keys("dev_dataset_path eval_datasets", renamed("eval_dataset")),
        "max_prompt_len": renamed("src_length"),
        **PADDLE_LOSS_RULES,
        "lora_alpha": lambda given: {"lora_alpha": given.value} if given.read(float) > 0 else {},
    },
    _paddle_defaults,
    differences={
        "max_length": "It limits the prompt with one reply, not with both.",
        "sft_loss_ratio": "The cross-entropy is a mean over the step, not over each micro-batch.",
    },
)


def _trl_smoothing(given: GivenKey) -> Meaning:
    losses = given.other("loss_type", list[str], ["sigmoid"])
    if not given.read(float) or {"robust", "simpo"} & {*losses}:
        return {"label_smoothing": given.value}
    return "TRL's sigmoid loss does not read it"


def _trl_dtype(given: GivenKey) -> Meaning:
    """TRL computes in bf16 by default, on weights of any dtype."""
    if given.value == "float32" and given.command == "finetune":
        return {"fp16_opt_level": "O1"}
    return spellings.model_dtype(given)


def _trl_split(usual: str) -> Rule:
    return unsupported("choice of split by this key", "Name it in a dataset_info.json", off=usual)


def _trl_defaults(config: Config) -> Iterator[tuple[str, Any]]:
    ours, stage = config.ours, config.ours.get("stage", "sft")
    yield from post_training.trl_defaults(config)
    yield from {"do_train": True, "recompute": True, "logging_steps": 10}.items()
    if stage != "grpo":
        yield "max_length", 1024
    yield "learning_rate", {"sft": 2e-5, "rm": 1e-4}.get(stage, 1e-6)
    yield "long_rows", "drop" if stage == "rm" else "truncate"
    if ours.get("max_steps", -1) < 0:
        yield "num_train_epochs", 3.0
    if not ours.get("fp16"):
        yield "bf16", True
    if stage in _PREFERENCE_STAGES:
        yield "plain_text_prompts", True
    if ours.get("lora"):
        yield from {"lora_rank": 16, "lora_alpha": 32.0}.items()
        if stage == "sft" or reads_as(ours.get("disable_dropout"), False):
            yield "lora_dropout", 0.05


def _is_trls(config: Collection[str], flags: Collection[str], command: str | None) -> bool:
    signs = {"dataset_name", "use_peft", "lora_r", "precompute_ref_log_probs", "f_divergence_type"}
    return (
        command == "finetune"
        and not signs.isdisjoint(config)
        and "dataset_name_or_path" not in config
    )


TRL = Tool(
    "TRL",
    _is_trls,
    {
        **renamed_keys(dataset_name="dataset_name_or_path", dataset_config="task_name"),
        **renamed_keys(use_peft="lora", lora_r="lora_rank", dataset_streaming="lazy"),
        **renamed_keys(
            lora_modules_to_save="additional_target", chat_template_path="chat_template"
        ),
        "dataset_train_split": _trl_split("train"),
        "dataset_test_split": no_effect("the dev split is the one that is evaluated"),
        "label_smoothing": _trl_smoothing,
        "max_new_tokens": post_training.trl_max_new_tokens,
        "truncation_mode": no_effect("long_rows says how a row is cut"),
        "lora_task_type": always_on,  # it follows from the stage
        "load_in_4bit": switch(weight_quantize_algo="nf4"),
        "load_in_8bit": switch(weight_quantize_algo="weight_only_int8"),
        "use_bnb_nested_quant": renamed("weight_double_quant"),
        "attn_implementation": spellings.attention,
        **for_keys("dtype torch_dtype", _trl_dtype),
        "activation_offloading": no_effect("recompute saves that memory"),
        "model_init_kwargs": unsupported("such key", "Use the model's own keys"),
        **for_keys("pad_token eos_token", unsupported("such key", "Set it in the tokenizer")),
    },
    _trl_defaults,
    differences={
        "stage": "A reply's loss ends at its end token, without the newline that may follow.",
        "max_length": "A long pair loses the start of its prompt before the end of its replies.",
    },
)
