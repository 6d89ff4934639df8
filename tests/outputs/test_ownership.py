"""Each output has one owner: no command replaces another's files, or its own inputs."""

import itertools
import json
import os

import pytest
from transformers import AutoModelForCausalLM

from llm import cli
from llm.errors import InputError
from llm.outputs import commit, inventory
from llm.outputs.journal import Journal
from tests.support import stock, tiny
from tests.support.commands import COMMANDS, FILES, FOLDERS, REFRESHING, owner, payload
from tests.support.file_events import at_first_read, leftovers, visible_files
from tests.support.processes import Process


def share_a_folder(first, second):
    """A file of replies or a corpus may lie in any folder, beside another's result."""
    return first != second and (first in FILES or second in FILES)


# Pairs of commands


@pytest.mark.parametrize("first", COMMANDS)
def test_every_command_after_this_one(first, commands, tmp_path):
    for second, overwrite in itertools.product(COMMANDS, (False, True)):
        out, case = tmp_path / f"{second}-{overwrite}", f"{second}, overwrite={overwrite}"
        before = commands.result(first, out)
        (out / "notes.txt").write_text("mine")
        status, printed = commands.run(second, out, 1, overwrite)
        after = visible_files(out)
        assert after.pop("notes.txt") == b"mine" and not leftovers(out), case

        if share_a_folder(first, second):
            assert status == 0 and after.items() > before.items(), (case, printed)
        elif first == second == "sweep":  # it gains a variant, and a new report
            kept = {name: before[name] for name in before if name.startswith("variant0/")}
            assert status == 0 and kept and after.items() > kept.items(), (case, printed)
        elif owner(first) == owner(second) and (overwrite or first == "report"):
            assert status == 0 and payload(after) != payload(before), (case, printed)
        else:
            assert status == 2 and f"`sculler {owner(first)}`" in printed, (case, printed)
            assert after == before, case


@pytest.mark.parametrize(
    ("first", "seconds"),
    [(first, COMMANDS) for first in FOLDERS]
    + [(first, [second, *FILES]) for first in FILES for second in FOLDERS],
    ids=lambda names: names if isinstance(names, str) else "all" if names[3:] else names[0],
)
def test_every_command_at_the_same_time_as_this_one(first, seconds, commands, out, monkeypatch):
    """The others come when it first reads its input, and again when its result is half written."""
    results, moments = {}, []

    def start_the_others(moment):
        moments.append(moment)
        for second, overwrite in itertools.product(seconds, (False, True)):
            if not share_a_folder(first, second):
                before = visible_files(out)
                status, printed = commands.run(second, out, 1, overwrite)
                assert status == 2 and f"in use by `sculler {owner(first)}`" in printed, second
                assert f"process {os.getpid()}" in printed and visible_files(out) == before
            elif overwrite == (moment == "writing"):
                before = {
                    name: data for name, data in visible_files(out).items() if name not in results
                }
                status, printed = commands.run(second, out, 1, overwrite)
                assert status == 0, printed
                results.update(visible_files(out).items() - before.items())

    def committing(stage, *more):
        monkeypatch.setattr(commit, "commit", real)
        start_the_others("writing")
        real(stage, *more)

    def reading():
        start_the_others("reading")
        monkeypatch.setattr(commit, "commit", committing)

    real = commit.commit
    if first == "python":  # the caller has loaded everything, so its work starts with `train`
        monkeypatch.setattr(commit, "commit", committing)
        commands.train(commands.trainer(out))
    else:
        with at_first_read(commands.inputs, reading):
            status, printed = commands.run(first, out)
        assert status == 0 and moments[0] == "reading", printed
    assert moments[-1] == "writing" and results and not leftovers(out)
    assert visible_files(out).items() > results.items()
    alone = payload(commands.result(first, out.with_name("alone")))
    if first not in REFRESHING:  # a report has times and paths
        assert payload(visible_files(out)).items() >= alone.items()


def test_a_real_process_holds_its_folder_until_it_is_killed(commands, out):
    words = commands.words("finetune", out, max_steps=10**5, logging_steps=1, save_strategy="no")
    (started := Process(cli.main, words)).wait_for("step 1/")
    try:
        status, printed = commands.run("quant", out, overwrite=True)
        assert status == 2 and f"`sculler finetune` (process {started.process.pid}" in printed
    finally:
        started.process.kill()
    started.result()
    assert "belongs to `sculler finetune`" in commands.run("quant", out, overwrite=True)[1]
    assert commands.run("finetune", out)[0] == 0 and not leftovers(out)


