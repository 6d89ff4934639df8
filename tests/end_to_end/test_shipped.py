"""What users get: the configs and the installed package."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from llm import cli
from llm.arguments.commands.reference import configs_of, reference
from llm.arguments.paths import resolve_path
from tests.conftest import ROOT, SMOLLM
from tests.support import tiny
from tests.support.tuning import save_base


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def distinct_configs(verb):
    """The tests replace the model, so configs that differ only in it and their output are one."""
    by_content = {}
    for config in configs_of(verb):
        keys = json.loads(resolve_path(config).read_text())
        keys |= dict.fromkeys(("model_name_or_path", "teacher_model_name_or_path", "output_dir"))
        by_content.setdefault(json.dumps(keys, sort_keys=True), config)
    # The other stages' configs name the folder of their own family's lora.json.
    chained = [config for config in configs_of(verb) if config.endswith("/lora.json")]
    return sorted({*by_content.values(), *chained})


@pytest.mark.parametrize("config", distinct_configs("finetune"))
def test_every_config_runs_from_any_folder(config, model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = [f"--model_name_or_path={model_dir}", "--max_steps=3", "--eval_on_start"]
    flags += ["--galore_rank=8"] * ("galore" in config)
    if "distill" in config:
        teacher = save_base(tmp_path / "teacher", hidden_size=64, initializer_range=0.2)
        flags.append(f"--teacher_model_name_or_path={teacher}")
    elif "grpo" in config:
        flags += ["--max_completion_length=1", "--no_eval_base_model", "--no_eval_on_start"]
    elif config.endswith(("/dpo.json", "/kto.json")):  # a random model learns only these rows
        lines = resolve_path("sculler:samples/preferences/train.json").read_text().splitlines()
        file = tiny.write_rows(tmp_path / "pairs.jsonl", map(json.loads, lines[:8]))
        flags += [f"--dataset_name_or_path={file}", f"--eval_dataset={file}"]
    assert cli.main(["finetune", config, *flags]) == 0
    (file,) = tmp_path.glob("checkpoints/*/run.json")
    record = json.loads(file.read_text())
    if "grpo" not in config:  # a random model earns no reward
        assert record["results"]["eval_loss"] < record["history"][0]["eval_loss"]
    assert not any(split["rows_dropped"] for split in record["data"].values())
    if config.endswith("/lora.json"):
        assert cli.main(["merge", config.replace("lora.json", "merge.json")]) == 0
        assert list(tmp_path.glob("checkpoints/*_merged/model.safetensors"))
        assert cli.main(["generate", config.replace("lora.json", "generate.json")]) == 0
        assert list(tmp_path.glob("checkpoints/*_replies.jsonl"))
        (tmp_path / "quiz.csv").write_text("Why?,a,b,c,d,A\n")
        local = ["--data_path=quiz.csv,quiz.csv", "--num_fewshot=0"]
        assert cli.main(["eval", config.replace("lora.json", "eval.json"), *local]) == 0
        assert list(tmp_path.glob("checkpoints/*_eval/report.txt"))


@pytest.mark.parametrize("config", distinct_configs("quant"))
def test_every_quantizing_config_runs(config, quant):
    quant.use(tiny.model(hidden_size=64, intermediate_size=64, num_hidden_layers=1))
    flags = quant.argv(dataset_name_or_path=None, per_device_train_batch_size=None)
    assert cli.main(["quant", config, *flags]) == 0
    assert "do not apply" not in quant.capsys.readouterr().err
    results = quant.record()["results"]
    assert results["eval_loss"] == pytest.approx(results["float_eval_loss"], abs=0.1)


@pytest.mark.hub
@pytest.mark.thorough
def test_the_script_tunes_a_real_model(tmp_path):
    flags = [f"--model_name_or_path={SMOLLM}", f"--output_dir={tmp_path}", "--max_steps=6"]
    run(sys.executable, "run_finetune.py", "config/qwen/lora.json", *flags, cwd=ROOT / "llm")
    results = json.loads((tmp_path / "all_results.json").read_text())
    assert results["eval_loss"] < results["train_loss"] - 0.3
    assert results["train_computed_tokens"] < 0.8 * results["train_tokens"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_shipped_config(source, model_dir, tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    shutil.copytree(ROOT / "llm", clone / "llm", ignore=shutil.ignore_patterns("checkpoints"))
    shutil.copytree(ROOT / "quantization", clone / "quantization")
    for name in ("setup.py", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for action in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        run(*git, *action)
    commit = run(*git, "rev-parse", "HEAD").strip()

    pip, offline = (
        [sys.executable, "-m", "pip"],
        ["--no-deps", "--no-build-isolation", "--no-index"],
    )
    package = f"git+{clone.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", *offline, "-w", tmp_path, clone)
        (package,) = tmp_path.glob("*.whl")
    run(*pip, "install", *offline, "--target", site, package)
    shutil.rmtree(clone)

    assert [path.name for path in (site / "bin").iterdir()] == ["sculler"]
    if source == "git":  # pip built the same wheel, from a checkout of its own
        assert (site / "llm/COMMIT").read_text().strip() == commit
        return
    command = [site / "bin/sculler", "finetune", "sculler:config/qwen/lora.json", "--max_steps=2"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    run(*command, f"--model_name_or_path={model_dir}", cwd=tmp_path, env=environment)
    record = json.loads((tmp_path / "checkpoints/qwen_lora/run.json").read_text())
    assert (record["status"], record["code"]["commit"]) == ("finished", commit)


def test_the_gpu_benchmark_runs_at_toy_size(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = importlib.import_module("gpu")
    monkeypatch.setattr(benchmark, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    benchmark.main(["--toy", "--rounds=1"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "| toy" in line]
    losses = [float(row[-1][:-2]) for row in rows]
    assert len(rows) == 5 and losses == pytest.approx([losses[0]] * 5, abs=0.01)


def test_the_argument_reference_is_current():
    assert (ROOT / "docs/arguments.md").read_text() == reference(), "run `make docs`"


def test_an_unknown_command(capsys):
    assert cli.main(["train"]) == 2
    assert "finetune" in capsys.readouterr().err
