"""Other tools' keys for GRPO and distillation, and PaddleNLP's GRPO configs."""

from collections.abc import Collection, Iterator
from typing import Any

from llm.arguments.compat import spellings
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
    reads_as,
    renamed,
    renamed_keys,
    unsupported,
)

_OWN_ENGINE = no_effect("replies are sampled by Sculler's own engine")
_METHOD_IS_OFF = no_effect("their method is off")
_ONE_ROUND = "Each step samples its own replies, or num_iterations steps share them"


def _reward_model(given: GivenKey) -> Meaning:
    """A reward model is one more entry of `reward_funcs`, after any others."""
    if spellings.stage_of(given.others) != "grpo":
        return "it is for PPO"
    return {"reward_funcs": _all_rewards(given)}


def _all_rewards(given: GivenKey) -> list[str]:
    keys = ("reward_funcs", "reward_model", "reward_model_name_or_path")
    return [entry for key in keys for entry in given.other(key, list[str], []) if entry]


def _reward_funcs(given: GivenKey) -> Meaning:
    has_model = given.others.get("reward_model") or given.others.get("reward_model_name_or_path")
    return {"reward_funcs": _all_rewards(given) if has_model else given.value}


def _scale_rewards(given: GivenKey) -> Meaning:
    """TRL also takes a bool."""
    word = str(given.value).lower()
    return {"scale_rewards": {"true": "group", "false": "none"}.get(word, given.value)}


def _replies_per_step(given: GivenKey) -> int:
    size = given.other("per_device_train_batch_size", int, 8)
    return size * given.other("gradient_accumulation_steps", int, 1)


def _steps_per_generation(given: GivenKey) -> Meaning:
    """TRL counts these steps in micro-batches."""
    usual = given.other("gradient_accumulation_steps", int, 1)
    if given.key == "generation_batch_size":
        usual = _replies_per_step(given) * processes(given.others)
    return unsupported("sampling for several steps at once", _ONE_ROUND, off=usual)(given)


RULES: dict[str, Rule] = {
    "reward_funcs": _reward_funcs,
    **for_keys("reward_model reward_model_name_or_path", _reward_model),
    "scale_rewards": _scale_rewards,
    # TRL
    **for_keys("steps_per_generation generation_batch_size", _steps_per_generation),
    **for_keys(
        "use_vllm vllm_* use_transformers_* transformers_continuous_batching_config "
        "cache_implementation",
        _OWN_ENGINE,
    ),
    "vllm_structured_outputs_regex": unsupported("constrained sampling in training"),
    **for_keys(
        "log_completions num_completions_to_print log_unique_prompts log_completions_hub_repo",
        no_effect("some replies are saved in rollouts.jsonl"),
    ),
    "shuffle_dataset": unsupported("order but a shuffled one", off=True),
    "top_entropy_quantile": unsupported("choice of tokens by entropy", off=1.0),
    **for_keys("entropy_coef entropy_coeff use_adaptive_entropy", unsupported("entropy bonus")),
    "off_policy_mask_threshold": unsupported("masking of off-policy replies"),
    "multi_objective_aggregation": unsupported(
        "separate normalization of each reward", off="sum_then_normalize"
    ),
    "max_tool_calling_iterations": unsupported("tool calls in training"),
    "cast_lm_head_to_fp32": no_effect("the head has the run's precision"),
    "seq_kd": unsupported(
        "sampling from the teacher", "Write its replies with `sculler generate` first"
    ),
    "teacher_model_init_kwargs": unsupported("such key", "Use teacher_weight_quantize_algo"),
    "teacher_model_revision": unsupported("such key", "Download that revision", off="main"),
    **for_keys("sapo_* vespo_* entropy_coef_* entropy_target", _METHOD_IS_OFF),
    # ms-swift
    **renamed_keys(teacher_model="teacher_model_name_or_path", sft_alpha="sft_loss_ratio"),
    "overlong_filter": renamed("mask_truncated_completions"),
    **for_keys(
        "teacher_adapters reward_adapters", unsupported("such key", "Name the adapter as the model")
    ),
    **for_keys("dynamic_sample dynamic_sampling", unsupported("resampling of uniform groups")),
    "advantage_estimator": unsupported("advantage but GRPO's", off="grpo"),
    "kl_in_reward": unsupported("KL penalty in the reward", "Use beta"),
    "gkd_logits_topk": unsupported("loss on the top tokens alone"),
    "teacher_model_server": unsupported("teacher on a server", "Set teacher_model"),
    **for_keys("multi_turn_scheduler use_gym_env", unsupported("multi-turn sampling")),
    "log_entropy": always_on,
    **for_keys("sleep_level async_generate move_model_batches", _OWN_ENGINE),
    **for_keys(
        "offload_model offload_optimizer offload_teacher_model teacher_deepspeed",
        no_effect("everything stays on the device"),
    ),
    **for_keys("max_resample_times max_gen_batches", _METHOD_IS_OFF),
}


