"""Starting a run's processes, and what happens when one of them dies."""

import os
import signal
import time

import psutil
import pytest
import torch

from llm import cli
from llm.arguments import TrainingArguments
from llm.errors import InputError
from llm.parallel import launch, process_group
from llm.training.checkpointing import state
from llm.training.records.progress import ProgressCallback
from tests.parallel.test_layouts import PIPELINE, STAGE3, STEPS, assert_same_run, on
from tests.support.processes import Process, free_port, ranks, run_on_ranks


@pytest.mark.thorough
def test_two_nodes_train_from_one_hostfile(job, tmp_path):
    job.keys |= STEPS
    (hosts := tmp_path / "hosts").write_text("127.0.0.1 slots=1  # the first\n127.0.0.2 slots=1\n")
    keys = on(2, STAGE3) | {"hostfile": hosts, "master_port": free_port()}
    nodes = [job.start(**keys) for _ in range(2)]
    job.run(**on(1, {}), output_dir=tmp_path / "one")
    assert [node.result() for node in nodes] == [0, 0], [node.printed for node in nodes]
    assert {node.printed.splitlines()[0] for node in nodes} == {
        f"This is 127.0.0.{number + 1}, node {number} of 2." for number in range(2)
    }
    assert not any("do not apply" in node.printed for node in nodes)
    assert_same_run(tmp_path / "one", job.out)


def listening(process):
    return {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}


def with_idle_ranks(words):
    """The real launcher, but with ranks that need no imports."""
    torchrun, idle = launch._torchrun, ["--no-python", "sh", "-c", "echo started; exec sleep 99"]
    launch._torchrun = lambda options, n: torchrun([*options[: options.index("-m")], *idle], n)
    return cli.main(words)


def test_the_store_of_one_node_listens_on_loopback_only(job):
    launcher = Process(with_idle_ranks, job.words(nproc_per_node=2))
    launcher.wait_for("started")
    addresses = listening(psutil.Process(launcher.process.pid))
    launcher.process.terminate()
    assert launcher.result() == 143 and addresses == {"127.0.0.1"}


@pytest.mark.thorough
def test_the_ranks_of_one_node_listen_on_loopback_only(job, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    launcher = job.start(nproc_per_node=2, max_steps=10_000)
    launcher.wait_for("step 1/")
    children = psutil.Process(launcher.process.pid).children(recursive=True)
    addresses = set().union(*map(listening, children))
    launcher.process.terminate()
    assert launcher.result() == 143 and addresses == {"127.0.0.1"}


def test_a_hostfile_as_people_write_it(tmp_path):
    (file := tmp_path / "hosts").write_bytes(
        "# GPUs\r\nn-1\tslots=8\r\n\r\nn-2 slots = 4".encode("utf-8-sig")
    )
    assert TrainingArguments(hostfile=str(file)).processes == 12
    assert TrainingArguments(hostfile=str(file), nproc_per_node=2).processes == 4
    for text, message in {"a\n": "line 1: must be", "a slots=1\na slots=1": "twice"}.items():
        file.write_text(text)
        with pytest.raises(InputError, match=message):
            TrainingArguments(hostfile=str(file))


def failing(words, where, how):
    """Rank 1 fails in its third step, or while it writes its second checkpoint."""
    owner, name, fatal = (
        (ProgressCallback, "on_step_begin", 3)
        if where == "step"
        else (state, "save_optimizer_state", 2)
    )
    real, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        calls.append(None)
        if len(calls) == fatal and os.environ["RANK"] == "1":
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(*args, **kwargs)

    setattr(owner, name, counted)
    return cli.main(words)


@pytest.mark.parametrize(
    ("where", "how", "message"),
    [
        ("step", "killed", "rank 1: It died"),
        ("save", "killed", "rank 1: It died"),
        ("step", "raises", "rank 1: The device ran out of memory"),
    ],
)
def test_a_ranks_death_costs_only_the_last_steps(job, where, how, message, tmp_path, monkeypatch):
    job.keys |= STEPS | {"max_steps": 4, "save_steps": 1}
    with ranks(2, failing, job.words(**on(2, STAGE3)), where, how) as (first, second):
        assert (first.result(), second.result()) == (1, -9 if how == "killed" else 1)
    assert message in first.printed and "Traceback" not in first.printed + second.printed
    kept = [1, 2] if where == "step" else [1]
    assert job.checkpoints() == kept
    assert f"at step {kept[-1]}." in run_on_ranks(2, job.words(**on(2, STAGE3)))
    job.run(**on(1, {}), output_dir=tmp_path / "one")
    assert_same_run(tmp_path / "one", job.out)


def hanging(words):
    """As under NCCL, the first rank's collective never learns that its peer is gone."""
    process_group._EXIT_WAIT = 2
    is_first = os.environ["RANK"] == "0"
    ProgressCallback.on_step_begin = lambda *_, **__: time.sleep(999) if is_first else os._exit(3)
    return cli.main(words)


def test_a_rank_that_hangs_on_a_dead_one_ends(job):
    with ranks(2, hanging, job.words()) as (first, _):
        assert first.result() == 1 and "rank 1: It died" in first.printed


def test_a_signal_to_one_rank_saves_and_stops_all(job):
    words = job.words(**on(2, PIPELINE), max_steps=500, do_eval=True, eval_steps=1)
    with ranks(2, cli.main, words) as started:
        started[0].wait_for("step 2/")
        os.kill(started[1].process.pid, signal.SIGTERM)
        assert [each.result() for each in started] == [143, 143]
    assert "".join(each.printed for each in started).count("error: ") == 1
    assert len(job.checkpoints()) == 1 and job.record()["status"] == "interrupted"


@pytest.mark.thorough
def test_an_error_comes_through_the_launcher_once(job, tmp_path):
    (tmp_path / "bad.json").write_text("{")
    launcher = Process(
        cli.main, job.words(nproc_per_node=2, dataset_name_or_path=tmp_path / "bad.json")
    )
    assert launcher.result() == 2
    assert launcher.printed.count("error: ") == 1 and "Traceback" not in launcher.printed


def test_eval_splits_its_questions_over_the_ranks(model_dir, job, tmp_path):
    (quiz := tmp_path / "quiz.csv").write_text("".join(f"Why {n}?,a,b,c,d,A\n" for n in range(7)))
    words = ["eval", f"--model_name_or_path={model_dir}", "--task=mmlu", f"--data_path={quiz}"]
    words += ["--num_fewshot=0", "--device=cpu", "--disable_tqdm"]
    assert cli.main([*words, f"--output_dir={tmp_path / 'one'}"]) == 0
    run_on_ranks(2, [*words, f"--output_dir={tmp_path / 'two'}"])
    one, two = (job.record(tmp_path / name) for name in ("one", "two"))
    assert one["tasks"] == two["tasks"] and two["hardware"]["devices"] == 2
    assert one["execution"]["prompt_tokens"] == two["execution"]["prompt_tokens"]
