"""A kill at any point leaves the old result or the new one, and a rerun finishes the job."""

import json
import re
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

from llm import cli
from llm.inference.sampling import Sampler
from llm.outputs import Output, commit, inventory
from tests.checkpoint.test_resume import stop_at
from tests.support import tiny
from tests.support.commands import FILES, RECORDS, payload
from tests.support.file_events import leftovers, snapshot_every_change, visible_files
from tests.support.processes import Process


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
    def advance(self, writers, logits):
        if len(begun) >= stop:
            raise KeyboardInterrupt
        begun.extend(each.request.id for each in writers if not each.request.tokens)
        return real(self, writers, logits)

    def run(folder=out, **changes):
        begun.clear()
        return commands.run("generate", folder, **keys | changes)

    real, begun, stop = Sampler.step, [], 140
    monkeypatch.setattr(Sampler, "step", advance)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ({"src": f"Is it {n}?"} for n in range(300)))
    keys = {"dataset_name_or_path": rows, "batch_size": 20} | sampling
    status, printed = run()
    assert status == 130 and "Run the same command to resume" in printed and not visible_files(out)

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