@pytest.mark.parametrize("first", [name for name in COMMANDS if name != "generate"])
def test_generate_replaces_no_file_of_another_command(first, commands, out):
    before = commands.result(first, out)
    for name in filter(before.get, before):  # an empty file holds nothing to lose
        status, printed = commands.run("generate", out, overwrite=True, output_file=out / name)
        reasons = ("never replaces", "checkpoint", "does not write that format")
        assert status == 2 and any(reason in printed for reason in reasons), printed
    assert visible_files(out) == before


@pytest.mark.parametrize(("first", "second"), [("generate", "eval"), ("eval", "generate")])
def test_two_commands_that_want_one_name_lose_nothing(first, second, commands, out):
    def run(name):
        keys = {"output_file": out / "predictions.jsonl"} if name == "generate" else {}
        return commands.run(name, out, overwrite=True, **keys)[0]

    def finish_the_other():
        assert run(second) == 0
        results.update(visible_files(out))

    results = {}
    with at_first_read([commands.model], finish_the_other):
        assert run(first) == 2
    assert (out / "predictions.jsonl").read_bytes() == results["predictions.jsonl"]


# Inputs, and files that are not ours


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "python"])
def test_files_that_we_did_not_write_stay_even_under_our_names(name, commands, out, tmp_path):
    for file in commands.result(name, tmp_path / "ours").keys() - {inventory.NAME}:
        if "/" not in file:
            (out / file).parent.mkdir(exist_ok=True)
            (out / file).write_text("mine")
    before = visible_files(out)
    status, printed = commands.run(name, out, overwrite=True)
    assert status == 2 and "which Sculler did not write" in printed and visible_files(out) == before


@pytest.mark.parametrize(
    ("maker", "name"), [("merge", "quant"), ("merge", "merge"), ("quant", "quant")]
)
def test_an_adapters_base_is_never_replaced(maker, name, commands, out, tmp_path):
    before = commands.result(maker, out)
    assert commands.run("finetune", tmp_path / "adapter", model_name_or_path=out)[0] == 0
    keys = {"lora_path": tmp_path / "adapter", "model_name_or_path": None}
    (link := tmp_path / "link").symlink_to(out)
    for folder in (out, link):
        status, printed = commands.run(name, folder, overwrite=True, **keys)
        assert status == 2 and "holds this run's adapter's base model" in printed
    assert visible_files(out) == before


def test_a_result_that_is_the_next_input_is_never_replaced(commands, tmp_path):
    for name, key, part in [
        ("convert", "model_name_or_path", "release"),
        ("convert", "template_model", "."),
        ("eval", "data_path", "predictions.jsonl"),
        ("generate", "dataset_name_or_path", "replies.jsonl"),
        ("generate", "dataset_name_or_path", "."),
        ("pretrain", "tokenizer_name_or_path", "checkpoint-1"),
    ]:
        before = commands.result(name, out := tmp_path / f"{name}-{key}-{len(part)}")
        more = {"columns": {"prompt": "output"}} if name == "generate" else {}
        status, printed = commands.run(name, out, overwrite=True, **{key: out / part}, **more)
        assert status == 2 and f"holds this run's {key}" in printed, printed
        assert visible_files(out) == before


def test_a_model_that_the_caller_loaded_is_never_replaced(commands, out):
    assert commands.run("finetune", out, lora=False)[0] == 0
    before = visible_files(out)
    trainer = stock.one_step_trainer(
        AutoModelForCausalLM.from_pretrained(out), tiny.token_rows(), out
    )
    with pytest.raises(InputError, match="holds this run's model_name_or_path"):
        trainer.train()
    assert "model.safetensors" in before and visible_files(out) == before


def test_a_checkpoint_is_no_output_dir(commands, out):
    commands.result("finetune", out)
    status, printed = commands.run("merge", out / "checkpoint-1", overwrite=True)
    assert status == 2 and "is a run's checkpoint" in printed


def test_a_folder_that_was_emptied_has_no_owner(commands, out):
    for name in commands.result("merge", out).keys() - {inventory.NAME}:
        (out / name).unlink()
    assert commands.run("eval", out)[0] == 0


