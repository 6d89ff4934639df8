"""Signals to the launcher, and ranks that are stuck."""

import importlib.util
import os
import signal
import sys
import time

import pytest
import torch.distributed as dist

from llm import cli
from llm.checkpoint import checkpoints
from llm.parallel import supervisor, watchdog
from llm.parallel.process_group import join_process_group
from llm.parallel.watchdog import Watchdog
from llm.training.checkpointing import state
from llm.training.records.progress import ProgressCallback
from tests.parallel.test_layouts import PIPELINE, TENSOR, on
from tests.support.launchers import Launcher
from tests.support.processes import ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")
TWO = {"nproc_per_node": 2, "lora": True, "max_steps": 10_000, "save_strategy": "no"}


def as_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def test_under_nohup_a_closed_terminal_changes_nothing(job):
    launcher = Launcher(job.words(**TWO), as_under_nohup)
    launcher.wait_for("step 1/")
    launcher.send(signal.SIGHUP)
    launcher.wait_for(f"step {launcher.printed.count('step ') + 10}/")
    launcher.send(signal.SIGTERM)  # as a scheduler pre-empts a job
    assert launcher.result() == 143 and len(job.checkpoints()) == 1
    assert launcher.printed.count("error: ") == 1 and "Traceback" not in launcher.printed


def with_endless_second_save(grace):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    save, supervisor.GRACE_SECONDS = state.save_optimizer_state, grace

    def endless(optimizer, parallel, folder):
        if (folder.parent / "checkpoint-1").exists():
            print("saving slowly", flush=True)
            time.sleep(999)
        save(optimizer, parallel, folder)

    state.save_optimizer_state = endless


@pytest.mark.parametrize(
    ("signals", "grace", "status"),
    [([signal.SIGKILL], 600, -9), ([signal.SIGINT] * 2, 600, 130), ([signal.SIGTERM], 0.5, 143)],
    ids=["killed", "ctrl_c_twice", "grace_runs_out"],
)
def test_ranks_end_with_the_launcher_and_the_last_checkpoint_stays(job, signals, grace, status):
    words = job.words(**TWO | {"save_strategy": "steps", "save_steps": 1})
    launcher = Launcher(words, with_endless_second_save, grace)
    launcher.wait_for("saving slowly")
    for number in signals:
        launcher.send(number)
        if number == signal.SIGINT:  # two that come at once count as one
            launcher.wait_for("Saving, then stopping")
    assert launcher.result() == status
    launcher.assert_no_process_is_left()
    assert ("killed before they had finished saving" in launcher.printed) == (status > 0)
    assert job.checkpoints() == [1]
    assert checkpoints.Checkpoint.open(job.out / "checkpoint-1").is_intact


def hang_here():
    time.sleep(999)


def with_fault(rank, how):
    """On a loaded machine any step may be slow, so only the fault counts against the timeout."""
    busy, watchdog.BUSY_MODULES = watchdog.BUSY_MODULES, ("llm", "tests", "torch", "transformers")

    def on_step_begin(self, args, progress, *_, **__):
        if progress.global_step == 1:
            dist.barrier()
            watchdog.BUSY_MODULES = busy
            if os.environ["RANK"] == str(rank):
                os.kill(os.getpid(), signal.SIGSTOP) if how == "stopped" else hang_here()

    ProgressCallback.on_step_begin = on_step_begin


STUCK = "It is stuck at test_launcher_life.py:"


@pytest.mark.parametrize(
    ("count", "rank", "how", "layout", "message"),
    [
        (2, 1, "stopped", {}, "rank 1: It does not answer."),
        (2, 0, "hangs", PIPELINE, f"rank 0: {STUCK}"),
        pytest.param(4, 2, "hangs", TENSOR, f"rank 2: {STUCK}", marks=pytest.mark.thorough),
    ],
    ids=["stopped", "hangs", "hangs_in_a_subgroup"],
)
def test_a_stuck_rank_is_named_and_ends_the_run(job, count, rank, how, layout, message):
    words = job.words(**TWO | on(count, layout) | {"nproc_per_node": count, "ddp_timeout": 5})
    launcher = Launcher(words, with_fault, rank, how)
    assert launcher.result() == 1
    launcher.assert_no_process_is_left()
    assert message in launcher.printed and "for 5 seconds" in launcher.printed
    assert "Traceback" not in launcher.printed


def hosting_the_store(words):
    with_fault(0, "stopped")
    return cli.main(words)


@pytest.mark.thorough
def test_the_others_end_if_the_rank_that_hosts_the_store_is_stopped(job):
    with ranks(2, hosting_the_store, job.words(ddp_timeout=5)) as (_, second):
        assert second.result() == 1 and "rank 0: It does not answer" in second.printed


def saving_slowly(words):
    """Rank 0 takes three times the timeout to write the checkpoint, while the other waits."""
    join_process_group("cpu")
    checksum, running = checkpoints._checksum, Watchdog.running

    def slow(file):
        checkpoints._checksum = checksum
        time.sleep(6)
        return checksum(file)

    def timed_save(*args, save=state.TrainState.save, **keywords):
        dist.barrier()
        running.timeout = 2
        save(*args, **keywords)
        running.timeout = 1800

    checkpoints._checksum, state.TrainState.save = slow, timed_save
    return cli.main(words)


def test_waiting_for_a_save_does_not_count(job):
    with ranks(2, saving_slowly, job.words(max_steps=1, lora=True)) as started:
        assert [each.result() for each in started] == [0, 0], started[0].printed


@pytest.mark.parametrize("module", watchdog.BUSY_MODULES)
def test_the_modules_that_count_as_busy_exist(module):
    assert module == "wandb" or importlib.util.find_spec(module)
