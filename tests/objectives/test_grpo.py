"""On the same sampled replies, GRPO's advantages, loss, gradient and logs equal TRL's."""

import copy

import pytest
import torch
from transformers import TrainerCallback

from tests.support import tiny
from tests.support.post_training import (
    END_TOKENS,
    Recorded,
    prompts,
    talker,
    trainer_for,
    varied,
)
from tests.support.preference import move
from tests.support.stock import assert_same_step, gradients, run_step, with_lora


class Moves(TrainerCallback):
    """The weights leave the reference before sampling, and move on before the second step."""

    def on_train_begin(self, args, state, control, model, **_):
        move(model)

    def on_step_end(self, args, state, control, model, **_):
        move(model)


def sometimes(completion_ids, number, **_):
    return [None if n == 1 else len(ids) / 4 for ids, n in zip(completion_ids, number, strict=True)]


def flat_on_the_first(completion_ids, number, **_):
    """The first prompt's replies have no advantage, and a few others have no reward."""
    pairs = zip(varied(completion_ids), number, strict=True)
    return [0.1 if n == 0 else reward or None for reward, n in pairs]


def trl_step(model, call, folder, rewards, keys):
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    rows = [
        {"prompt": p, "number": n} for p, n in zip(call["prompts"], call["number"], strict=True)
    ]
    args = trl.GRPOConfig(
        output_dir=folder,
        per_device_train_batch_size=len(rows),
        num_generations=4,
        max_completion_length=8,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        **keys | {"beta": 0.0},  # or it would load the reference from disk
    )
    data = datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(model, rewards, args, data, processing_class=tiny.tokenizer())
    trainer.beta, trainer.ref_model = keys.get("beta", 0.0), copy.deepcopy(model)
    trainer._generate_single_turn = lambda *_, **__: (call["completion_ids"], None, None)
    trainer.current_gradient_accumulation_steps = 1
    move(model).train()
    inputs = trainer._generate_and_score_completions(rows)
    if keys.get("num_iterations"):
        move(model)
    loss = trainer.compute_loss(model, inputs)
    loss.backward()
    return (loss.item(), gradients(model)), {k: v[-1] for k, v in trainer._metrics["train"].items()}


def assert_close(ours, theirs):
    """The loss may be near 0, so its error is measured against 1."""
    assert ours[0] == pytest.approx(theirs[0], abs=1e-6, rel=1e-5)
    assert_same_step((1, ours[1]), (1, theirs[1]))


TWICE = {"num_iterations": 2, "epsilon": 0.05}
CASES = [
    {"loss_type": "dapo", "temperature": 0.6, "reward_weights": [1.0, -0.5]},
    {"loss_type": "grpo", "beta": 0.3, "epsilon_high": 0.1, "temperature": 0.6} | TWICE,
    {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.3, "use_bias_correction_kl": False},
    {"loss_type": "grpo", "importance_sampling_level": "sequence", "beta": 0.1} | TWICE,
    {"loss_type": "dapo", "mask_truncated_completions": True, "scale_rewards": "batch"},
    {"loss_type": "grpo", "mask_truncated_completions": True},
    {"loss_type": "bnpo", "delta": 1.06} | TWICE,
]


@pytest.mark.parametrize("keys", CASES, ids=lambda keys: "-".join(map(str, keys.values())))
def test_a_step_equals_trl(keys, tmp_path):
    rewards = [flat_on_the_first, *[sometimes] * ("reward_weights" in keys)]
    model, recorded, own = talker(), Recorded(rewards[0]), dict(keys)
    start, sampling = copy.deepcopy(model), {"temperature": own.pop("temperature", 1.0)}
    own |= {"reward_funcs": [recorded, *rewards[1:]], "max_steps": keys.get("num_iterations", 1)}
    ours = trainer_for(model, prompts(), tmp_path / "out", "grpo", sampling, None, [Moves()], **own)
    _, found = run_step(ours)
    (call,), logged = recorded.calls, ours.state.log_history[-2]
    expected, metrics = trl_step(start, call, tmp_path, rewards, keys)
    assert_close((logged["loss"], found), expected)

    names = ["reward", "reward_std", "completions/mean_length", "completions/clipped_ratio"]
    names += ["kl"] * ("beta" in keys) + ["rewards/sometimes/mean"] * len(rewards[1:])
    if "importance_sampling_level" not in keys:  # TRL then counts replies, and we count tokens
        names.append("clip_ratio/region_mean")
    assert {n: logged[n] for n in names} == pytest.approx({n: metrics[n] for n in names}, abs=1e-5)
    assert 0 < logged["completions/clipped_ratio"] < 1
    assert (logged["clip_ratio/region_mean"] > 0) == ("num_iterations" in keys)


