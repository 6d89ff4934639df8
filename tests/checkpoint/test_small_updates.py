"""An update that is smaller than bf16's spacing survives saving, and `pure_bf16`."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from llm.modeling import precision
from llm.modeling.stochastic_rounding import round_stochastically
from llm.training import final_rounding
from llm.training.optim import bf16_step
from tests.support import tiny
from tests.support.processes import run_on_ranks
from tests.support.stock import padded
from tests.support.tuning import GALORE, save_base, trained, trainer_for

WIDE = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.05}
ROWS = tiny.token_rows()


def flat(model):
    return torch.cat([weight.detach().float().flatten() for weight in model.parameters()])


def kept_share(start, goal, found):
    """How far `found` lies along the way from `start` to `goal`."""
    return ((found - start) @ (goal - start) / (goal - start).square().sum()).item()


@torch.no_grad()
def loss_of(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(**padded(ROWS)).loss.item()


@pytest.fixture
def base(tmp_path):
    tiny.model(**WIDE).bfloat16().save_pretrained(folder := save_base(tmp_path / "base"))
    return folder


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_is_right_on_average_and_in_any_layout(dtype):
    torch.manual_seed(0)
    start = torch.randn(300, 400).to(dtype).float()
    assert torch.equal(round_stochastically(start, dtype, "a"), start.to(dtype))
    exact = start * (1 + torch.finfo(dtype).eps / 20 * torch.randn_like(start).sign())
    found = round_stochastically(exact, dtype, "a")
    assert torch.equal(exact.to(dtype), start.to(dtype))
    assert kept_share(start.flatten(), exact.flatten(), found.flatten()) == pytest.approx(1, 0.05)
    assert ((found - exact).abs() <= torch.finfo(dtype).eps * exact.abs() + 1e-7).all()
    piece = round_stochastically(exact[100:, 7:50], dtype, "a", exact.shape, (100, 7))
    assert torch.equal(piece, found[100:, 7:50])
    assert not torch.equal(round_stochastically(exact, dtype, "b"), found)


def test_a_light_full_tuning_is_saved_in_bf16_with_its_gain_and_its_score(base, tmp_path):
    keys = {"learning_rate": 1e-5, "max_steps": 2}
    trained(base, tmp_path / "exact", **keys, save_dtype="float32")
    trainer = trained(base, tmp_path / "saved", **keys)
    exact, saved = (AutoModelForCausalLM.from_pretrained(tmp_path / n) for n in ("exact", "saved"))
    exact.bfloat16().save_pretrained(tmp_path / "nearest")
    first, goal = loss_of(base), loss_of(tmp_path / "exact")
    assert first - loss_of(tmp_path / "nearest") < 0.5 * (first - goal)
    assert first - loss_of(tmp_path / "saved") > 0.95 * (first - goal)
    assert saved.dtype == torch.bfloat16 and not trainer.fallbacks
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(loss_of(tmp_path / "saved"), 1e-6)


def test_the_commands_final_score_is_the_saved_models(job, base):
    job.keys |= {"model_name_or_path": base, "do_eval": True, "learning_rate": 1e-5}
    job.run(max_steps=2, eval_steps=2)
    reported = job.record()["results"]["eval_loss"]
    job.run(model_name_or_path=job.out, output_dir=job.out.with_name("again"), do_train=False)
    assert job.record(job.out.with_name("again"))["results"]["eval_loss"] == reported


@pytest.mark.parametrize(("largest", "dtype"), [(2.0**14, torch.float16), (1.0, torch.float32)])
def test_a_wider_dtype_is_taken_only_where_the_gain_needs_it(
    largest, dtype, base, tmp_path, monkeypatch
):
    def losing_in_bf16(exact, dtype, *place):
        return (
            exact.to(dtype)
            if dtype == torch.bfloat16
            else round_stochastically(exact, dtype, *place)
        )

    monkeypatch.setattr(final_rounding, "round_stochastically", losing_in_bf16)
    monkeypatch.setattr(final_rounding, "_SAFE_IN_FP16", largest)
    keys = {"learning_rate": 1e-5, "max_steps": 2}
    trained(base, tmp_path / "exact", **keys, save_dtype="float32")
    trainer = trained(base, tmp_path / "saved", **keys)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "saved").dtype == dtype
    assert f"GiB). Serve it in {str(dtype)[6:]}" in trainer.fallbacks[-1]
    first = loss_of(base)
    assert first - loss_of(tmp_path / "saved") > 0.95 * (first - loss_of(tmp_path / "exact"))
    trained(base, tmp_path / "asked", **keys, save_dtype="bfloat16")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "asked").dtype == torch.bfloat16


def test_every_layout_saves_the_same_rounding(job, base, tmp_path):
    job.keys |= {"model_name_or_path": base, "learning_rate": 1e-5, "max_steps": 2}
    job.run()
    layouts = {"sharding": "stage3", "tensor_parallel_degree": 2, "pipeline_parallel_degree": 2}
    halved = {"sharding": {"gradient_accumulation_steps": 1}}
    run_on_ranks(
        2,
        *(
            job.words(output_dir=tmp_path / key, **{key: value}, **halved.get(key, {}))
            for key, value in layouts.items()
        ),
    )
    start, alone = (flat(AutoModelForCausalLM.from_pretrained(f)) for f in (base, job.out))
    for key in layouts:
        model = AutoModelForCausalLM.from_pretrained(tmp_path / key)
        assert model.dtype == torch.bfloat16
        assert (flat(model) != alone).sum() < 0.01 * (start != alone).sum(), key


@pytest.mark.parametrize(
    "keys",
    [{}, {"optim": "adafactor"}, {"optim": "adamw_8bit"}, {"optim": "sgd"}, GALORE],
    ids=lambda keys: keys.get("optim", "galore" if keys else "adamw"),
)
def test_pure_bf16_moves_as_fp32_does(keys, base, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "has_native_bf16", lambda device: True)
    monkeypatch.setattr(bf16_step, "_WEIGHTS_AT_ONCE", 50_000)
    rate = 0.03 if keys.get("optim") == "sgd" else 5e-5
    keys = keys | {"learning_rate": rate, "max_steps": 4, "save_dtype": "float32"}
    exact = trained(base, tmp_path / "exact", **keys).model
    pure = trained(base, tmp_path / "pure", **keys, pure_bf16=True).model
    start = AutoModelForCausalLM.from_pretrained(base)
    assert pure.dtype == torch.bfloat16
    assert kept_share(*map(flat, (start, exact, pure))) == pytest.approx(1, abs=0.1)
    norms = zip(start.parameters(), pure.parameters(), strict=True)
    assert sum((a != b).sum() for a, b in norms if a.ndim == 1) > 0


def test_pure_bf16_lets_adams_second_moment_decay(base, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "has_native_bf16", lambda device: True)
    trainer = trained(base, tmp_path, pure_bf16=True, max_steps=1)
    weight = trainer.model.get_input_embeddings().weight
    moment = trainer.optimizer.state[weight]["exp_avg_sq"]
    assert moment.dtype == torch.bfloat16
    moment.fill_(1)
    for number in range(50):
        weight.grad = torch.zeros_like(weight)
        trainer.updater.step(trainer.optimizer, number)
    found = trainer.optimizer.state[weight]["exp_avg_sq"].float().mean()
    assert found == pytest.approx(0.999**50, abs=0.002)


def test_pure_bf16_resumes_exactly(base, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "has_native_bf16", lambda device: True)
    keys = {"pure_bf16": True, "save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-4}
    trained(base, out := tmp_path / "out", **keys)
    unbroken = load_file(out / "model.safetensors")
    resumed = trainer_for(base, out, **keys, max_steps=3)
    resumed.train(out / "checkpoint-2")
    assert all(torch.equal(resumed.model.state_dict()[n], w) for n, w in unbroken.items())


def test_pure_bf16_moves_alike_under_sharding(job, base, tmp_path):
    if not precision.has_native_bf16(torch.device("cpu")):
        pytest.skip("the ranks would compute in fp32")
    job.keys |= {"model_name_or_path": base, "learning_rate": 5e-5, "max_steps": 3}
    job.run(save_dtype="float32")
    keys = {"pure_bf16": True, "sharding": "stage3", "gradient_accumulation_steps": 1}
    run_on_ranks(2, job.words(output_dir=tmp_path / "pure", **keys))
    models = (AutoModelForCausalLM.from_pretrained(f) for f in (base, job.out, tmp_path / "pure"))
    assert kept_share(*map(flat, models)) == pytest.approx(1, abs=0.1)
