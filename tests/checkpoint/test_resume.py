"""Stopping and resuming, and what a run does to its output folder."""

import contextlib
import json
import os
import re
import shutil
import signal

import pytest
import torch
from safetensors.torch import load, load_file

from llm import atomic
from llm.checkpoint.checkpoints import Checkpoint
from llm.objectives.criterion import Criterion
from llm.outputs import inventory
from llm.training import SFTTrainer
from llm.training.records.progress import ProgressCallback
from tests.support import tiny
from tests.support.file_events import snapshot_every_change, visible_files

NOISY = {"lora": True, "lora_dropout": 0.2, "num_train_epochs": 2}
BEST = {"evaluation_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}


@contextlib.contextmanager
def signal_after(step, number=signal.SIGTERM, event="on_step_end"):
    def send(self, args, state, control, **_):
        if state.global_step == step:
            os.kill(os.getpid(), number)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ProgressCallback, event, send)
        yield


def stop_at(job, step, **keys):
    with signal_after(step):
        job.run(143, **keys)


def curve(record):
    return [(log["step"], log.get("loss"), log.get("eval_loss")) for log in record["history"]]


@pytest.mark.parametrize(
    "keys",
    [
        NOISY | BEST | {"learning_rate": 0.3, "eval_steps": 3},
        {"zero_padding": True, "max_length": 128, "num_train_epochs": 2, "save_strategy": "epoch"},
    ],
    ids=["lora with dropout and a best model", "full, packed"],
)
def test_a_run_killed_at_any_point_ends_with_the_same_weights(job, keys, tmp_path):
    job.keys |= {"save_steps": 5, "save_total_limit": 1} | keys
    with snapshot_every_change(job.out, tmp_path / "killed", only_visible=True):
        job.run()
    states = list((tmp_path / "killed").iterdir())
    assert len(states) > 20
    for folder in states:
        assert all(Checkpoint.open(path).is_complete for path in folder.glob("checkpoint-*"))
        if (folder / "config.json").exists() or (folder / "adapter_config.json").exists():
            assert job.weights(folder) == job.weights()
        if not (folder / "run.json").exists() or job.record(folder)["status"] != "finished":
            job.run(output_dir=folder)
        assert job.weights(folder) == job.weights()
        assert curve(job.record(folder)) == curve(job.record())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_real_process_resumes_exactly(job, number, tmp_path):
    job.keys |= NOISY | {"num_train_epochs": 10, "save_steps": 4, "save_total_limit": 2}
    (started := job.start()).wait_for("step 9/")
    os.kill(started.process.pid, number)
    assert started.result() == (130 if number == signal.SIGINT else -9)
    assert "Traceback" not in started.printed
    assert "Resuming from" in job.run()
    job.run(output_dir=tmp_path / "unbroken", save_strategy="no")
    assert job.weights() == job.weights(tmp_path / "unbroken")


@pytest.mark.parametrize("family", ["mixtral", "gpt2", "gemma3", "bloom"])
@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor"])
def test_other_models_and_optimizers_resume_exactly(job, family, optim, tmp_path):
    tiny.model(family).save_pretrained(tmp_path / family)
    job.keys |= {"tokenizer_name_or_path": job.keys["model_name_or_path"], "optim": optim}
    job.keys |= {"model_name_or_path": tmp_path / family, "hidden_dropout_prob": 0.1}
    stop_at(job, 2)
    job.run()
    job.run(output_dir=tmp_path / "unbroken")
    assert job.weights() == job.weights(tmp_path / "unbroken")


@pytest.mark.parametrize("event", ["on_step_end", "on_prediction_step"])
def test_an_evaluation_that_a_signal_cut_short_is_made_up(job, event, tmp_path):
    job.keys |= BEST | {"save_strategy": "no", "per_device_eval_batch_size": 1}
    with signal_after(4, event=event):
        assert "run the same command to resume" in job.run(143)
    assert job.record()["status"] == "interrupted" and not (job.out / "config.json").exists()
    job.run()
    job.run(output_dir=tmp_path / "unbroken")
    assert curve(job.record()) == curve(job.record(tmp_path / "unbroken"))


