"""Pre-training flags mean what they mean in Megatron, where our own keys come close but differ."""

import json

import pytest
from safetensors.torch import load_file

from llm.arguments.commands.pretrain import parse_pretrain
from llm.errors import InputError
from llm.pretraining.preflight import prepare
from llm.pretraining.schedule import lr_factor
from tests.checkpoint.test_resume import stop_at
from tests.pretraining.test_pretrain import logged
from tests.support import tiny


@pytest.fixture
def megatron(pretrain):
    ours = ("max_steps", "per_device_train_batch_size", "gradient_accumulation_steps")
    pretrain.keys |= dict.fromkeys((*ours, "num_query_groups"))
    pretrain.keys |= {"train_iters": 4, "micro_batch_size": 2}
    return pretrain


def test_load_goes_on_in_another_folder(megatron, tmp_path):
    stop_at(megatron, 2)
    assert "at step 2" in megatron.run(load=megatron.out, output_dir=tmp_path / "next")
    megatron.run(output_dir=tmp_path / "unbroken")
    assert megatron.weights(tmp_path / "next") == megatron.weights(tmp_path / "unbroken")

    megatron.run(load=megatron.out, finetune=True, output_dir=tmp_path / "anew")
    anew, unbroken = (megatron.record(tmp_path / name) for name in ("anew", "unbroken"))
    assert logged(anew, "consumed_samples") == [2, 4, 6, 8]
    assert logged(anew, "loss")[0] < logged(unbroken, "loss")[0] - 0.1

    printed = megatron.run(load=megatron.out, no_load_optim=True)
    assert "no_load_optim (the run resumes with all its state)" in printed


@pytest.mark.parametrize(("key", "peak"), [("warmup_ratio", 100), ("lr_warmup_fraction", 50)])
def test_each_share_of_warmup_has_its_own_base(pretrain, key, peak):
    run = parse_pretrain(pretrain.argv(max_steps=1000, decay_steps=500, **{key: 0.1}))
    assert max(range(1000), key=lr_factor(run.training, run.schedule)) == peak
    with pytest.raises(InputError, match="set the same thing"):
        parse_pretrain(pretrain.argv(warmup_samples=8, **{key: 0.1}))


def test_scoring_has_megatrons_sizes(megatron):
    run = parse_pretrain(megatron.argv())
    assert (run.training.eval_steps, run.corpus.eval_iters) == (1000, 100)
    assert run.training.per_device_eval_batch_size == 2
    ranks = {"world_size": 3, "dry_run": True}
    assert len(prepare(parse_pretrain(megatron.argv(eval_iters=2, **ranks))).splits["dev"]) == 12
    assert parse_pretrain(megatron.argv(eval_samples=5)).corpus.eval_iters is None


def test_attention_dropout_reaches_a_gpt2_config(pretrain, tmp_path):
    tiny.model("gpt2").config.save_pretrained(tmp_path / "gpt2")
    sizes = dict.fromkeys(("num_layers", "hidden_size", "num_attention_heads", "num_query_groups"))
    pretrain.run(**sizes, model_name_or_path=tmp_path / "gpt2", attention_dropout=0.25)
    assert json.loads((pretrain.out / "config.json").read_text())["attn_pdrop"] == 0.25


def test_a_batch_size_schedule_counts_tokens(megatron):
    # Samples have 24 tokens, so the sizes change after 4 and after 10 samples.
    megatron.run(step_batch_size_schedule="0:2 96:3 0.24K:4", train_iters=5)
    assert logged(megatron.record(), "consumed_samples") == [2, 4, 7, 10, 14]
    assert "must start at 0" in megatron.run(2, step_batch_size_schedule="5:2")


def test_decoupled_lr_moves_only_the_embeddings_and_the_head(pretrain, tmp_path):
    pretrain.keys |= {"max_steps": 1, "optim": "sgd", "untie_embeddings_and_output_weights": True}
    weights = []
    for rate in (None, 0.01, 0.5):
        pretrain.run(decoupled_lr=rate, output_dir=tmp_path / str(rate))
        weights.append(load_file(tmp_path / str(rate) / "model.safetensors"))
    plain, same, faster = weights
    assert all(weight.equal(same[name]) for name, weight in plain.items())
    moved = {name for name, weight in plain.items() if not weight.equal(faster[name])}
    assert moved == {"model.embed_tokens.weight", "lm_head.weight"}


def test_decoupled_lr_has_its_own_floor(pretrain):
    run = parse_pretrain(pretrain.argv(decoupled_lr=0.1, decoupled_min_lr=0.05, max_steps=10))
    factor = lr_factor(run.training, run.schedule, decoupled=True)
    assert (factor(0), factor(10)) == (1.0, 0.5)


def test_num_experts_builds_a_mixtral(pretrain):
    pretrain.run(num_experts=3, moe_router_topk=1, router_aux_loss_coef=0.1, max_steps=1)
    config = json.loads((pretrain.out / "config.json").read_text())
    keys = ("model_type", "num_local_experts", "num_experts_per_tok", "router_aux_loss_coef")
    assert [config[key] for key in keys] == ["mixtral", 3, 1, 0.1]


def test_a_timed_exit_leaves_a_run_that_resumes(pretrain):
    pretrain.run(143, exit_duration_in_mins=1e-9)
    assert pretrain.checkpoints() == [1]
    assert "at step 1" in pretrain.run()
