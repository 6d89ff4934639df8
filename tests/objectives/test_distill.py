"""Distillation's loss and gradient equal TRL's, however the step is computed."""

import json

import pytest
import torch
from torch.nn import functional as F

from llm.errors import InputError
from llm.modeling import lm_head
from tests.support import tiny
from tests.support.post_training import conversations, prompts, save, talker, trainer_for
from tests.support.preference import moved
from tests.support.stock import assert_same_step, gradients, padded, run_step, with_lora


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    model = moved(tiny.model("qwen2", hidden_size=48, initializer_range=0.2)).eval()
    return model, save(model, tmp_path_factory.mktemp("teacher"))


def distiller(student, folder, teacher_folder, rows=None, **keys):
    keys["teacher_model_name_or_path"] = teacher_folder
    return trainer_for(student, rows or conversations(), folder, "distill", **keys)


def trl_step(student, teacher, rows, beta=0.0, temperature=1.0, sft_loss_ratio=0.0):
    gkd = pytest.importorskip("trl.experimental.gkd")
    inputs = padded(rows)
    labels = inputs.pop("labels")[:, 1:]
    logits, taught = student(**inputs).logits[:, :-1], teacher(**inputs).logits[:, :-1].detach()
    width = min(logits.shape[-1], taught.shape[-1])
    loss = gkd.GKDTrainer.generalized_jsd_loss(
        logits[..., :width], taught[..., :width], labels, beta, temperature
    )
    loss = loss + sft_loss_ratio * F.cross_entropy(logits.transpose(1, 2), labels)
    loss.backward()
    found = gradients(student)
    student.zero_grad()
    return loss.item(), found


@pytest.mark.parametrize(
    ("loss", "keys"),
    [
        ({"beta": 0.0}, {}),
        ({"beta": 1.0}, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}),
        ({"beta": 0.3, "temperature": 2.0}, {"lora": True}),
        ({"beta": 0.0, "temperature": 0.7, "sft_loss_ratio": 0.4}, {"fast_path": False}),
    ],
    ids=str,
)
def test_the_loss_equals_trl(loss, keys, teacher, tmp_path, monkeypatch):
    monkeypatch.setattr(lm_head, "CPU_CHUNK", 7 * tiny.VOCABULARY)
    keys = keys | loss
    student = with_lora(tiny.model()) if keys.pop("lora", False) else tiny.model()
    sampling = {"temperature": keys.pop("temperature", 1.0)}
    trainer = distiller(student, tmp_path, teacher[1], sampling=sampling, **keys)
    expected = trl_step(student, teacher[0], list(trainer.train_dataset), **loss)
    assert_same_step(run_step(trainer), expected)
    assert trainer.evaluate(conversations())["eval_loss"] == pytest.approx(expected[0], rel=1e-5)


@pytest.mark.parametrize("size", [tiny.VOCABULARY - 8, tiny.VOCABULARY + 64])
def test_equal_tokenizers_with_unequal_padding_train(size, teacher, tmp_path):
    student = tiny.model(vocab_size=size)
    trainer = distiller(student, tmp_path, teacher[1], beta=0.5)
    expected = trl_step(student, teacher[0], list(trainer.train_dataset), beta=0.5)
    assert_same_step(run_step(trainer), expected)


def test_another_tokenizer_is_refused(tmp_path):
    (tokenizer := tiny.tokenizer()).add_tokens(["<think>"])
    folder = save(tiny.model(), tmp_path / "teacher", tokenizer)
    with pytest.raises(InputError, match=r"teacher's tokenizer is not the student's.*'<think>'"):
        distiller(tiny.model(), tmp_path / "out", folder)


def test_on_policy_steps_learn_on_the_students_samples(teacher, tmp_path, monkeypatch):
    """The student is wider than the teacher, so it may sample ids that the teacher lacks."""
    student, batches = talker(vocab_size=tiny.VOCABULARY + 200), []
    keys = {"beta": 1.0, "lmbda": 0.5, "sft_loss_ratio": 0.4, "max_steps": 2}
    trainer = distiller(student, tmp_path, teacher[1], **keys)
    loss = trainer.criterion.loss
    monkeypatch.setattr(trainer.criterion, "loss", lambda b, s: batches.append(b) or loss(b, s))
    trainer.train()
    rows = list(trainer.train_dataset)
    assert sorted(e.tokens.tolist() for e in batches[0].members) == sorted(
        row["input_ids"] for row in rows
    )
    asked = [e.tokens[~e.supervised].tolist() for e in batches[1].members]
    assert all(any(row["input_ids"][: len(p)] == p for row in rows) for p in asked)
    assert batches[1].targets.max() >= tiny.VOCABULARY
    first, second = trainer.state.log_history[:2]
    assert first["loss"] == pytest.approx(first["divergence"] + 0.4 * first["nll_loss"])
    assert second["loss"] == pytest.approx(second["divergence"])


def test_prompts_are_enough_if_every_step_samples(teacher, tmp_path):
    keys = {"lmbda": 1.0, "max_steps": 6, "learning_rate": 0.01, "do_eval": True, "eval_steps": 6}
    rows = prompts(8)
    trainer = distiller(talker(), tmp_path, teacher[1], rows[:6], dev=rows[6:], **keys)
    trainer.train()
    trainer.save_results()
    assert trainer.results["tuned_loss"] < trainer.results["base_loss"]


def test_a_quantized_teacher_teaches_and_a_resume_needs_the_same_one(teacher, tmp_path):
    keys = {"save_strategy": "steps", "save_steps": 1}
    exact = distiller(tiny.model(), tmp_path / "out", teacher[1], **keys).train().training_loss
    rounded = distiller(
        tiny.model(), tmp_path / "q", teacher[1], teacher_weight_quantize_algo="weight_only_int8"
    )
    assert 0 < abs(rounded.train().training_loss / exact - 1) < 0.02
    with torch.no_grad():
        other = save(moved(teacher[0]), tmp_path / "other")
    with pytest.raises(InputError, match=r"the teacher \(its weights\) was"):
        distiller(tiny.model(), tmp_path / "out", other, **keys).train()


def test_the_float_model_teaches_its_quantized_copy(quant):
    """The two have the same weights, so all of the first loss comes from the rounding."""
    quant.use(tiny.model(hidden_size=64, intermediate_size=64, num_hidden_layers=1))
    keys = {"quant_type": "weight_only_int4", "max_steps": 1, "logging_steps": 1}
    out = quant.export(do_qat=True, stage="distill", **keys)
    first = json.loads((out / "training/trainer_state.json").read_text())["log_history"][0]
    assert 1e-6 < first["loss"] < 0.01 * first["nll_loss"] and quant.config()


def test_distill_temperature_replaces_the_sampling_one_in_the_loss(teacher, tmp_path):
    student, keys = tiny.model(), {"beta": 0.0, "distill_temperature": 2.0}
    trainer = distiller(student, tmp_path, teacher[1], sampling={"temperature": 0.7}, **keys)
    expected = trl_step(student, teacher[0], list(trainer.train_dataset), temperature=2.0)
    assert_same_step(run_step(trainer), expected)
