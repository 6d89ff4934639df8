"""Each adapter method against PEFT's own, or against the definition."""

import copy
import json
import math

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PrefixTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AttentionInterface, AutoModelForCausalLM

from llm.errors import InputError
from tests.support import tiny
from tests.support.stock import assert_same_step, one_step_trainer, padded, run_step, stock_step
from tests.support.tuning import (
    METHODS,
    TOKENS,
    load_stock,
    logits,
    save_base,
    trained,
    trainer_for,
)

ROWS = tiny.token_rows()
STILL = {"learning_rate": 0, "max_grad_norm": 0, "overwrite_output_dir": True}
STEM = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
CONSTANT = {"lr_scheduler_type": "constant", "max_grad_norm": 0, "learning_rate": 0.01}


def train_stock(model, steps, after_step=lambda step: None, **options):
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 0.01, **options
    )
    for step in range(1, steps + 1):
        model.train()(**padded(ROWS)).loss.backward()
        optimizer.step()
        after_step(step)
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize("family", [name for name in tiny.CONFIGS if name != "lfm2"])
def test_a_prefix_equals_pefts_with_packing_and_recompute(family, tmp_path, subtests):
    config = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    window = {"sliding_window": 50} if "sliding_window" in tiny.CONFIGS[family] else {}
    model = get_peft_model(tiny.model(family, **window), config)
    stock = stock_step(model, ROWS)
    (gradient,) = stock[1].values()
    assert gradient.view(5, 4, -1).abs().sum((0, 2)).all()  # each layer's keys and values
    ways = [
        {"data": {"zero_padding": True, "max_length": 256}, "recompute": True},
        STEM | {"recompute": True},
        {"fast_path": False, "recompute": True},
    ]
    for way in ways:
        with subtests.test(str(way)):
            assert_same_step(run_step(one_step_trainer(model, ROWS, tmp_path, **way)), stock)


def test_a_prefix_starts_as_real_keys_and_generates_alike_with_a_cache(model_dir, tmp_path):
    model = trainer_for(model_dir, tmp_path, **METHODS["prefix"]).model
    values = model.prompt_encoder["default"].embedding.weight.view(6, 4, -1)[:, 1]
    stock = tiny.model().model
    every = stock.layers[0].self_attn.v_proj(
        stock.layers[0].input_layernorm(stock.embed_tokens.weight)
    )
    assert (values[:, None] - every).norm(dim=-1).amin(1).max() < 1e-4

    trained(model_dir, tmp_path, **METHODS["prefix"])
    model, tokens = AutoPeftModelForCausalLM.from_pretrained(tmp_path), TOKENS
    for _ in range(5):
        tokens = torch.cat([tokens, logits(model, tokens)[:, -1:].argmax(-1)], 1)
    options = {"attention_mask": torch.ones_like(TOKENS), "eos_token_id": None}
    assert torch.equal(model.generate(input_ids=TOKENS, max_new_tokens=5, **options), tokens)


def test_a_prefix_takes_positions(job, tmp_path):
    base = save_base(tmp_path / "base", "gpt2", n_positions=400)
    printed = job.run(2, model_name_or_path=base, prefix_tuning=True, num_prefix_tokens=390)
    assert "(22 too long)" in printed
    keys = {"prefix_tuning": True, "num_prefix_tokens": 390, "max_length": 400}
    printed = job.run(2, model_name_or_path=base, **keys)
    assert "less 390 for the prefix. Set max_length to 10" in printed


@pytest.mark.parametrize("keys", [{}, {"use_dora": True}], ids=str)
def test_pissa_trains_as_pefts_does(keys, model_dir, tmp_path):
    options = {
        "r": 4,
        "lora_alpha": 4,
        "init_lora_weights": "pissa",
        "target_modules": "all-linear",
    }
    stock = train_stock(
        get_peft_model(tiny.model(), LoraConfig(**options, **keys)), 3, weight_decay=0.5
    )
    ours = trained(
        model_dir, tmp_path, pissa=True, lora_rank=4, weight_decay=0.5, **CONSTANT, **keys
    )
    assert not torch.allclose(logits(stock), logits(tiny.model()), atol=0.1)
    torch.testing.assert_close(logits(ours.model), logits(stock), atol=2e-3, rtol=0)
    record = json.loads((tmp_path / "run.json").read_text())["model"]
    assert record["trainable_parameters"] == stock.get_nb_trainable_parameters()[0]


