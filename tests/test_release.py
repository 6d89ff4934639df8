"""The two promises to users of a release: its files open, and its documented names exist.

`release/write.py` wrote the files under `release/`, with that release's own code. Never write them
again: if a test here fails, the code must change, or gain a migration.
"""

import importlib
import inspect
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from llm import cli
from llm.arguments import InferenceArgument
from llm.arguments.paths import PACKAGE_DIR
from llm.inference import load_pretrained

RELEASE = Path(__file__).parent / "release/d7723f5"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
NAMES = json.loads((RELEASE / "names.json").read_text())
STOPPED = [name for name in EXPECTED if name.startswith("stopped_")]
# Another processor rounds differently.
TOLERANCE = 5e-4

PYTHON_NAMES = {
    "llm.arguments": "DataArgument GenerateArgument InferenceArgument ModelArgument QuantArgument "
    "TaskArgument TrainingArguments",
    "llm.checkpoint.upload": "",
    "llm.data": "load_splits Examples.from_rows",
    "llm.errors": "ScullerError InputError DivergedError StoppedError",
    "llm.evaluation": "evaluate Report.results Report.tasks Report.predictions Report.usage "
    "Report.fallbacks",
    "llm.inference": "load_pretrained Predictor.generate Predictor.stream Reply.text Reply.tokens "
    "Reply.finish_reason Reply.prompt_tokens Reply.prompt_truncated",
    "llm.modeling": "load_model load_tokenizer",
    "llm.training": "SFTTrainer.train SFTTrainer.evaluate SFTTrainer.predict "
    "SFTTrainer.evaluate_tasks SFTTrainer.save_model SFTTrainer.save_results "
    "SFTTrainer.create_optimizer SFTTrainer.create_scheduler SFTTrainer.compute_loss "
    "SFTTrainer.training_step",
}
# How many arguments the docs pass by position, and which by keyword.
CALLS = {
    "llm.data.load_splits": (2, ""),
    "llm.evaluation.evaluate": (3, "batch_size fast_path"),
    "llm.inference.load_pretrained": (1, ""),
    "llm.inference.Predictor": (3, "batch_size fast_path"),
    "llm.modeling.load_model": (2, ""),
    "llm.modeling.load_tokenizer": (1, ""),
    "llm.training.SFTTrainer": (2, "train_dataset processing_class callbacks optimizers gen_args"),
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Makes the working directory look as if the release had run in it."""
    folder = shutil.copytree(RELEASE / "stored", tmp_path / "stored").resolve()
    files = list(filter(Path.is_file, folder.rglob("*")))
    for file in files:
        file.write_bytes(file.read_bytes().replace(b"@HERE@", bytes(folder)))
    for file in folder.glob("*/checkpoint-*/checkpoint.json"):
        manifest = json.loads(file.read_text())
        if (config := file.with_name("adapter_config.json")).exists():  # it names the base's path
            manifest["files"][config.name] = config.stat().st_size
            file.write_text(json.dumps(manifest))
    for file in files:  # older than any record
        os.utime(file, (1e9, 1e9))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def sculler(stored, capsys):
    def run(command, status=0):
        found = cli.main(command.split())
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


def again(name, folder=None):
    return f"{EXPECTED[name]['command']} --output_dir {folder or name}"


def record(folder):
    return json.loads(Path(folder, "run.json").read_text())


def losses(folder):
    return [log["loss"] for log in record(folder)["history"] if "loss" in log]


@torch.no_grad()
def logits(folder):
    model, _ = load_pretrained(InferenceArgument(model_name_or_path=folder, device="cpu"))
    return model(torch.arange(3, 30)[None]).logits[0, -1, :8].tolist()


def close_to(expected):
    return pytest.approx(expected, abs=TOLERANCE)


def results_in(folder):
    files = (file for file in Path(folder).rglob("[!.]*") if file.is_file())
    return {file: file.read_bytes() for file in files}


@pytest.mark.parametrize("name", [name for name in EXPECTED if "logits" in EXPECTED[name]])
def test_a_stored_model_computes_what_it_did(name, stored):
    # An input that lies between two 8-bit levels may be rounded to either.
    tolerance = 0.02 if name == "export" else TOLERANCE
    folder = f"{name}/checkpoint-2" if name in STOPPED else name
    assert logits(folder) == pytest.approx(EXPECTED[name]["logits"], abs=tolerance)


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_resumes_to_the_result_of_an_unbroken_one(name, sculler):
    first_steps = losses(name)
    sculler(again(name))
    assert record(name)["resumed_from"].endswith("checkpoint-2")
    assert record(name)["status"] == "finished" and losses(name)[:2] == first_steps
    assert losses(name) == close_to(EXPECTED[name]["losses"])
    assert logits(name) == close_to(EXPECTED[name]["final_logits"])


def test_a_checkpoint_of_two_ranks_resumes_in_one_process(sculler):
    sculler(again("stopped_full", "out") + " --resume_from_checkpoint sharded_checkpoint")
    assert record("out")["resumed_from"].endswith("sharded_checkpoint")
    assert logits("out") == close_to(EXPECTED["stopped_full"]["final_logits"])


def test_a_stored_checkpoint_still_notices_other_settings(sculler):
    assert "seed was 42" in sculler(again("stopped_lora") + " --seed 1", status=2)
    Path("rows/train.jsonl").write_text('{"src": "a", "tgt": "b"}\n' * 8)
    assert "training data" in sculler(again("stopped_lora"), status=2)


@pytest.mark.parametrize("name", ["stopped_lora", "stopped_lazy"])
def test_a_run_whose_data_was_corrected_goes_on_from_its_weights_on_request(name, sculler):
    shutil.copy("rows/train.jsonl", "rows/train_part2.jsonl")  # the release left such a file out
    assert "An earlier release wrote" in sculler(again(name), status=2)
    first_steps = losses(name)
    sculler(again(name) + " --resume_from_checkpoint true --learning_rate 0")
    assert "corrected data" in record(name)["fallbacks"][-1] and losses(name)[:2] == first_steps
    assert len(losses(name)) == 4 and logits(name) == close_to(EXPECTED[name]["logits"])
    Path("rows/train_part2.jsonl").write_text('{"src": "a", "tgt": "b"}\n')
    assert "Undo the change" in sculler(again(name) + " --resume_from_checkpoint true", status=2)


def test_pretraining_goes_on_from_its_weights_on_a_corrected_corpus_on_request(sculler):
    name = "stopped_pretrain"
    tokens = np.fromfile(file := "corpus/animals_text_document.bin", np.uint16)
    tokens[::-1].tofile(file)
    assert "An earlier release wrote" in sculler(again(name), status=2)
    first_steps = losses(name)
    sculler(again(name) + " --resume_from_checkpoint true --learning_rate 0")
    assert "corrected data" in record(name)["fallbacks"][-1] and losses(name)[:2] == first_steps
    assert len(losses(name)) == 4 and logits(name) == close_to(EXPECTED[name]["logits"])
    tokens.tofile(file)  # the newest checkpoint is now this version's, so a change is the user's
    assert "Undo the change" in sculler(again(name) + " --resume_from_checkpoint true", status=2)


@pytest.mark.parametrize("name", ["adapter", "adapter_changed_base"])
def test_a_stored_adapter_merges_into_the_base_that_it_was_trained_on(name, sculler):
    sculler(f"merge --lora_path {name} --output_dir out")
    assert logits("out") == close_to(EXPECTED[name]["logits"])


def test_a_stored_adapter_trains_further(sculler):
    command = again("adapter", "out").replace("--lora --lora_rank 2", "--lora_path adapter")
    sculler(command + " --eval_on_start")
    scored = record("adapter")["results"]["eval_loss"]
    assert record("out")["history"][0]["eval_loss"] == close_to(scored)


@pytest.mark.parametrize("name", ["adapter", "merged", "export", "evaluation"])
def test_a_stored_result_is_replaced_only_on_request(name, sculler):
    before = results_in(name)
    sculler(again(name), status=2)
    assert results_in(name) == before
    sculler(again(name) + " --overwrite_output_dir")
    assert record(name)["status"] == "finished"
    assert Path(name, "run.json").read_bytes() != before[Path(name, "run.json")]


def test_a_stopped_evaluation_keeps_its_answers(sculler):
    sculler(again("evaluation", "stopped_evaluation"))
    assert record("stopped_evaluation")["execution"]["resumed_answers"] == 2
    predictions = [
        [json.loads(line)["prediction"] for line in lines.read_text().splitlines()]
        for lines in (Path(f, "predictions.jsonl") for f in ("evaluation", "stopped_evaluation"))
    ]
    assert len(predictions[0]) == 4 and predictions[0] == predictions[1]


def test_stored_records_are_reported(sculler):
    Path("sweep.json").unlink()  # a config, which the report would name as skipped
    printed = sculler("report .")
    assert "warning" not in printed
    assert all(name in printed for name in ("adapter_changed_base", "export", "small", *STOPPED))
    assert f"{record('adapter')['results']['eval_loss']:.4f}" in printed
    sculler("report --compare adapter adapter --tolerance 0")


def test_a_stored_sweep_keeps_its_finished_jobs_and_takes_new_ones(sculler):
    before = results_in("sweep/small")
    assert "2 jobs have finished already" in sculler(again("sweep"))
    assert results_in("sweep/small") == before
    assert "small" in Path("sweep/report.md").read_text()

    config = json.loads(Path("sweep.json").read_text())
    config["variants"]["large"] = {"lora": True, "lora_rank": 4}
    Path("sweep.json").write_text(json.dumps(config))
    waiting = re.findall(r"^(\w+): (finetune|eval)$", sculler(again("sweep") + " --dry_run"), re.M)
    assert waiting == [("large", "finetune"), ("large", "eval")]


@pytest.mark.parametrize("verb", NAMES["commands"])
def test_a_command_keeps_its_keys_and_their_choices(verb, sculler):
    parts = re.split(r"^  --(\w+)", sculler(f"{verb} --help"), flags=re.M)
    described = dict(zip(parts[1::2], parts[2::2], strict=True))
    for name in NAMES["commands"][verb]["classes"].split():
        for key, choices in NAMES["keys_and_choices"][name].items():
            assert key in described
            assert all(choice in "".join(described[key].split()) for choice in choices.split()), key


@pytest.mark.parametrize("verb", NAMES["commands"])
def test_a_command_still_knows_other_tools_keys(verb, sculler):
    keys = [*NAMES["commands"][verb]["other_tools_keys"].split(), "never_a_key"]
    printed = sculler(" ".join([verb, *(f"--{key}=null" for key in keys)]), status=2)
    assert re.findall(r"Unknown key '(\w+)'", printed) == ["never_a_key"]


def test_scripts_configs_samples_and_templates_are_still_shipped():
    assert [name for name in NAMES["files"] if not (PACKAGE_DIR / name).is_file()] == []


@pytest.mark.parametrize("module", PYTHON_NAMES)
def test_python_names_still_exist(module):
    imported = importlib.import_module(module)
    for name in PYTHON_NAMES[module].split():
        name, _, member = name.partition(".")
        found = getattr(imported, name)
        assert not member or hasattr(found, member) or member in found.__annotations__, member


@pytest.mark.parametrize("name", CALLS)
def test_python_functions_take_their_documented_arguments(name):
    module, _, function = name.rpartition(".")
    count, keywords = CALLS[name]
    signature = inspect.signature(getattr(importlib.import_module(module), function))
    assert signature.bind(*range(count), **dict.fromkeys(keywords.split()))


def test_the_argument_classes_keep_their_fields():
    arguments = importlib.import_module("llm.arguments")
    for name in PYTHON_NAMES["llm.arguments"].split():
        fields = inspect.signature(getattr(arguments, name).__init__).parameters
        assert NAMES["keys_and_choices"][name].keys() <= fields.keys()
