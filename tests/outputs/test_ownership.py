"""One owner for each output: every pair of commands, and a kill at every point."""

import contextlib
import io
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from transformers import AutoModelForCausalLM

from llm import cli
from llm.arguments import DataArgument, ModelArgument, TrainingArguments
from llm.data import load_splits
from llm.errors import InputError
from llm.inference.decoding import Sampler
from llm.modeling import load_model, load_tokenizer
from llm.outputs import Output, commit, inventory
from llm.outputs.journal import Journal
from llm.sweeping import runner
from llm.training import SFTTrainer
from tests.checkpoint.test_resume import stop_at
from tests.support import stock, tiny
from tests.support.file_events import at_first_read, leftovers, snapshot_every_change, visible_files
from tests.support.processes import Process
from tests.sweeping.test_sweep import Inline

FOLDERS = ["finetune", "pretrain", "merge", "quant", "convert", "eval", "report", "sweep", "python"]
FILES = ["preprocess", "generate"]
COMMANDS = FOLDERS + FILES
# These may always go on with their own, and have no overwrite flag.
REFRESHING = ("report", "sweep")
FLAGS = {"generate": "overwrite_output_file", "preprocess": "overwrite_output"}
# They hold times, speeds or the job's own number.
RECORDS = ("run.json", "all_results.json", "trainer_state.json", inventory.NAME)


def owner(name):
    return "finetune" if name == "python" else name


class Commands:
    """Each command in two variants, whose results differ. `python` is the Python API's trainer."""

    def __init__(self, folder, model, data, corpus):
        self.folder, self.model, self.data, self.corpus = folder, model, data, corpus
        self.adapter, self.quiz = folder / "runs/adapter", folder / "quiz.csv"
        self.quiz.write_text("Why?,a,b,c,d,A\nHow?,a,b,c,d,B\n")
        self.inputs = [model, data, folder / "runs"]
        for variant, name in enumerate(("adapter", "second")):
            assert self.run("finetune", folder / "runs" / name, variant)[0] == 0

    def keys(self, name, out, variant):
        model = {"model_name_or_path": self.model, "disable_tqdm": True}
        training = {"do_train": True, "max_steps": 1, "learning_rate": 0.01 * (variant + 1)}
        training |= {"device": "cpu", "per_device_train_batch_size": 2, "disable_tqdm": True}
        tuning = model | training | {"dataset_name_or_path": self.data, "lora": True}
        sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "max_seq_length": 8}
        tokenizer = {"tokenizer_name_or_path": self.model}
        scoring = {"task": "arc", "data_path": str(self.quiz)}
        scored = {
            "base": {"model_name_or_path": str(self.model)},
            "stages": "eval",
            "eval": scoring,
        }
        if name == "generate":
            rows = {"dataset_name_or_path": self.data / "test.json", "max_new_tokens": 2 + variant}
            return model | rows | {"output_file": out / "replies.jsonl"}
        if name == "preprocess":
            text = {"input": self.corpus, "workers": 1, "append_eod": bool(variant)}
            return tokenizer | text | {"output_prefix": out / "corpus", "disable_tqdm": True}
        return {"output_dir": out} | {
            "finetune": tuning,
            "pretrain": tokenizer | training | sizes | {"input_dir": self.corpus},
            "merge": {"lora_path": self.adapter, "max_shard_size": [None, 8e-5][variant]},
            "quant": model | {"do_ptq": True, "quant_type": f"weight_only_int{8 - 4 * variant}"},
            "convert": model | {"pipeline_parallel_degree": 1 + variant},
            "eval": model | scoring | {"limit": 1 + variant},
            "report": {"input_dir": self.folder / ["runs/adapter", "runs"][variant]},
            "sweep": scored | {"variants": {f"variant{variant}": {}}},
        }[name]

    def words(self, name, out, variant=0, overwrite=False, **more):
        keys = self.keys(name, out, variant) | more
        if overwrite and name not in REFRESHING:
            keys[FLAGS.get(name, "overwrite_output_dir")] = True
        values = {k: json.dumps(v) if isinstance(v, dict) else v for k, v in keys.items()}
        return [name, *(f"--{key}={value}" for key, value in values.items() if value is not None)]

    def run(self, name, out, variant=0, overwrite=False, **more):
        """Returns the exit status, and all that it printed."""
        printed = io.StringIO()
        with contextlib.redirect_stderr(printed), contextlib.redirect_stdout(printed):
            if name != "python":
                return cli.main(
                    self.words(name, out, variant, overwrite, **more)
                ), printed.getvalue()
            try:
                self.train(self.trainer(out, variant, overwrite))
            except InputError as error:
                return error.exit_code, str(error)
        return 0, printed.getvalue()

    def trainer(self, out, variant=0, overwrite=False, **keys):
        model_args = ModelArgument(model_name_or_path=self.model, lora=True)
        keys |= {"max_steps": 1, "learning_rate": 0.03 + variant / 100, "device": "cpu"}
        args = TrainingArguments(output_dir=out, overwrite_output_dir=overwrite, **keys)
        tokenizer = load_tokenizer(model_args)
        train = load_splits(DataArgument(dataset_name_or_path=self.data), tokenizer, ["train"])
        model = load_model(model_args, args)
        return SFTTrainer(model, args, train_dataset=train["train"], processing_class=tokenizer)

    def train(self, trainer):
        trainer.train()
        trainer.save_model()
        trainer.save_results()

    def result(self, name, out):
        """Puts the first variant's result into `out`. It is made only once."""
        if not (made := self.folder / "results" / name).exists():
            status, printed = self.run(name, made)
            assert status == 0, printed
        return visible_files(shutil.copytree(made, out))


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, model_dir, data_dir, corpus):
    folder = tmp_path_factory.mktemp("commands")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        return Commands(folder, model_dir, data_dir, corpus)