def test_a_ledger_cannot_reach_out_of_its_folder(commands, out, tmp_path):
    commands.result("merge", out)
    (outside := tmp_path / "outside.txt").write_text("mine")
    content = json.loads((out / inventory.NAME).read_text())
    content["files"] += ["../outside.txt", str(outside), 7]
    (out / inventory.NAME).write_text(json.dumps(content))
    assert commands.run("merge", out, overwrite=True)[0] == 0 and outside.exists()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_loop_of_links_as_the_output_is_a_short_error(name, commands, out):
    out.symlink_to(out.name)
    status, printed = commands.run(name, out)
    assert status == 2 and "is not a folder that you can write to" in printed


def test_a_report_refreshes_only_its_own_sweeps(commands, out):
    commands.result("sweep", out)
    (out / "report.md").unlink()
    assert commands.run("report", out, input_dir=out)[0] == 0
    assert "variant0" in (out / "report.md").read_text()
    assert commands.run("sweep", out)[0] == 0


def test_a_sweep_leaves_a_log_that_it_did_not_write(commands, out):
    (log := out / "variant0/eval.log").parent.mkdir(parents=True)
    log.write_text("mine")
    assert "is not this sweep's" in commands.run("sweep", out)[1] and log.read_text() == "mine"


def test_a_link_as_output_file_stands_for_its_target(commands, out, tmp_path):
    before = commands.result("generate", out)
    (link := tmp_path / "link").symlink_to("out/replies.jsonl")
    assert "finished run" in commands.run("generate", out, 1, output_file=link)[1]
    assert commands.run("generate", out, 1, overwrite=True, output_file=link)[0] == 0
    assert link.is_symlink() and visible_files(out) != before


def test_an_unfinished_job_is_not_taken_over_by_another(commands, out, tmp_path, monkeypatch):
    def interrupt(self, key, answer):
        real(self, key, answer)
        raise KeyboardInterrupt

    def full_disk(*_):
        raise OSError("No space left on device")

    real = Journal.add
    qat = {"do_ptq": None, "do_qat": True, "dataset_name_or_path": commands.data, "max_steps": 1}
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", interrupt)
        patch.setattr("llm.export.exporter.write_shards", full_disk)
        assert commands.run("eval", out, 1)[0] == 130
        assert commands.run("quant", tmp_path / "qat", **qat)[0] == 1
    status, printed = commands.run("eval", out, task="mmlu", num_fewshot=0)
    assert status == 2 and "unfinished run of `sculler eval` on other tasks" in printed
    assert "Resuming" in commands.run("eval", out, 1)[1]
    assert "unfinished run of `sculler quant`" in commands.run("quant", tmp_path / "qat")[1]
    assert "belongs to `sculler quant`" in commands.run("merge", tmp_path / "qat")[1]
    assert "Resuming" in commands.run("quant", tmp_path / "qat", **qat)[1]
    assert "finished run of `sculler quant`" in commands.run("quant", tmp_path / "qat", **qat)[1]


def test_qat_replaces_no_other_run_in_its_subfolder(commands, out):
    before = commands.result("finetune", out / "training")
    keys = {"do_ptq": None, "do_qat": True, "dataset_name_or_path": commands.data}
    status, printed = commands.run("quant", out, overwrite=True, **keys)
    assert status == 2 and "belongs to `sculler finetune`" in printed
    assert visible_files(out / "training") == before


def test_scores_are_a_result_too(job):
    job.keys |= {"do_train": False, "do_eval": True}
    job.run()
    assert "holds a finished run" in job.run(2) and "holds a finished run" in job.run(2, do_train=1)
    job.run(overwrite_output_dir=True)


def test_a_trainer_that_lost_its_folder_between_calls_saves_elsewhere(commands, out, tmp_path):
    (first := commands.trainer(out, save_strategy="no")).train()
    assert commands.run("finetune", out)[0] == 0
    before = visible_files(out)
    for attempt in (first.save_model, first.save_results, first.save_state):
        with pytest.raises(InputError, match="holds a training run"):
            attempt()
    first.save_model(tmp_path / "elsewhere")
    assert visible_files(out) == before and (tmp_path / "elsewhere/adapter_config.json").exists()


def test_a_resumed_trainer_still_owns_what_it_saved(commands, out, tmp_path):
    for _ in range(2):
        (trainer := commands.trainer(out)).train()
        trainer.save_metrics("train", {"loss": 1.0})
        trainer.save_model()
        trainer.save_model(tmp_path / "best")
    assert trainer.resumed_from and (out / "train_results.json").exists()


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_users_own_modelfile_stays(job, lora):
    job.out.mkdir()
    (file := job.out / "Modelfile").write_text("FROM mine")
    assert ("is yours" in job.run(lora=lora, max_steps=1)) != lora
    assert file.read_text() == "FROM mine"