def test_olora_trains_as_pefts_does(model_dir, tmp_path):
    config = LoraConfig(r=4, lora_alpha=8, init_lora_weights="olora", target_modules="all-linear")
    stock = train_stock(get_peft_model(tiny.model(), config), 3)
    trained(model_dir, tmp_path, olora=True, lora_rank=4, **CONSTANT)
    assert not torch.allclose(logits(stock), logits(tiny.model()), atol=0.1)
    torch.testing.assert_close(logits(load_stock(tmp_path)), logits(stock), atol=1e-2, rtol=0)


def test_pissas_fast_svd_nears_the_exact_one(model_dir, tmp_path):
    def component(rounds):
        model = trainer_for(model_dir, tmp_path, pissa=True, lora_rank=4, pissa_iter=rounds).model
        layer = model.get_decoder().layers[0].mlp.up_proj
        return layer.lora_B["default"].weight[:, :4] @ layer.lora_A["default"].weight[:4]

    exact = component(0)
    assert (component(200) - exact).norm() < 0.01 * exact.norm() < (component(1) - exact).norm()


def test_adalora_prunes_as_pefts_does(model_dir, tmp_path):
    keys = METHODS["adalora"] | {"adalora_tinit": 1, "adalora_tfinal": 0.25, "max_steps": 8}
    trainer = trainer_for(model_dir, tmp_path, **keys, **CONSTANT, **STEM, logging_steps=1)
    stock = copy.deepcopy(trainer.model)
    vars(stock.active_peft_config).update(tinit=1, tfinal=2, total_step=8)
    # PEFT leaves out the last step's scores before it settles the ranks.
    allocator = stock.base_model.rankallocator

    def allocate(step):
        if step == 6:
            allocator.update_ipt(stock.get_base_model())
        stock.base_model.update_and_allocate(step)

    train_stock(stock, 8, allocate, weight_decay=0)
    trainer.train()
    trainer.save_model()
    torch.testing.assert_close(logits(trainer.model), logits(stock), atol=1e-4, rtol=0)
    budgets = [log["mean_rank"] for log in trainer.state.log_history if "mean_rank" in log]
    assert budgets[0] == 6 > budgets[1] > budgets[3] > budgets[5] == budgets[7] == 2
    saved = load_file(tmp_path / "adapter_model.safetensors")
    ranks = [len(tensor) for key, tensor in saved.items() if "lora_A" in key]
    assert sum(ranks) == 2 * 14 and len(set(ranks)) > 1
    with pytest.raises(InputError, match="leave none of the run's 8 steps"):
        trained(model_dir, tmp_path / "late", **keys | {"adalora_tinit": 6})


def test_lora_plus_speeds_up_b_alone(model_dir, tmp_path):
    def first_moves(scale):
        trainer = trainer_for(
            model_dir, tmp_path / str(scale), lora_plus_scale=scale, lora=True, **CONSTANT
        )
        layer = trainer.model.get_decoder().layers[0].mlp.up_proj
        factors = [layer.lora_A["default"].weight, layer.lora_B["default"].weight]
        factors[1].data += 0.1
        before = [factor.detach().clone() for factor in factors]
        trainer.train()
        return [(new - old).abs().max().item() for new, old in zip(factors, before, strict=True)]

    assert first_moves(1) == pytest.approx([0.01, 0.01], rel=1e-3)
    assert first_moves(16) == pytest.approx([0.01, 0.16], rel=1e-3)


