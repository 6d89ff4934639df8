"""Sweeps: their checks, their order, and running one again."""

import io
import json
import os
import shutil
import signal
import subprocess

import pytest

from llm import cli
from llm.sweeping import runner
from tests.checkpoint.test_resume import signal_after
from tests.reporting.test_report import rows_of
from tests.support import tiny


class Inline:
    """Stands in for a job's process, which would spend ten seconds on its imports."""

    def __init__(self, started, command, env, **_):
        self.stdin, self.returncode, self.started, self.env = io.BytesIO(), None, started, env

    def poll(self):
        if self.returncode is None:
            words = json.loads(self.stdin.getvalue())
            keys = dict(word[2:].split("=", 1) for word in words[1:])
            self.started.append((words[0], keys.get("run_name")))
            self.returncode = cli.main(words)
        return self.returncode


class Sweeper:
    def __init__(self, job, folder, monkeypatch):
        (quiz := folder / "quiz.csv").write_text("Why?,a,b,c,d,A\n")
        base = {k: str(v) for k, v in job.keys.items() if k not in ("output_dir", "device")}
        self.keys = {
            "output_dir": str(job.out),
            "base": base | {"do_eval": True, "evaluation_strategy": "no"},
            "variants": {"full": {}, "lora/8": {"lora": True}},
            "eval": {"task": "arc", "data_path": str(quiz)},
            "devices": ["cpu"],
        }
        self.job, self.file, self.started = job, folder / "sweep.json", []
        fake = type("subprocess", (), vars(subprocess) | {"Popen": self._popen})
        monkeypatch.setattr(runner, "subprocess", fake)

    def _popen(self, command, **options):
        return Inline(self.started, command, **options)

    def run(self, status=0, **keys):
        self.file.write_text(json.dumps(self.keys | keys))
        self.started.clear()
        self.job.capsys.readouterr()
        found = cli.main(["sweep", str(self.file)])
        printed = "".join(self.job.capsys.readouterr())
        assert found == status, printed
        return printed


@pytest.fixture
def sweep(job, tmp_path, monkeypatch):
    return Sweeper(job, tmp_path, monkeypatch)


INT8 = {"do_ptq": True, "quant_type": "weight_only_int8"}


def test_every_stage_and_then_only_what_is_new(sweep, job):
    sweep.keys["variants"] |= {"untuned": {"do_train": False}, "prefix": {"prefix_tuning": True}}
    sweep.keys |= {"merge": {}, "quant": INT8, "quant_best": "eval_loss"}
    sweep.keys["variants"]["full"] = {"learning_rate": 0}
    assert "The best eval_loss is that of lora/8" in sweep.run()
    assert [name for verb, name in sweep.started if verb == "quant"] == ["lora/8 export"]
    assert job.record(job.out / "lora_8/export-export/quant")["model"]["name"].endswith("merge")
    tuning, exports = rows_of(job.out / "tuning.csv"), rows_of(job.out / "export.csv")
    assert {*tuning, *exports} == {"full", "lora/8", "untuned", "prefix", "lora/8 export"}
    assert all(row["ARC %"] for row in (*tuning.values(), *exports.values()))

    assert "skipped" not in sweep.run() and not sweep.started
    shutil.rmtree(job.out / "lora_8/merge")
    record = job.record(job.out / "lora_8/export-export/quant")
    state = json.loads((job.out / "sweep_state.json").read_text())
    for entry in state["jobs"].values():  # records count whole seconds
        entry["source"] = "earlier" if "export" in entry["name"] else entry["source"]
    (job.out / "sweep_state.json").write_text(json.dumps(state))
    sweep.run()
    assert [verb for verb, _ in sweep.started] == ["merge", "quant", "eval"]
    assert job.record(job.out / "lora_8/export-export/quant")["results"] != record["results"]
    changed = sweep.keys["variants"] | {"lora/8": {"lora": True, "lora_rank": 4}}
    assert "has finished with another lora_rank" in sweep.run(2, variants=changed)


def test_a_failed_run_is_recorded_and_the_rest_go_on(sweep, job):
    grid = {"learning_rate": [1e30, 0.01]}
    assert "These failed: learning_rate=1e+30" in sweep.run(1, variants=None, grid=grid)
    assert {row["Status"] for row in rows_of(job.out / "tuning.csv").values()} == {"failed", ""}
    assert [verb for verb, _ in sweep.started] == ["finetune", "finetune", "eval"]


def test_a_stopped_run_resumes(sweep, job):
    def stop_both(process):
        status = real(process)
        os.kill(os.getpid(), signal.SIGTERM)
        return status

    real = Inline.poll
    with pytest.MonkeyPatch.context() as patch, signal_after(2):
        patch.setattr(Inline, "poll", stop_both)
        assert "Run the same command to resume" in sweep.run(143)
    assert "at step 2" in sweep.run() and len(sweep.started) == 4