@pytest.fixture
def commands(prepared, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(prepared.folder / "cache"))
    inline = {"Popen": lambda command, **options: Inline([], command, **options)}
    monkeypatch.setattr(runner, "subprocess", type("subprocess", (), vars(subprocess) | inline))
    return prepared


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def payload(files):
    """A result without its checkpoints and records."""
    kept = (name for name in files if "checkpoint-" not in name and Path(name).name not in RECORDS)
    return {name: files[name] for name in kept}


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
        assert status == 2 and ("never replaces" in printed or "checkpoint" in printed), printed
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
        patch.setattr("llm.export.exporters.write_shards", full_disk)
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


# Kills


def restore(state, out):
    shutil.rmtree(out, ignore_errors=True)
    shutil.copytree(state, out, symlinks=True)


def without(files, *parts):
    return {name: data for name, data in files.items() if not any(p in name for p in parts)}


@pytest.mark.parametrize(
    "name",
    ["finetune", "merge", "eval", "report", *FILES]
    + [
        pytest.param(n, marks=pytest.mark.thorough)
        for n in ("pretrain", "quant", "convert", "python")
    ],
)
def test_a_kill_at_any_point_leaves_the_old_result_or_the_new(name, commands, out, thorough):
    old = commands.result(name, out)
    with snapshot_every_change(out, copies := out.with_name("killed")):
        assert commands.run(name, out, 1, overwrite=True)[0] == 0
    new, states = visible_files(out), sorted(copies.iterdir(), key=lambda path: int(path.name))
    assert payload(old) != payload(new) and len(states) > 10

    def assert_whole(files):
        if name not in ("finetune", "pretrain", "python"):
            assert files in (old, new)
        elif payload(files) == payload(old):  # its checkpoints may be gone, but not its records
            assert without(files, "checkpoint-", inventory.NAME) == without(
                old, "checkpoint-", inventory.NAME
            )
        else:  # the last records follow the model
            assert payload(files) == payload(new)
            assert all(files.get(record) != old[record] for record in RECORDS)

    for number, state in enumerate(states):
        assert_whole(visible_files(state))
        if name not in FILES:  # any command that takes the folder clears up
            restore(state, out)
            with Output("report", path=out).locked():
                assert_whole(visible_files(out))
            assert leftovers(out) in ([], [out / ".sculler-answers.jsonl"])
        if thorough or name in FILES or number % (len(states) // 4) == 0:
            restore(state, out)
            status, printed = commands.run(name, out, 1, overwrite=True)
            assert status == 0 and payload(visible_files(out)) == payload(new), printed
            assert not leftovers(out)


@pytest.mark.parametrize("name", ["preprocess", "eval", "generate", "merge"])
@pytest.mark.thorough(one_in=2)
def test_the_rerun_of_a_killed_command_needs_no_overwrite_flag(name, commands, out):
    with snapshot_every_change(out, copies := out.with_name("killed")):
        assert commands.run(name, out)[0] == 0
    new, reruns = visible_files(out), []
    for state in copies.iterdir():
        files = visible_files(state)
        assert files == new or not payload(files)
        was_done = files == new and not list(state.glob(".*/plan.json"))
        restore(state, out)
        status, printed = commands.run(name, out)
        assert status == (2 if was_done else 0), printed
        assert payload(visible_files(out)) == payload(new) and not leftovers(out)
        reruns += [files == new] if status == 0 else []
    assert set(reruns) == {False, True}


def write_files(out, files):
    output = Output("merge", path=out)
    output.overwrite = True
    with output.writing(finished=True) as staged:
        for name, data in files.items():
            (staged / name).parent.mkdir(exist_ok=True)
            (staged / name).write_bytes(data)


@pytest.mark.parametrize("has_links", [True, False])
def test_a_second_kill_while_clearing_up_loses_nothing(has_links, out, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("Operation not permitted")

    old = {"config.json": b"old", "old/weights": b"old"}
    new = {"config.json": b"new", "new/weights": b"new"}
    write_files(out, old)
    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    with snapshot_every_change(out, tmp_path / "first"):
        write_files(out, new)
    for number, state in enumerate((tmp_path / "first").iterdir()):
        is_committed = (
            list(state.glob(".*/plan.json")) or visible_files(state).items() >= new.items()
        )
        restore(state, out)
        with (
            snapshot_every_change(out, copies := tmp_path / str(number)),
            Output("x", path=out).locked(),
        ):
            pass
        for again in copies.iterdir():
            files = without(visible_files(again), inventory.NAME)
            # Without links there is a moment with neither, in which no loader finds a model.
            assert files in (old, new) or not (has_links or "config.json" in files)
            assert len(set(files.values())) <= 1
            with Output("x", path=again).locked():
                assert without(visible_files(again), inventory.NAME) == (
                    new if is_committed else old
                )


def test_ctrl_c_while_a_result_moves_in_does_not_lose_it(out, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    write_files(out, {"config.json": b"old"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(commit, "_link", interrupt)
        write_files(out, {"config.json": b"new"})
    with Output("x", path=out).locked():
        assert (out / "config.json").read_bytes() == b"new"


def test_the_old_model_stays_until_an_overwriting_run_has_its_own(job, tmp_path):
    job.run(save_steps=2)
    old = without(visible_files(job.out), "checkpoint-", inventory.NAME)
    stop_at(job, 3, lora=True, overwrite_output_dir=True)
    assert (
        job.checkpoints() == [3]
        and without(visible_files(job.out), "checkpoint-", inventory.NAME) == old
    )
    assert "lora was True" in job.run(2)
    assert "at step 3" in job.run(lora=True) and not (job.out / "config.json").exists()
    job.run(lora=True, output_dir=tmp_path / "unbroken")
    assert job.weights() == job.weights(tmp_path / "unbroken")


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0}], ids=["greedy", "sampled"])
def test_generate_resumes_a_long_file(sampling, commands, out, tmp_path, monkeypatch):
    def advance(self, drafts, logits):
        if len(begun) >= stop:
            raise KeyboardInterrupt
        begun.extend(draft.number for draft in drafts if not draft.tokens)
        real(self, drafts, logits)

    def run(folder=out, **changes):
        begun.clear()
        return commands.run("generate", folder, **keys | changes)

    real, begun, stop = Sampler.advance, [], 140
    monkeypatch.setattr(Sampler, "advance", advance)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ({"src": f"Is it {n}?"} for n in range(300)))
    keys = {"dataset_name_or_path": rows, "batch_size": 20} | sampling
    status, printed = run()
    assert status == 130 and "Run the same command to go on" in printed and not visible_files(out)

    stop = 10**6
    other = tiny.write_rows(tmp_path / "other.jsonl", [{"src": "Why?"}])
    assert "on other prompts" in run(dataset_name_or_path=other)[1]
    assert "on other prompts" in run(dataset_name_or_path=None, prompt="Why?")[1]
    assert "with other weights or settings" in run(max_new_tokens=3)[1]
    (journal,) = leftovers(out)
    with journal.open("a") as file:
        file.write('\n["cut sh')
    kept = int(re.search(r"Resuming, with the (\d+) replies", run(batch_size=7)[1])[1])
    assert kept >= 120 and len(begun) == 300 - kept
    assert run(tmp_path / "unbroken")[0] == 0
    assert visible_files(out) == visible_files(tmp_path / "unbroken") and not leftovers(out)


def test_a_sweeps_job_ends_with_the_sweep(commands, out):
    base = commands.keys("finetune", out, 0) | {"max_steps": 40, "save_steps": 1}
    base = {key: str(value) for key, value in base.items() if key != "output_dir"}
    keys = {"base": base, "stages": "finetune", "eval": None}
    sweep = Process(cli.main, commands.words("sweep", out, **keys))
    sweep.wait_for("finetune starts")
    (job,) = psutil.Process(sweep.process.pid).children()
    try:
        while not list(out.glob("*/finetune/checkpoint-*")):
            assert job.is_running(), sweep.printed
            time.sleep(0.005)
        job.suspend()  # so that it cannot just finish
        sweep.process.kill()
        assert sweep.result() == -signal.SIGKILL
        job.resume()
        while job.status() != psutil.STATUS_ZOMBIE or job.num_threads() > 1:
            time.sleep(0.005)
    except psutil.NoSuchProcess:
        pass
    finally:
        sweep.process.kill()
    assert json.loads((out / "variant0/finetune/run.json").read_text())["status"] == "running"

    status, printed = commands.run("sweep", out, **keys)
    assert status == 0 and "Resuming from" in printed, printed
    (entry,) = json.loads((out / "sweep_state.json").read_text())["jobs"].values()
    assert entry["status"] == "finished"


@pytest.mark.parametrize("saves", ["no", "steps"])
@pytest.mark.thorough
def test_a_sweep_goes_on_after_a_kill_at_any_point(saves, commands, out):
    base = commands.keys("finetune", out, 0) | {"save_strategy": saves}
    base = {key: str(value) for key, value in base.items() if key != "output_dir"}
    keys = {"base": base, "stages": "finetune", "eval": None}
    with snapshot_every_change(out, copies := out.with_name("killed")):
        assert commands.run("sweep", out, **keys)[0] == 0
    weights = (file := out / "variant0/finetune/adapter_model.safetensors").read_bytes()
    for state in copies.iterdir():
        restore(state, out)
        status, printed = commands.run("sweep", out, **keys)
        assert status == 0 and file.read_bytes() == weights and not leftovers(out), printed
        (entry,) = json.loads((out / "sweep_state.json").read_text())["jobs"].values()
        assert entry["status"] == "finished"
