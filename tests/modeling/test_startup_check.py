"""A run compares the fast path with the model's own code, and falls back if they differ."""

import dataclasses

import pytest
import torch

from llm.families.table import MODEL_SPECS
from llm.modeling.attention import segments
from llm.modeling.precision import Precision
from llm.modeling.recurrent import recurrences
from llm.modeling.runner import Runner
from llm.modeling.startup_check import check_fast_path
from tests.support import tiny
from tests.support.stock import assert_same_step, one_step_trainer, run_step, stock_step, with_lora

ROWS = tiny.token_rows()
BF16 = Precision(torch.bfloat16, torch.bfloat16, torch.bfloat16)


def check(model, precision=None):
    precision = precision or Precision()
    return check_fast_path(Runner(model.to(precision.frozen), precision, tries_unlisted=True))


def test_a_family_without_a_row_gets_the_fast_path_by_passing(job, model_dir, tmp_path):
    tiny.model("starcoder2").save_pretrained(tmp_path / "model")
    job.run(model_name_or_path=tmp_path / "model", tokenizer_name_or_path=model_dir)
    record = job.record()
    (result,) = record["checks"]
    assert (result["name"], result["status"]) == ("fast_path", "passed")
    assert 0 < result["measured"]["gradient_error"] < result["measured"]["gradient_tolerance"]
    assert record["execution"]["batches"] == "flat" and not record["fallbacks"]


@pytest.mark.parametrize(
    ("family", "wrong", "detail"),
    [
        ("gemma", {"norm_offset": 0.0}, "differs"),
        ("gemma4_text", {"transform_logits": lambda logits, config: logits}, "loss differs"),
        ("falcon_h1", {"fusions": ("gated_mlp",)}, "differs"),
        ("lfm2", {"mixers": ("attention",)}, "one example affects the next"),
        ("gpt_oss", {"fusions": ("rope",)}, "differs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_row_is_caught_and_the_step_is_still_right(
    family, wrong, detail, tmp_path, monkeypatch
):
    monkeypatch.setitem(MODEL_SPECS, family, dataclasses.replace(MODEL_SPECS[family], **wrong))
    model = tiny.model(family)
    trainer = one_step_trainer(model, ROWS, tmp_path)
    ((result,), (warning,)) = trainer.runner.checks, trainer.fallbacks
    assert result.status == "failed" and result.detail in warning
    assert detail in result.detail
    assert trainer.runner.describe()["batches"] == "padded"
    assert_same_step(run_step(trainer), stock_step(model, ROWS))


@pytest.mark.parametrize(
    ("family", "wrong"),
    [
        ("gemma", {"norm_offset": 0.0}),
        ("gemma4_text", {"transform_logits": lambda logits, config: logits}),
        ("lfm2", {"mixers": ("attention",)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_wider_tolerance_of_bf16_catches_it_too(family, wrong, monkeypatch):
    assert check(tiny.model(family), BF16).status == "passed"
    monkeypatch.setitem(MODEL_SPECS, family, dataclasses.replace(MODEL_SPECS[family], **wrong))
    assert check(tiny.model(family), BF16).status == "failed"


def test_a_wrong_gradient_is_caught_where_the_loss_is_right(monkeypatch):
    attend = segments.portable_attention
    monkeypatch.setattr(
        segments, "portable_attention", lambda q, k, *rest, **kw: attend(q, k.detach(), *rest, **kw)
    )
    assert "its gradient differs" in check(tiny.model()).detail


def test_a_child_that_forgets_its_parents_state_is_caught(monkeypatch):
    advance = recurrences.Mamba2Scan.advance
    monkeypatch.setattr(recurrences.Mamba2Scan, "advance", lambda s, x, _: advance(s, x, None))
    assert check(tiny.model("nemotron_h")).status == "failed"


@pytest.mark.parametrize(
    ("changes", "detail"),
    [({"sliding_window": None}, "do not match its config"), ({"top_k": 64}, "takes top_k")],
)
def test_attention_that_only_long_rows_would_show_is_caught(changes, detail, monkeypatch):
    attend = segments.segment_attention
    monkeypatch.setattr(segments, "segment_attention", lambda *a, **kw: attend(*a, **kw | changes))
    assert detail in check(tiny.model("starcoder2", sliding_window=64)).detail


def test_the_check_leaves_no_trace():
    model = tiny.model("gpt2", resid_pdrop=0.5).train()
    model.get_decoder().h[0].eval()
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()
    assert check(model).status == "passed"
    assert torch.equal(torch.get_rng_state(), state)
    assert [module.training for module in model.modules()] == modes
    assert all(weight.grad is None for weight in model.parameters())
    assert not any(module._forward_hooks for module in model.modules())


def test_the_check_needs_less_memory_than_a_step_on_one_short_row(tmp_path):
    def peak(work):
        with torch.profiler.profile(profile_memory=True) as profile:
            work()
        events = profile.profiler.kineto_results.events()
        changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
        return torch.tensor([size for _, size in changes]).cumsum(0).max()

    row = {"input_ids": list(range(3, 67)), "labels": list(range(3, 67))}
    trainer = one_step_trainer(with_lora(tiny.model(num_hidden_layers=3)), [row], tmp_path)
    assert peak(lambda: check_fast_path(trainer.runner)) < peak(lambda: run_step(trainer))


def test_a_model_whose_own_result_is_not_finite_is_not_blamed_on_the_fast_path():
    for family, status in (("llama", "skipped"), ("starcoder2", "failed")):
        model = tiny.model(family)
        model.get_decoder().norm.weight.data.fill_(torch.nan)
        assert check(model).status == status