def test_a_step_may_be_divided_differently_after_resuming(job, tmp_path):
    job.keys |= {"optim": "sgd", "learning_rate": 0.5}
    stop_at(job, 3)
    job.run(per_device_train_batch_size=1, gradient_accumulation_steps=4, recompute=True)
    job.run(output_dir=tmp_path / "unbroken")
    torch.testing.assert_close(load(job.weights()), load(job.weights(tmp_path / "unbroken")))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"learning_rate": 0.02}, "learning_rate was 0.01, and is 0.02. Set resume_from"),
        ({"seed": 1}, "seed was 42"),
        ({"gradient_accumulation_steps": 3}, "global batch"),
        ({"chat_template": "none"}, "training data"),
        ({"lora_rank": 4}, "lora_rank was 8, and is 4"),
        ({"lora": False}, "lora was True"),
        ({"seed": 1, "resume_from_checkpoint": True}, "seed was 42"),
        ({"max_steps": 1, "resume_from_checkpoint": True}, "past this run's last step"),
        ({"do_train": False, "do_eval": True}, "holds a training run"),
    ],
)
def test_a_changed_run_is_refused_and_nothing_is_lost(job, keys, message):
    job.keys |= {"lora": True}
    stop_at(job, 2)
    before = (job.out / "run.json").read_bytes()
    assert message in job.run(2, **keys)
    assert job.checkpoints() == [2] and (job.out / "run.json").read_bytes() == before


def test_a_model_is_known_by_its_weights_not_its_path(job, tmp_path):
    stop_at(job, 2, lora=True)
    moved = shutil.copytree(job.keys["model_name_or_path"], tmp_path / "moved")
    changed = tiny.model()
    changed.model.norm.weight.data[0] += 1e-3
    changed.save_pretrained(moved)
    assert "model (its weights)" in job.run(2, lora=True, model_name_or_path=moved)
    tiny.model().save_pretrained(moved)
    assert "Resuming" in job.run(lora=True, model_name_or_path=moved)


def test_a_finished_run_goes_on_only_when_told_to(job):
    job.run(save_steps=2)
    assert "holds a finished run" in job.run(2)
    resume = {"resume_from_checkpoint": job.out / "checkpoint-4", "save_steps": 2}
    assert "set aside" in job.run(max_steps=8, learning_rate=0.08, **resume)
    rates = [log["learning_rate"] for log in job.record()["history"] if "learning_rate" in log]
    assert rates[0] == 0.01 and rates[4:] == pytest.approx([0.04, 0.03, 0.02, 0.01])
    assert job.checkpoints() == [2, 4, 6, 8]
    assert (job.out / "superseded-1-checkpoint-6/model.safetensors").exists()


@pytest.mark.parametrize("output", ["out", "elsewhere"])
def test_a_command_that_names_a_checkpoint_also_resumes_where_it_stopped(job, output, tmp_path):
    job.run()
    job.keys |= {"resume_from_checkpoint": job.out / "checkpoint-6", "max_steps": 12}
    job.keys |= {"output_dir": tmp_path / output, "save_total_limit": 1}
    stop_at(job, 9)
    assert "at step 9" in job.run()


def test_old_scores_are_not_given_for_new_dev_data(job, data_dir, tmp_path):
    job.keys |= {"do_eval": True, "eval_steps": 3}
    job.run()
    data = shutil.copytree(data_dir, tmp_path / "data")
    shutil.copy(data / "test.json", data / "dev.json")
    job.run(dataset_name_or_path=data, resume_from_checkpoint=True)
    assert job.record()["results"]["eval_samples"] == 3


@pytest.mark.parametrize("event", ["on_train_end", "the save"])
def test_a_signal_at_the_very_end_still_leaves_the_model(job, event, monkeypatch):
    def send(*_, **__):
        os.kill(os.getpid(), signal.SIGTERM)

    if event == "the save":
        monkeypatch.setattr(
            "llm.training.checkpointing.saving.save_tokenizer_and_generation_config", send
        )
    else:
        monkeypatch.setattr(ProgressCallback, event, send)
    assert "with the model in" in job.run(143, save_strategy="no")
    assert job.weights() and "finished run" in job.run(2, save_strategy="no")