def trl_max_new_tokens(given: GivenKey) -> Meaning:
    """It is GKD's name for the limit of a sample."""
    is_gkd = spellings.stage_of(given.others) == "distill"
    return {"max_completion_length" if is_gkd else "max_new_tokens": given.value}


def trl_defaults(config: Config) -> Iterator[tuple[str, Any]]:
    """With `lmbda`, a config is GKDTrainer's. Without it, it is DistillationTrainer's."""
    ours = config.ours
    if ours.get("stage") == "grpo":
        yield "num_generations_eval", ours.get("num_generations", 8)
        yield "plain_text_prompts", True
    elif ours.get("stage") == "distill" and "lmbda" in ours:
        yield from {"beta": 0.5, "distill_temperature": 1.0, "learning_rate": 2e-5}.items()
        if ours["lmbda"]:
            yield from {"temperature": 0.9, "max_completion_length": 128}.items()
    elif ours.get("stage") == "distill":
        yield from {"beta": 1.0, "lmbda": 1.0, "plain_text_prompts": True}.items()


def swift_defaults(config: Config) -> Iterator[tuple[str, Any]]:
    stage = config.ours.get("stage")
    if stage == "grpo":
        yield from {"beta": 0.04, "loss_type": ["grpo"], "use_bias_correction_kl": False}.items()
    elif stage == "distill":
        yield from {"beta": 0.5, "lmbda": 0.5}.items()
    if stage in ("grpo", "distill"):
        yield "temperature", 0.9
    if stage == "grpo" or (stage == "distill" and config.ours.get("lmbda") == 1):
        yield "ignore_empty_think", False


def _paddle_rewards(given: GivenKey) -> Meaning:
    uses_server = given.other("use_rm_server", bool, False)
    if given.key != ("reward_server" if uses_server else "reward_model_name_or_path"):
        return {} if not given.value else f"use_rm_server is {str(uses_server).lower()}"
    return (
        "reward_funcs is set" if "reward_funcs" in given.others else {"reward_funcs": [given.value]}
    )


def _paddle_generations(given: GivenKey) -> int:
    return given.other("rollout_n", int) or given.other("num_return_sequences", int, 8)


def _paddle_global_batch(given: GivenKey) -> Meaning:
    """PaddleNLP counts prompts here, and we count replies."""
    if (prompts := given.read(int)) < 1:
        return {}
    replies = prompts * _paddle_generations(given)
    return spellings.RULES["global_batch_size"](
        GivenKey(given.key, replies, given.others, given.fields, given.command)
    )


def _paddle_mini_batch(given: GivenKey) -> Meaning:
    is_whole = given.read(int) in (-1, given.other("global_batch_size", int))
    return {} if is_whole else unsupported("sampling for several steps at once", _ONE_ROUND)(given)


def _paddle_prompt_batch(given: GivenKey) -> Meaning:
    is_one_step = given.read(int) * _paddle_generations(given) == _replies_per_step(given)
    return {} if is_one_step else "each step samples as many replies as it learns on"


def _paddle_column(part: str, usual: str) -> Rule:
    def rule(given: GivenKey) -> Meaning:
        answer = given.others.get("response_key") or given.others.get("label_key") or "tgt"
        columns = {"prompt": given.others.get("prompt_key") or "src", "response": answer}
        return {} if columns[part] == usual else {"columns": columns}

    return rule


def _paddle_epsilon(given: GivenKey) -> Meaning:
    if given.key == "clip_range_ratio" and given.others.get("clip_range_ratio_low") is not None:
        is_high = given.others.get("clip_range_ratio_high") is None
        return {"epsilon_high": given.value} if is_high else {}
    if given.key == "clip_range_ratio_high" and reads_as(given.value, 0.2):
        low = given.other(
            "clip_range_ratio_low", float, given.other("clip_range_ratio", float, 0.2)
        )
        return {} if low == 0.2 else {"epsilon_high": given.value}
    return {"epsilon_high" if given.key.endswith("_high") else "epsilon": given.value}


