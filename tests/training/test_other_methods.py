"""The optimizers, losses and adapters that other tools' configs ask for."""

import peft
import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from llm import cli
from tests.checkpoint.test_resume import stop_at
from tests.support import tiny
from tests.support.tuning import logits, save_base, trained, trainer_for

CONSTANT = {"lr_scheduler_type": "constant", "max_grad_norm": 0, "learning_rate": 0.01}
PEFT_KWARGS = {
    "oft": '{"oft_block_size": 8}',
    "boft": '{"boft_block_size": 4}',
    "vera": '{"r": 4}',
    "loha": '{"r": 2}',
    "lokr": '{"r": 2}',
    "fourierft": '{"n_frequency": 50}',
    "miss": '{"r": 4}',
}
APOLLO = {"optim": "apollo_adamw", "optim_args": "rank=4,update_proj_gap=3,scale=2"}


def stock_loss(model, weigh=lambda logits, losses: 1.0):
    total = count = 0
    for row in tiny.token_rows():
        labels = torch.tensor(row["labels"][1:])
        scores = model(torch.tensor([row["input_ids"]])).logits[0, :-1][labels != -100]
        losses = F.cross_entropy(scores, labels[labels != -100], reduction="none")
        total += (losses * weigh(scores.detach(), losses.detach())).sum()
        count += len(losses)
    return total / count


def assert_same_weights(ours, stock):
    for (name, own), other in zip(ours.named_parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(own, other, atol=2e-5, rtol=0, msg=name)


def top_entropy(logits):
    return torch.distributions.Categorical(logits=logits.topk(20).values).entropy()


@pytest.mark.parametrize(
    ("keys", "weigh"),
    [
        ({"token_weighting": "dft"}, lambda logits, losses: torch.exp(-losses)),
        ({"token_weighting": "eaft", "eaft_alpha": 2}, lambda x, _: (top_entropy(x) / 3) ** 2),
    ],
    ids=["dft", "eaft"],
)
def test_a_weighted_loss_has_its_formulas_gradient(keys, weigh, model_dir, tmp_path):
    split = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    keys = keys | CONSTANT | split | {"optim": "sgd", "learning_rate": 1.0}
    trainer = trainer_for(model_dir, tmp_path, **keys)
    stock = AutoModelForCausalLM.from_pretrained(model_dir)
    (loss := stock_loss(stock, weigh)).backward()
    torch.optim.SGD(stock.parameters(), lr=1.0).step()
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-4)
    assert_same_weights(trainer.model, stock)


