"""A dry run says what the real run then does."""

import re
import shutil

import pytest
import torch

from llm.arguments import DataArgument, ModelArgument, TrainingArguments
from llm.data import Examples
from llm.modeling import load_model
from llm.parallel.plan import ParallelPlan
from llm.training import SFTTrainer
from llm.training.memory.estimate import estimate_memory
from tests.support import tiny
from tests.support.rows import chat


def figure(printed, label):
    return int(re.search(rf"{label} ([\d,]+)", printed)[1].replace(",", ""))


@pytest.mark.parametrize(
    "keys",
    [
        {"num_train_epochs": 1.5},
        {"zero_padding": True, "max_length": 200, "lora": True},
        {"fast_path": False},
    ],
)
def test_it_needs_no_weights_and_predicts_the_run(job, model_dir, tmp_path, keys):
    keys["dataset_name_or_path"] = "sculler:samples/chat/dev.json"
    bare = shutil.copytree(model_dir, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safet*"))
    printed = job.run(dry_run=True, model_name_or_path=bare, **keys)
    assert not job.out.exists() and '"learning_rate": 0.01' in printed and '"seed": 42' in printed
    job.run(**keys)
    results = job.record()["results"]
    assert figure(printed, "Steps\n ") == results["train_steps"]
    assert figure(printed, "this run computes:") == results["train_computed_tokens"]
    padding = figure(printed, "padding computed:") if "padding computed" in printed else 0
    saved = results["train_tokens"] + padding - results["train_computed_tokens"]
    assert figure(printed, "shared tokens saved:") == saved


def test_it_shows_spans_and_faulty_rows(job, tmp_path):
    rows = [chat("ask\x1b[2J", "one\ntwo"), chat("q", "a"), chat("q", "a"), chat("q", "#" * 99), {}]
    tiny.write_rows(tmp_path / "d/train.json", rows)
    tiny.write_rows(tmp_path / "d/dev.json", [chat("new", "a"), {"src": "q", "tgt": "a"}])
    keys = {"dataset_name_or_path": tmp_path / "d", "max_length": 64, "skip_bad_rows": True}
    keys |= {"long_rows": "truncate"}
    printed = job.run(dry_run=True, do_eval=True, **keys)
    assert r"given | <|im_start|>user\nask\x1b[2J<|im_end|>" in printed
    assert r"LEARNED | one\ntwo<|im_end|>" in printed
    assert "train: 5 rows read = 4 kept + 1 dropped (1 bad)" in printed
    assert re.search(r"truncated: 1\n +duplicated: 1 \(.*train.json, line 3\)", printed)
    assert re.search(r"also in train: 1 \(.*dev.json, line 2\)", printed)
    assert re.search(r"train( +\d+){4} +64\n", printed)


def test_it_reports_before_it_refuses(job):
    job.run(lora=True)
    printed = job.run(
        2, dry_run=True, device="npu", bf16=True, lora_path=job.out, lazy=True, max_steps=3
    )
    assert "memory on npu, in bfloat16" in printed and "this machine has no npu" in printed


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_another_models_adapter_is_refused(job, tmp_path, family):
    job.run(lora=True, max_steps=1)
    tiny.model(family).config.save_pretrained(tmp_path / family)
    keys = {"model_name_or_path": tmp_path / family, "output_dir": tmp_path / "new"}
    assert "trained on this model" in job.run(2, dry_run=True, lora_path=job.out, **keys)


@pytest.mark.parametrize("lora", [False, True])
def test_the_estimate_counts_what_autograd_keeps(tmp_path, lora):
    tiny.model(num_hidden_layers=12, vocab_size=tiny.VOCABULARY).save_pretrained(tmp_path)
    args = TrainingArguments(output_dir=tmp_path / "out", device="cpu")
    model = load_model(ModelArgument(model_name_or_path=tmp_path, lora=lora), args)
    rows = Examples.from_rows(tiny.token_rows(), DataArgument())
    trainer = SFTTrainer(model, args, train_dataset=rows)
    step, kept = trainer.get_train_dataloader().step(0), {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t), trainer.runner.active():
        trainer.criterion.loss(step.batches[0])
    parts = estimate_memory(ParallelPlan(model, args), trainer.runner, [step], on_cpu=True)
    assert parts["weights"] == sum(weight.nbytes for weight in model.parameters())
    measured = sum(storage.nbytes() for storage in kept.values())
    measured += 2 * 4 * len(step.batches[0].targets) * tiny.VOCABULARY  # logits, freed at once
    assert parts["weights"] + parts["activations"] == pytest.approx(measured, rel=0.2)


def test_it_advises_only_what_is_left_to_try(job, monkeypatch):
    monkeypatch.setattr("llm.training.dry_run.total_memory", lambda device: 1)
    assert "Try a lower per_device_train_batch_size" in job.run(dry_run=True)
    frugal = {"per_device_train_batch_size": 1, "recompute": True, "lora": True}
    assert "will not fit. Try bf16 or a lower max_length." in job.run(dry_run=True, **frugal)


def test_a_plan_for_many_devices_says_that_it_assumed_cpus(job, monkeypatch):
    monkeypatch.setattr("llm.modeling.devices.device_counts", dict)
    assert "set device to cuda" in job.run(dry_run=True, world_size=4, device="auto")