@pytest.mark.parametrize("heads", [(4, 2), (3, 1)], ids=str)
def test_shifted_attention_is_two_block_masks_in_training_alone(heads, tmp_path):
    def masked(module, query, key, value, mask, scaling, **_):
        place = torch.arange(query.shape[2])
        shifts = torch.tensor([0 if 2 * (n + 1) <= heads[0] else 8 for n in range(heads[0])])
        group = (place + shifts[:, None]) // 16
        mask = (group[:, :, None] == group[:, None]) & (place[:, None] >= place)
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query, key, value, mask, scale=scaling, enable_gqa=True).transpose(1, 2), None

    sizes = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "hidden_size": 24}
    base = save_base(tmp_path / "base", **sizes)
    trainer = trainer_for(base, tmp_path / "out", shift_attn=True, model_max_length=64, **STILL)
    stock = tiny.model(**sizes)
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(stock_step(stock, ROWS)[0])
    AttentionInterface.register("two_block_masks", masked)
    stock.config._attn_implementation = "two_block_masks"
    assert_same_step(run_step(trainer), stock_step(stock, ROWS))


@pytest.mark.parametrize("kind", ["linear", "dynamic", "yarn", "llama3"])
def test_rope_scaling_stretches_to_max_length_and_is_saved(kind, job, tmp_path):
    base = save_base(tmp_path / "base", max_position_embeddings=64)
    printed = job.run(model_name_or_path=base, rope_scaling=kind, max_length=500, max_steps=1)
    assert "longer than the model's" not in printed
    rope = AutoModelForCausalLM.from_pretrained(job.out).config.rope_parameters
    assert (rope["rope_type"], rope["factor"]) == (kind, 8)


def test_longlora_trains_norms_and_embeddings(tmp_path):
    base = save_base(tmp_path / "base", "qwen2", max_position_embeddings=64)
    trainer = trained(base, tmp_path / "out", **METHODS["longlora"])
    saved = load_file(tmp_path / "out/adapter_model.safetensors")
    whole = {key.split(".")[-2] for key in saved if "lora_" not in key}
    assert whole == {"embed_tokens", "input_layernorm", "post_attention_layernorm", "norm"}
    assert trainer.runner.shift_group == 32 and trainer.model.config.rope_parameters["factor"] == 2


@pytest.mark.parametrize("fast", [True, False])
def test_neftunes_noise_follows_each_examples_length(fast, model_dir, tmp_path):
    keys = {"neftune": True, "neftune_noise_alpha": 7, "fast_path": fast}
    trainer, seen = trainer_for(model_dir, tmp_path, **keys, **STILL), []
    decoder = trainer.model.get_decoder()
    decoder.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    (batch,) = trainer.get_train_dataloader().step(0).batches
    trainer.train()
    noise = (seen[0] - decoder.embed_tokens(batch.input_ids))[batch.use_counts > 0]
    starts = (batch.position_ids[batch.use_counts > 0] == 0).nonzero().flatten()
    examples = noise.tensor_split(starts[1:])
    assert sorted(map(len, examples)) == sorted(len(row["labels"]) for row in ROWS)
    for own in examples:
        assert own.abs().max().item() == pytest.approx(7 / math.sqrt(own.numel()), rel=0.01)
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(stock_step(tiny.model(), ROWS)[0])


@pytest.mark.parametrize(
    ("targets", "reached"),
    [("all", 2), ("experts", 2), ("w2,q_proj", 1), ("q_proj", 0)],
)
def test_lora_reaches_experts(targets, reached, tmp_path):
    base = save_base(tmp_path / "base", "mixtral")
    trainer = trained(base, tmp_path / "out", lora=True, lora_target=targets, recompute=True)
    saved = load_file(tmp_path / "out/adapter_model.safetensors")
    ups = [tensor for key, tensor in saved.items() if "experts" in key and "lora_B" in key]
    assert len(ups) == 2 * reached and all(up.any() for up in ups)
    assert not any(".gate." in key for key in saved)
    model = load_stock(tmp_path / "out")
    torch.testing.assert_close(logits(model), logits(trainer.model))
    again = trainer_for(base, tmp_path / "again", lora_path=tmp_path / "out", **STILL, **STEM)
    assert_same_step(run_step(again), stock_step(again.model, ROWS))


def test_experts_that_peft_cannot_adapt_are_said_to_stay_frozen(job, tmp_path):
    base = save_base(tmp_path / "base", "qwen3_moe")
    job.run(model_name_or_path=base, lora=True, lora_dropout=0.1, max_steps=1)
    assert "experts under lora_dropout, so they stay frozen" in str(job.record()["fallbacks"])