def step_of(folder, lora=False, **keys):
    model = with_lora(talker()) if lora else talker()
    keys = {"reward_funcs": [flat_on_the_first], "loss_type": "dr_grpo"} | keys
    trainer = trainer_for(model, prompts(), folder, "grpo", callbacks=[Moves()], **keys)
    return run_step(trainer), trainer


@pytest.mark.parametrize(
    "keys",
    [
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 12},
        {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4, "fast_path": False},
        {"rollout_batch_size": 3, "recompute": True},
    ],
    ids=str,
)
def test_the_step_does_not_depend_on_its_batches(keys, tmp_path):
    whole, _ = step_of(tmp_path / "whole", lora=True, beta=0.2)
    assert_close(step_of(tmp_path / "split", lora=True, beta=0.2, **keys)[0], whole)


def test_a_prompt_is_computed_once_and_not_at_all_without_advantage(tmp_path):
    recorded = Recorded(lambda completion_ids, number, **_: [n and x for x, n in enumerate(number)])
    keys = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
    _, trainer = step_of(tmp_path, reward_funcs=[recorded], **keys)
    (call,) = recorded.calls
    rows = zip(call["number"], call["prompts"], call["completion_ids"], strict=True)
    kept = [row for row in rows if row[0]]
    asked = sum(len(tiny.tokenizer().encode(prompt)) for prompt in {row[1] for row in kept})
    assert trainer.results["train_samples"] == 8
    assert trainer.results["train_computed_tokens"] <= asked + sum(len(r[2]) - 1 for r in kept)


def test_the_loss_has_the_samplers_log_probabilities(tmp_path):
    trainer = trainer_for(talker(), prompts(), tmp_path, "grpo", {"temperature": 0.6}, beta=0.1)
    batches, loss = [], trainer.criterion.loss
    trainer.criterion.loss = lambda batch, scale: batches.append(batch) or loss(batch, scale)
    trainer.train()
    learned = [x for batch in batches for reply in batch.members for x in reply.reference_logprobs]
    # The logged entropy is the mean of what the sampler gave.
    assert trainer.state.log_history[0]["entropy"] == pytest.approx(-sum(learned) / len(learned))


def test_the_generation_config_does_not_narrow_the_sampling(tmp_path):
    def replies(folder, **config):
        model, recorded = talker(), Recorded()
        model.generation_config.update(**config)
        trainer_for(model, prompts(1), tmp_path / folder, "grpo", reward_funcs=[recorded]).train()
        return recorded.calls[0]["completion_ids"]

    narrowed = replies("narrow", do_sample=True, top_k=1, temperature=0.1, repetition_penalty=9.0)
    assert len(set(map(tuple, narrowed))) == 4 and narrowed == replies("plain")


def test_any_end_token_finishes_a_reply(tmp_path):
    _, trainer = step_of(tmp_path, reward_funcs=[recorded := Recorded()])
    ends = [tokens[-1] for tokens in recorded.calls[0]["completion_ids"]]
    assert set(ends) & set(END_TOKENS[1:])
    cut = sum(end not in (*END_TOKENS, 2) for end in ends) / len(ends)
    assert trainer.state.log_history[0]["completions/clipped_ratio"] == pytest.approx(cut)


def test_a_step_whose_replies_are_all_masked_has_loss_0_and_warns(tmp_path):
    keys = {"mask_truncated_completions": True, "max_completion_length": 1, "beta": 0.1}
    trainer = trainer_for(tiny.model(), prompts(), tmp_path, "grpo", **keys)
    loss, found = run_step(trainer)
    assert loss == 0 and found and not any(map(torch.any, found.values()))
    assert "Every reply was cut off. Raise max_completion_length" in trainer.fallbacks[-1]


def test_equal_rewards_warn(tmp_path):
    (loss, _), trainer = step_of(tmp_path, reward_funcs=[lambda prompts: [0.1] * len(prompts)])
    assert loss == 0 and trainer.state.log_history[0]["frac_reward_zero_std"] == 1
    assert "all got the same reward" in trainer.fallbacks[-1]