def test_muon_updates_hidden_matrices_and_adamw_the_rest(model_dir, tmp_path):
    keys = CONSTANT | {"optim": "muon", "optim_args": "ns_steps=3", "adam_epsilon": 1e-3}
    trainer = trainer_for(model_dir, tmp_path, **keys)
    optimizer, stock = trainer.create_optimizer(), AutoModelForCausalLM.from_pretrained(model_dir)
    hidden = [weight for weight in stock.model.layers.parameters() if weight.ndim == 2]
    rest = [weight for weight in stock.parameters() if weight not in set(hidden)]
    settings = {"lr": 0.01, "weight_decay": 0}
    references = [
        torch.optim.Muon(hidden, **settings, ns_steps=3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, **settings, eps=1e-3),
    ]
    for _ in range(2):
        for own, other in zip(trainer.model.parameters(), stock.parameters(), strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.clone()
        for each in (optimizer, *references):
            each.step()
    assert_same_weights(trainer.model, stock)


@pytest.mark.parametrize(
    "keys",
    [
        {"optim": "muon", "pure_bf16": True},
        APOLLO | {"pure_bf16": True},
        {"optim": "sgd", "optim_args": "momentum=0.9,nesterov=true"},
        {"optim": "adagrad"},
        {"optim": "rmsprop", "peft_method": "oft", "peft_kwargs": PEFT_KWARGS["oft"]},
    ],
    ids=lambda keys: keys["optim"],
)
def test_a_stopped_run_resumes_exactly(keys, job, tmp_path):
    if "apollo" in keys["optim"]:
        pytest.importorskip("apollo_torch")
    job.keys |= keys | {"max_steps": 4}
    stop_at(job, 2)
    if "optim_args" in keys:
        assert "optim_args was" in job.run(2, optim_args=keys["optim_args"].partition(",")[0])
    job.run()
    job.run(output_dir=tmp_path / "unbroken")
    assert job.weights() == job.weights(tmp_path / "unbroken")


@pytest.mark.parametrize("optim", ["lion_32bit", "ademamix", "paged_ademamix_8bit"])
def test_more_of_bitsandbytes_optimizers_train(optim, model_dir, tmp_path):
    pytest.importorskip("bitsandbytes")
    trainer = trained(model_dir, tmp_path, optim=optim, logging_steps=1, learning_rate=1e-3)
    first, *_, last = (log["loss"] for log in trainer.state.log_history if "loss" in log)
    assert last < first


def test_apollo_keeps_its_moments_in_a_low_rank(model_dir, tmp_path):
    pytest.importorskip("apollo_torch")
    trainer = trained(model_dir, tmp_path, **APOLLO, optim_target_modules="mlp")
    for name, weight in trainer.model.named_parameters():
        shape = trainer.optimizer.state[weight]["exp_avg"].shape
        assert 4 in shape if ".mlp." in name else shape == weight.shape


@pytest.mark.parametrize("method", PEFT_KWARGS)
def test_a_peft_method_trains_loads_in_peft_and_merges(method, model_dir, tmp_path, job):
    keys = {"peft_method": method, "peft_kwargs": PEFT_KWARGS[method], "logging_steps": 1}
    trainer = trained(model_dir, tmp_path / "adapter", **keys)
    job.run(dry_run=True, **keys)
    job.run(dry_run=True, lora_path=tmp_path / "adapter")
    base = AutoModelForCausalLM.from_pretrained(model_dir)
    untuned, first_loss = logits(base), stock_loss(base).item()
    if method != "fourierft":  # it alone starts with a random update
        assert trainer.state.log_history[0]["loss"] == pytest.approx(first_loss, abs=1e-3)
    stock = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").eval()
    assert (logits(stock) - untuned).abs().max() > 1e-3
    scores = trainer.evaluate(trainer.train_dataset)
    assert scores["eval_loss"] == pytest.approx(stock_loss(stock).item(), abs=1e-4)
    assert cli.main(["merge", f"--lora_path={tmp_path}/adapter", f"--output_dir={tmp_path}/m"]) == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "m")
    torch.testing.assert_close(logits(merged), logits(stock), atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_tied", [False, True])
def test_lora_takes_the_embeddings_and_the_head_next_to_all(is_tied, tmp_path):
    base = save_base(tmp_path / "base", tie_word_embeddings=is_tied)
    trainer = trained(base, tmp_path / "adapter", lora=True, lora_target="all,embed_tokens,lm_head")
    stock = AutoModelForCausalLM.from_pretrained(base)
    stock = peft.PeftModel.from_pretrained(stock, tmp_path / "adapter").eval()
    core = stock.get_base_model()
    assert core.lm_head.lora_B.default.weight.any() and core.model.layers[0].mlp.up_proj.lora_B
    assert core.model.embed_tokens.lora_embedding_A.default.any()
    scores = trainer.evaluate(trainer.train_dataset)
    assert scores["eval_loss"] == pytest.approx(stock_loss(stock).item(), abs=1e-4)
    assert cli.main(["merge", f"--lora_path={tmp_path}/adapter", f"--output_dir={tmp_path}/m"]) == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "m")
    torch.testing.assert_close(logits(merged), logits(stock), atol=1e-4, rtol=0)


def test_oft_trains_on_a_quantized_base(model_dir, tmp_path):
    keys = {"peft_method": "oft", "peft_kwargs": PEFT_KWARGS["oft"], "logging_steps": 1}
    trainer = trained(model_dir, tmp_path, **keys, weight_quantize_algo="weight_only_int8")
    first, *_, last = (log["loss"] for log in trainer.state.log_history if "loss" in log)
    assert last < first


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"peft_method": "oft", "peft_kwargs": '{"rank": 2}'}, "oft has no setting 'rank'"),
        ({"peft_method": "oft", "peft_kwargs": '{"r": 2}'}, "oft does not suit this model"),
        ({"optim": "sgd", "optim_args": "rank=2"}, "It has momentum, nesterov"),
        ({"optim": "sgd", "optim_args": "momentum=fast"}, "momentum must be a number"),
    ],
)
def test_a_wrong_setting_is_refused_in_a_dry_run(keys, message, job):
    assert message in job.run(2, dry_run=True, **keys)


def test_router_aux_loss_coef_adds_the_models_balancing_loss(tmp_path):
    base, row = save_base(tmp_path / "base", "mixtral"), tiny.token_rows()[:1]
    stock = AutoModelForCausalLM.from_pretrained(base, router_aux_loss_coef=0.5)
    wanted = stock(**{k: torch.tensor([v]) for k, v in row[0].items()}, output_router_logits=True)
    trainer = trainer_for(base, tmp_path / "out", row, router_aux_loss_coef=0.5)
    assert trainer.train().training_loss == pytest.approx(wanted.loss.item(), abs=0.02)
    assert wanted.aux_loss > 1