def test_all_configs_are_checked_before_any_run(sweep, job, tmp_path):
    variants = {"good": {}, "typo": {"lora_rnk": 4}, "mixed": {"do_gptq": True}}
    printed = sweep.run(2, variants=variants, eval={"task": "mmul"})
    assert all(word in printed for word in ("typo (finetune): Unknown", "mixed (", "'mmul'"))
    variants = {"good": {}, "target": {"lora": True, "lora_target": "nothing"}}
    printed = sweep.run(2, variants=variants, quant=INT8 | {"group_size": 7})
    assert "no linear layer nothing" in printed and "group_size" in printed
    assert "gives only" in sweep.run(2, quant=INT8, quant_best="mmlu_acc")
    assert "would share" in sweep.run(2, variants={"a b": {}, "A/b": {}})
    assert not sweep.started and not job.out.exists()


def test_runs_get_devices_of_their_own(sweep, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setattr("llm.sweeping.preflight.check", lambda *_: None)
    seen = []

    def fail(process):
        seen.append(process.env["CUDA_VISIBLE_DEVICES"])
        process.returncode = 1
        return 1

    monkeypatch.setattr(Inline, "poll", fail)
    variants = {"two": {"nproc_per_node": 2}, "one": {}}
    sweep.run(1, variants=variants, devices="cuda:0,cuda:1,cuda:2")
    assert seen == ["4,5", "6"]


def test_a_real_process_and_no_secret_on_disk(sweep, job, monkeypatch):
    monkeypatch.setattr(runner, "subprocess", subprocess)
    base = {"model_name_or_path": str(job.keys["model_name_or_path"]), "hub_token": "hf_secret"}
    printed = sweep.run(base=base, variants=None, stages=["quant"], quant=INT8, eval=None)
    assert rows_of(job.out / "export.csv")["base export"]["Bits"] == "8.0"
    files = [file.read_bytes() for file in job.out.rglob("*") if file.is_file()]
    assert not any(b"hf_secret" in data for data in (*files, printed.encode()))


def test_the_shipped_sweep_passes_its_checks(sweep, tmp_path):
    config = json.loads((tiny.PACKAGE_DIR / "config/smollm/sweep.json").read_text())
    tiny.model(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    config["base"]["model_name_or_path"] = str(tmp_path / "model")
    config |= {"eval": sweep.keys["eval"], "output_dir": sweep.keys["output_dir"]}
    printed = sweep.run(**config, dry_run=True)
    assert printed.count(": finetune") == 8 and printed.count(": quant, if") == 21


def test_scores_that_do_not_compare_are_not_ranked(sweep):
    sweep.keys |= {"variants": {"replies": {}, "all": {"train_on_prompt": True}}, "eval": None}
    sweep.keys |= {"quant": INT8, "quant_best": "eval_loss"}
    sweep.keys["base"]["max_steps"] = 1
    assert "cannot rank replies against all" in sweep.run(2) and not sweep.started
    with pytest.MonkeyPatch.context() as patch:  # as with a score that no check can foresee
        patch.setattr("llm.sweeping.preflight.check", lambda *_: None)
        assert "Nothing is exported" in sweep.run(1)
    assert [verb for verb, _ in sweep.started] == ["finetune", "finetune"]


def test_preference_runs_with_different_losses_are_ranked_by_accuracy_alone(sweep):
    data = {"dataset_name_or_path": "sculler:samples/preferences", "max_samples": 4}
    sweep.keys["base"] |= data | {"stage": "dpo", "max_steps": 1}
    sweep.keys |= {"variants": None, "grid": {"beta": [0.1, 0.5]}, "eval": None, "quant": INT8}
    assert "by different losses" in sweep.run(2, quant_best="eval_loss")
    sweep.run(quant_best="eval_rewards/accuracies")
    assert [verb for verb, _ in sweep.started] == ["finetune", "finetune", "quant"]


def test_the_lowest_perplexity_is_the_best(sweep):
    sweep.keys["base"]["max_steps"] = 1
    variants = {"still": {"learning_rate": 0}, "tuned": {}}
    printed = sweep.run(variants=variants, eval=None, quant=INT8, quant_best="eval_ppl")
    assert "The best eval_ppl is that of tuned" in printed


@pytest.mark.parametrize("way", ["path", "glob", "catalog", "eval_dataset", "benchmark"])
def test_a_stale_result_is_refused_whichever_key_names_it(way, sweep, data_dir, tmp_path):
    data = shutil.copytree(data_dir, tmp_path / "data")
    (data / "dataset_info.json").write_text('{"tickets": {"file_name": "train.json"}}')
    names = {"glob": str(data / "tr*.json"), "catalog": "tickets"}
    base = {"dataset": names.get(way, str(data / "train.json")), "dataset_dir": str(data)}
    base |= {"eval_dataset": str(data / "dev.json"), "dataset_name_or_path": None, "max_steps": 1}
    sweep.keys["base"] |= base
    sweep.keys |= {"variants": {"lora": {"lora": True}}}
    sweep.run()
    files = {"eval_dataset": data / "dev.json", "benchmark": tmp_path / "quiz.csv"}
    os.utime(file := files.get(way, data / "train.json"), (2**32, 2**32))
    assert "2 jobs have finished" in sweep.run(dry_run=True)
    file.write_bytes(file.read_bytes().replace(b"?", b"!").replace(b" the ", b" teh "))
    os.utime(file, (2**32, 2**32))
    assert sweep.run(2).count(f"{file} has changed since lora") == 1