def _paddle_schedule(given: GivenKey) -> Meaning:
    floor = given.other("min_learning_rate", float)
    is_floored = floor and given.others.get("lr_scheduler_type") == "cosine"
    if given.key == "lr_scheduler_type":
        return {given.key: "cosine_with_min_lr" if is_floored else given.value}
    return (
        {"lr_scheduler_kwargs": {"min_lr": floor}} if is_floored else "the schedule is not cosine"
    )


def _paddle_defaults(config: Config) -> Iterator[tuple[str, Any]]:
    yield from {"stage": "grpo", "loss_type": ["bnpo"], "long_rows": "truncate"}.items()
    # Its rows have the chat template applied already.
    yield from {"plain_text_prompts": True, "already_templated": True}.items()
    if config.ours.get("beta"):
        yield "use_bias_correction_kl", False


def _is_paddles(config: Collection[str], flags: Collection[str], command: str | None) -> bool:
    return not {"actor_model_name_or_path", "rl_algorithm"}.isdisjoint(config)


PADDLENLP = Tool(
    "PaddleNLP",
    _is_paddles,
    {
        "rl_algorithm": choice(
            {"grpo": {"stage": "grpo"}}, {"ppo": "PPO", "reinforce_plus_plus": "REINFORCE++"}
        ),
        **renamed_keys(actor_model_name_or_path="model_name_or_path", kl_loss_coeff="beta"),
        **renamed_keys(train_datasets="dataset", eval_datasets="eval_dataset"),
        **renamed_keys(max_dec_len="max_completion_length", update_iters="num_iterations"),
        **for_keys("num_return_sequences rollout_n", renamed("num_generations")),
        "rollout_max_num_seqs": renamed("rollout_batch_size"),
        "reward_funcs": renamed("reward_funcs"),
        **for_keys("reward_server reward_model_name_or_path", _paddle_rewards),
        "use_rm_server": always_on,  # the rule for those two reads it
        "prompt_key": _paddle_column("prompt", "src"),
        **for_keys("response_key label_key", _paddle_column("response", "tgt")),
        # An example here is a prompt with a stand-in reply of one token, and its end token.
        "max_prompt_len": lambda given: {"max_length": given.read(int) + 2},
        "max_length": lambda given: (
            "max_prompt_len and max_dec_len are the limits"
            if "max_prompt_len" in given.others
            else {"max_length": given.value}
        ),
        "global_batch_size": _paddle_global_batch,
        **for_keys("mini_batch_size global_mini_batch_size", _paddle_mini_batch),
        "per_device_prompt_batch_size": _paddle_prompt_batch,
        **for_keys("clip_range_ratio clip_range_ratio_low clip_range_ratio_high", _paddle_epsilon),
        **for_keys("lr_scheduler_type min_learning_rate", _paddle_schedule),
        "kl_coeff": unsupported("KL penalty in the reward", "Use kl_loss_coeff"),
        "pg_loss_coeff": unsupported("weight for the policy loss", off=1.0),
        "enable_overlong_reward_buffer": unsupported("length penalty", "Add a reward function"),
        **for_keys("quant_type rollout_quant_type", no_effect("sampling uses the trained weights")),
        "min_dec_len": no_effect("a reply may end at any length", off=1),
        "dataloader_drop_last": no_effect("every row is used"),
        **for_keys(
            "normalize_advantage normalize_reward",
            no_effect("advantages are normalized within each group"),
        ),
        "clip_range_score": no_effect("rewards and the KL penalty are not clipped"),
        **for_keys(
            "clip_range_value per_device_value_batch_size ptx_coeff", no_effect("it is for PPO")
        ),
        **for_keys("overlong_reward_buffer overlong_penalty_factor", _METHOD_IS_OFF),
        **for_keys("balance_batch use_remove_padding", always_on),
        "global_gen_batch_size": no_effect("each step samples its own replies", off=-1),
        **for_keys(
            "per_device_rollout_batch_size per_device_logprob_batch_size "
            "per_device_reward_batch_size use_fusemt eval_mode rollout_use_dynamic_insert "
            "rollout_continue_batching_batch_size",
            _OWN_ENGINE,
        ),
        **for_keys(
            "fused_linear offload_level use_fp32_compute wandb_http_proxy",
            no_effect("it configures Paddle's runtime"),
        ),
    },
    _paddle_defaults,
    differences={
        "loss_type": "The loss is a mean over the tokens of the step, not of each micro-batch.",
        "reward_funcs": "If the reward server fails, the run saves and stops. It gives no zeros.",
    },
)
