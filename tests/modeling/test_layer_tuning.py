"""Methods that train the weights themselves: LLaMA-Pro, frozen layers and GaLore."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from llm.families.table import model_types
from tests.support import tiny
from tests.support.stock import padded
from tests.support.tuning import GALORE, TOKENS, logits, save_base, trained, trainer_for

CONSTANT = {"lr_scheduler_type": "constant", "learning_rate": 0.01}


def trained_parts(model, depth):
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    return {".".join(name.removeprefix("model.").split(".")[:depth]) for name in names}


@pytest.mark.parametrize("family", model_types(lambda spec: spec.llama_pro))
def test_added_blocks_start_as_the_identity_learn_and_reload(family, tmp_path):
    base = save_base(tmp_path / "base", family)
    trainer = trainer_for(
        base, tmp_path / "out", llamapro_num_new_blocks=2, max_steps=2, **CONSTANT
    )
    same = {"attn_implementation": trainer.model.config._attn_implementation}  # SDPA may not cap
    start = logits(AutoModelForCausalLM.from_pretrained(base, **same))
    before = copy.deepcopy(trainer.model)
    assert torch.equal(logits(before), start)
    trainer.train()
    trainer.save_model()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out", **same)
    assert not torch.allclose(logits(loaded), start, atol=1e-3)
    torch.testing.assert_close(logits(loaded), logits(trainer.model))
    old = before.state_dict()
    changed = [name for name, new in loaded.state_dict().items() if not torch.equal(new, old[name])]
    assert {next(filter(str.isdigit, name.split("."))) for name in changed} == {"1", "3"}
    assert torch.equal(*(m.generate(TOKENS, max_new_tokens=3) for m in (loaded, trainer.model)))


@pytest.mark.parametrize(
    ("keys", "depth", "parts"),
    [
        ({"freeze_trainable_layers": 2}, 2, {"layers.2", "layers.3"}),
        (
            {"freeze_trainable_layers": -1, "additional_target": "norm"},
            2,
            {"layers.0", "norm.weight"},
        ),
        ({"freeze_trainable_layers": 2, "use_llama_pro": True}, 2, {"layers.1", "layers.3"}),
        ({"freeze_trainable_layers": 1, "freeze_trainable_modules": "mlp"}, 3, {"layers.3.mlp"}),
        ({"freeze_trainable_layers": 1, "lora": True}, 5, {"base_model.model.model.layers.3"}),
        ({"llamapro_num_new_blocks": 3}, 2, {"layers.1", "layers.3", "layers.6"}),
    ],
)
def test_the_layers_that_are_trained(keys, depth, parts, tmp_path):
    base = save_base(tmp_path / "base", num_hidden_layers=4)
    assert trained_parts(trainer_for(base, tmp_path / "out", **keys).model, depth) == parts


def test_galore_equals_its_authors(model_dir, tmp_path):
    reference = pytest.importorskip("galore_torch")
    stock = tiny.model()
    low = [p for name, p in stock.named_parameters() if "mlp" in name or "embed" in name]
    rest = [p for p in stock.parameters() if p not in set(low)]
    settings = {"rank": 4, "update_proj_gap": 200, "scale": 0.5, "proj_type": "std"}
    groups = [{"params": rest}, {"params": low} | settings]
    optimizer = reference.GaLoreAdamW(groups, lr=0.01, eps=1e-12, no_deprecation_warning=True)
    for _ in range(3):
        stock(**padded(tiny.token_rows())).loss.backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    keys = {"galore_target": "mlp", "galore_with_embedding": True, "galore_scale": 0.5}
    ours = trained(
        model_dir, tmp_path, use_galore=True, galore_rank=4, adam_epsilon=1e-12, **keys, **CONSTANT
    )
    torch.testing.assert_close(logits(ours.model), logits(stock), atol=2e-3, rtol=0)
    assert not torch.allclose(logits(stock), logits(tiny.model()), atol=0.1)


@pytest.mark.parametrize(("interval", "rank"), [(200, 4), (2, 8)])
def test_galore_moves_in_its_subspaces_and_keeps_less(interval, rank, tmp_path):
    base = save_base(tmp_path / "base", "mixtral")
    trainer = trained(base, tmp_path / "out", **GALORE | {"galore_update_interval": interval})
    new, old = (
        m.model.layers[0].mlp.experts.down_proj for m in (trainer.model, tiny.model("mixtral"))
    )
    assert torch.linalg.matrix_rank(new - old, rtol=1e-4).tolist() == [rank] * 4
    moments = trainer.optimizer.inner.state[trainer.optimizer.low_rank[new]]["exp_avg"]
    assert moments.shape == (4, 4, 48)


def test_galore_decays_the_whole_weight(model_dir, tmp_path):
    keys = GALORE | CONSTANT | {"max_steps": 1}
    models = [trained(model_dir, tmp_path / str(d), weight_decay=d, **keys).model for d in (0, 2)]
    plain, decayed, start = (m.model.layers[0].mlp.up_proj.weight for m in (*models, tiny.model()))
    torch.testing.assert_close(plain - decayed, 0.02 * start)


def test_galore_per_parameter_frees_gradients_and_changes_nothing(model_dir, tmp_path, caplog):
    def run(name, **keys):
        trainer = trainer_for(
            model_dir, tmp_path / name, max_steps=4, max_grad_norm=0.1, **GALORE, **CONSTANT, **keys
        )
        held = []
        trainer.model.model.embed_tokens.weight.register_hook(
            lambda _: held.append(
                sum(p.grad.numel() for p in trainer.parallel.trained if p.grad is not None)
            )
        )
        trainer.train()
        return max(held), trainer.updater.gradient_norm, logits(trainer.model)

    usual, early = run("usual"), run("early", galore_optim_per_parameter=True)
    assert early[0] < usual[0] / 50 and early[1] == pytest.approx(usual[1], rel=1e-3)
    torch.testing.assert_close(early[2], usual[2], atol=1e-3, rtol=0)
    run("summed", galore_optim_per_parameter=True, gradient_accumulation_steps=2)
    assert "galore_optim_per_parameter (gradients must be summed" in caplog.text


@pytest.mark.parametrize("optim", ["adamw_8bit", "paged_lion_8bit"])
def test_8_bit_optimizers_keep_bytes(optim, tmp_path):
    base = save_base(tmp_path / "base", intermediate_size=256)
    trainer = trained(base, tmp_path / "out", optim=optim)
    state = trainer.optimizer.state[trainer.model.model.layers[0].mlp.up_proj.weight]
    assert state["state1"].dtype == torch.uint8
    assert any("not paged" in note for note in trainer.fallbacks) == ("paged" in optim)