@pytest.mark.parametrize("damage", ["optimizer.pt", "checkpoint.json"])
def test_an_incomplete_checkpoint_is_passed_over(job, damage, tmp_path):
    stop_at(job, 4, save_steps=2)
    (job.out / "checkpoint-4" / damage).write_bytes(b"cut")
    printed = job.run(save_steps=2)
    assert "checkpoint-2, at step 2" in printed and "incomplete checkpoint-4" in printed
    job.run(output_dir=tmp_path / "unbroken")
    assert job.weights() == job.weights(tmp_path / "unbroken")


def zero_a_part(file):
    data = bytearray(file.read_bytes())
    start = len(data) // 2
    data[start : start + len(data) * 3 // 10] = bytes(len(data) * 3 // 10)
    file.write_bytes(data)


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.pt", "trainer_state.json"])
def test_a_checkpoint_whose_content_changed_is_set_aside(job, file, tmp_path, monkeypatch):
    monkeypatch.setattr("llm.checkpoint.checkpoints._BLOCK", 4096)
    stop_at(job, 4, save_steps=2)
    zero_a_part(job.out / "checkpoint-4" / file)
    assert "is damaged" in job.run(2, resume_from_checkpoint=job.out / "checkpoint-4")
    printed = job.run(save_steps=2)
    assert "checkpoint-2, at step 2" in printed and "damaged checkpoint-4 is set aside" in printed
    job.run(output_dir=tmp_path / "unbroken")
    assert job.weights() == job.weights(tmp_path / "unbroken")


def test_a_damaged_best_checkpoint_does_not_become_the_result(job, monkeypatch):
    def score(self, examples, prefix):
        return {"eval_loss": float(self.state.global_step)}

    monkeypatch.setattr(SFTTrainer, "_score", score)
    stop_at(job, 3, **BEST)
    zero_a_part(job.out / "checkpoint-2/model.safetensors")
    assert "checkpoint-2, is gone or damaged" in job.run(**BEST)
    assert job.weights() == job.weights(job.out / "checkpoint-4")


@pytest.mark.parametrize("key", ["files", "version", "step", "identity", "progress", "branch"])
def test_a_manifest_that_lacks_a_key_is_set_aside(job, key):
    stop_at(job, 2, save_steps=1, max_steps=3)
    manifest = json.loads((file := job.out / "checkpoint-2/checkpoint.json").read_text())
    del manifest[key]
    file.write_text(json.dumps(manifest))
    assert "checkpoint.json is damaged" in job.run(2, resume_from_checkpoint=file.parent)
    printed = job.run(max_steps=3)
    assert "at step 1" in printed and "checkpoint-2 is set aside" in printed


def as_first_release(folder):
    """Gives the folder a ledger of version 1, which lists files and names no owner."""
    files = json.loads((folder / inventory.NAME).read_text())["files"]
    (folder / inventory.NAME).unlink()
    (folder / inventory.VERSION_1_NAME).write_text(json.dumps({"version": 1, "files": files}))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("saves", ["steps", "no"])
def test_a_finished_run_whose_record_was_truncated_is_not_trained_over(job, saves, version):
    job.keys |= {"max_steps": 2, "save_strategy": saves}
    job.run()
    if version == 1:
        as_first_release(job.out)
    os.truncate(job.out / "run.json", 100)
    before = visible_files(job.out)
    assert re.search("holds a finished run|run.json is damaged", job.run(2))
    assert visible_files(job.out) == before


@pytest.mark.parametrize("data", ["", "*.json", "**/*.json"], ids=["folder", "glob", "deep glob"])
def test_a_run_whose_output_dir_is_its_data_folder_resumes(job, data, data_dir, tmp_path):
    job.out.mkdir()
    shutil.copy(data_dir / "train.json", job.out / "rows.json")
    job.keys |= {"dataset_name_or_path": job.out / data, "lora": True}
    stop_at(job, 2)
    printed = job.run()
    assert "at step 2" in printed and "not read" not in printed
    job.run(overwrite_output_dir=True)
    job.run(dataset_name_or_path=data_dir, output_dir=tmp_path / "unbroken")
    assert job.weights() == job.weights(tmp_path / "unbroken")


@pytest.mark.parametrize("version", [1, 2])
def test_a_copy_without_hidden_files_resumes(job, version, tmp_path):
    def copy(name):
        if version == 1:
            as_first_release(job.out)
        job.out = shutil.copytree(job.out, tmp_path / name, ignore=shutil.ignore_patterns(".*"))
        job.keys["output_dir"] = job.out

    stop_at(job, 2)
    copy("stopped")
    assert "at step 2" in job.run()
    copy("finished")
    assert "holds a finished run" in job.run(2)
    assert "at step 6" in job.run(resume_from_checkpoint=True, max_steps=7)


def test_the_best_and_the_newest_survive_rotation(job, monkeypatch):
    def score(self, examples, prefix):
        return {"eval_loss": 1.0, "eval_ppl": abs(self.state.global_step - 4) + 1.0}

    monkeypatch.setattr(SFTTrainer, "_score", score)
    job.run(**NOISY, **BEST, metric_for_best_model="ppl", save_steps=3, save_total_limit=1)
    assert job.checkpoints() == [4, 12]
    assert job.weights() == job.weights(job.out / "checkpoint-4")
    assert job.record()["results"]["eval_ppl"] == 1.0


def test_overwriting_removes_only_our_files(job):
    job.run(save_steps=2)
    theirs = [job.out / name for name in ("README.md", "checkpoint-2/notes.txt", "plots/a.png")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    shutil.copytree(job.out / "checkpoint-4", job.out / "keep-checkpoint-4")
    job.run(overwrite_output_dir=True, lora=True, save_steps=2)
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    assert Checkpoint.open(job.out / "keep-checkpoint-4").is_complete
    assert [file.name for file in job.out.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert not (job.out / "checkpoint-2/model.safetensors").exists()


def test_other_peoples_models_and_our_inputs_are_never_replaced(job, model_dir, tmp_path):
    job.keys |= {"overwrite_output_dir": True}
    foreign = shutil.copytree(model_dir, tmp_path / "foreign")
    assert "did not write" in job.run(2, output_dir=foreign)
    job.run()
    weights = job.weights()
    for source in (job.out, job.out / "checkpoint-6"):
        assert "holds this run's model_name_or_path" in job.run(2, model_name_or_path=source)
    for key in ("tokenizer_name_or_path", "chat_template"):
        assert f"holds this run's {key}" in job.run(2, **{key: job.out})
    job.run(2, lora=True, lora_target="nothing")
    assert job.weights() == weights


def test_a_full_disk_is_a_short_error_and_loses_nothing(job, monkeypatch):
    stop_at(job, 2)

    def fail(*_):
        raise RuntimeError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fail)
        assert "What was saved before is intact" in job.run(1)
    assert job.checkpoints() == [2] and not list(job.out.glob(f"{atomic.SCRATCH}*"))
    assert "Resuming" in job.run()


def poison(monkeypatch, calls):
    """Makes the loss of these micro-batches NaN."""
    real, count = Criterion.loss, iter(range(1000))
    monkeypatch.setattr(
        Criterion, "loss", lambda *args: real(*args) * (torch.nan if next(count) in calls else 1)
    )


def test_repeated_non_finite_losses_stop_the_run(job, monkeypatch):
    poison(monkeypatch, range(4, 1000))
    assert "3 steps in a row, up to step 5" in job.run(1, save_steps=1)
    assert job.checkpoints() == [1, 2] and not (job.out / "config.json").exists()
    assert job.record()["status"] == "failed"


def test_one_non_finite_step_is_skipped_and_recorded(job, monkeypatch):
    poison(monkeypatch, [4])
    job.run()
    assert job.record()["fallbacks"] == ["1 of 6 steps were skipped as not finite."]
    assert all(w.isfinite().all() for w in load_file(job.out / "model.safetensors").values())


@pytest.mark.parametrize("keys", [{"save_steps": 1}, {"max_steps": 1, "save_strategy": "no"}])
def test_weights_that_blew_up_are_not_saved(job, keys, monkeypatch):
    monkeypatch.setattr("llm.arguments.limits.MAX_FLOAT", 1e38)  # to overflow in one step
    assert "not finite" in job.run(1, learning_rate=1e38, **keys)
    assert not list(job.out.rglob("*.safetensors"))
