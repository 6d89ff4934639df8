"""The keys of GRPO and distillation, in our spelling and in other tools'."""

import json

import pytest

from llm.arguments.commands.finetune import parse_finetune
from llm.errors import InputError

OURS = {"model_name_or_path": "a/b", "dataset_name_or_path": __file__, "do_train": True}
GRPO = OURS | {"stage": "grpo", "reward_funcs": "numeric"}
DISTILL = OURS | {"stage": "distill", "teacher_model_name_or_path": "c/d"}
TRL = {"model_name_or_path": "a/b", "dataset_name": __file__}
SWIFT = {"model": "a/b", "dataset": __file__, "lora_dropout": 0}
PADDLENLP = {"actor_model_name_or_path": "a/b", "train_datasets": __file__, "do_train": 1}
PADDLENLP |= {"rl_algorithm": "grpo", "use_rm_server": True, "reward_server": "http://a.invalid"}


@pytest.fixture
def parse(tmp_path):
    def parse(keys):
        (file := tmp_path / "config.json").write_text(json.dumps({"output_dir": "out"} | keys))
        run = parse_finetune([str(file)])
        values = run.data.to_dict() | run.sampling.to_dict() | run.training.to_dict()
        return values, dict(run.training.unused())

    return parse


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (GRPO | {"temperature": 0.7, "stop_strings": "\n"}, {"beta": 0, "temperature": 0.7}),
        (DISTILL | {"beta": 0.1, "temperature": 2}, {"beta": 0.1, "lmbda": 0}),
        (OURS | {"stage": "distill", "do_qat": True}, {"teacher_model_name_or_path": "a/b"}),
        (
            TRL | {"stage": "grpo", "reward_funcs": ["numeric"], "scale_rewards": False},
            {"scale_rewards": "none", "num_generations_eval": 8, "plain_text_prompts": True},
        ),
        (
            TRL | {"stage": "grpo", "reward_funcs": "numeric", "reward_model_name_or_path": "e/f"},
            {"reward_funcs": ["numeric", "e/f"], "learning_rate": 1e-6},
        ),
        (TRL | {"stage": "distill", "teacher_model_name_or_path": "c/d"}, {"lmbda": 1, "beta": 1}),
        (
            TRL | {"stage": "gkd", "teacher_model_name_or_path": "c/d", "lmbda": 0.5},
            {"beta": 0.5, "temperature": 0.9, "distill_temperature": 1},
        ),
        (
            SWIFT | {"rlhf_type": "grpo", "reward_model": "e/f", "top_k": -1, "overlong_filter": 1},
            {"beta": 0.04, "loss_type": ["grpo"], "mask_truncated_completions": True, "top_k": 0},
        ),
        (
            SWIFT | {"rlhf_type": "gkd", "teacher_model": "c/d", "sft_alpha": 0.2},
            {"stage": "distill", "lmbda": 0.5, "sft_loss_ratio": 0.2, "temperature": 0.9},
        ),
        (
            PADDLENLP | {"rollout_n": 4, "global_batch_size": 6, "kl_loss_coeff": 0.001},
            {"num_generations": 4, "gradient_accumulation_steps": 3, "beta": 0.001},
        ),
        (
            PADDLENLP | {"update_iters": 2, "clip_range_ratio_high": 0.28, "label_key": "label"},
            {"epsilon_high": 0.28, "columns": {"prompt": "src", "response": "label"}},
        ),
    ],
)
def test_each_tools_keys(parse, keys, expected):
    values, unused = parse(keys)
    assert {name: values[name] for name in expected} == expected and not unused


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (OURS | {"stage": "grpo"}, "needs reward_funcs"),
        (OURS | {"stage": "distill"}, "teacher_model_name_or_path is required"),
        (OURS | {"stage": "dpo", "beta": 0}, "must be above 0"),
        (DISTILL | {"beta": 2}, r"from 0 \(forward KL\) to 1"),
        (DISTILL | {"lmbda": 0.5, "lazy": True, "max_steps": 1}, "lazy cannot be used"),
        (GRPO | {"reward_funcs": "accuracy"}, "there is no reward or folder 'accuracy'"),
        (GRPO | {"reward_funcs": "rewards.py"}, "names no function"),
        (GRPO | {"reward_funcs": "http://me:secret@a.invalid"}, "URL with a password"),
        (GRPO | {"reward_weights": [1, 2]}, "one for each"),
        (GRPO | {"per_device_train_batch_size": 12}, "12 replies .* multiple of num_generations"),
        (GRPO | {"ignore_empty_think": True}, "would turn thinking off"),
        (GRPO | {"top_k": 1}, "is greedy"),
        (GRPO | {"temperature": 0}, "above 0"),
        (GRPO | {"loss_type": "sigmoid"}, "stage grpo has only dapo"),
        (GRPO | {"nproc_per_node": 2, "tensor_parallel_degree": 2}, "Use sharding"),
        (GRPO | {"steps_per_generation": 4}, "several steps at once"),
        (PADDLENLP | {"rl_algorithm": "ppo"}, "no PPO"),
    ],
)
def test_what_cannot_run_is_refused(parse, keys, message):
    with pytest.raises(InputError, match=message) as error:
        parse(keys)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        (GRPO | {"epsilon": 0.1, "lmbda": 1, "max_new_tokens": 9}, "epsilon lmbda max_new_tokens"),
        (DISTILL | {"top_p": 0.9, "max_completion_length": 9}, "top_p max_completion_length"),
        (OURS | {"reward_funcs": "numeric", "use_vllm": True}, "reward_funcs use_vllm"),
    ],
)
def test_a_key_without_effect_is_named(parse, keys, names):
    assert parse(keys)[1].keys() == set(names.split())
