"""Slurm's and Kubernetes' variables, and CPU affinity."""

import os

import pytest

from llm import cli
from llm.arguments import TrainingArguments, scheduler
from llm.errors import InputError
from tests.parallel.test_layouts import STEPS, assert_same_run, on
from tests.support.launchers import Launcher
from tests.support.processes import Process, free_port


def srun(rank, per_node, nodes):
    return {
        "SLURM_JOB_ID": 9007,
        "SLURM_PROCID": rank,
        "SLURM_NODEID": rank // per_node,
        "SLURM_LOCALID": rank % per_node,
        "SLURM_STEP_NUM_TASKS": per_node * nodes,
        "SLURM_STEP_TASKS_PER_NODE": f"{per_node}(x{nodes})",
        "SLURM_STEP_NODELIST": "gpu[07-09,12],other",
    }


def enroot(rank, per_node, nodes):
    ours = {"RANK": rank, "WORLD_SIZE": per_node * nodes, "LOCAL_RANK": rank % per_node}
    return srun(rank, per_node, nodes) | ours | {"MASTER_ADDR": "first", "MASTER_PORT": 7}


PODS = {"RANK": 1, "WORLD_SIZE": 4, "MASTER_ADDR": "first", "MASTER_PORT": 7}
KUBEFLOW = PODS | {"WORLD_SIZE": 32, "PET_NNODES": 4, "PET_NODE_RANK": 1, "PET_NPROC_PER_NODE": 8}
TORCHRUN = KUBEFLOW | {"LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 8, "TORCHELASTIC_RUN_ID": "none"}


@pytest.mark.parametrize(
    ("variables", "nproc", "processes", "is_launcher", "rendezvous", "unused"),
    [
        (srun(9, 8, 4), None, 32, False, ("gpu07", 20007), False),
        (srun(1, 4, 1), 4, 4, False, ("127.0.0.1", 20007), False),
        (srun(1, 1, 4), 8, 32, True, ("gpu07", 20007), False),
        (srun(1, 1, 4) | {"WORLD_SIZE": 1}, None, 1, False, None, False),
        ({"SLURM_NTASKS": 8, "SLURM_PROCID": 0}, None, 1, False, None, False),  # a batch script
        (enroot(0, 1, 1), 8, 8, True, None, False),
        (enroot(1, 1, 4), 8, 32, True, ("first", 7), False),
        (enroot(9, 8, 4), 8, 32, False, ("first", 7), False),
        (enroot(1, 4, 4), 8, 16, False, ("first", 7), True),
        (PODS, None, 4, False, ("first", 7), False),
        (PODS, 8, 32, True, ("first", 7), False),
        (KUBEFLOW, None, 32, True, ("first", 7), False),
        (KUBEFLOW | {"WORLD_SIZE": 4, "PET_NPROC_PER_NODE": "auto"}, 2, 8, True, None, False),
        (TORCHRUN, 8, 32, False, ("first", 7), False),
        (TORCHRUN, 2, 32, False, ("first", 7), True),
    ],
)
def test_a_tasks_part(variables, nproc, processes, is_launcher, rendezvous, unused, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    args = TrainingArguments(nproc_per_node=nproc)
    assert (args.processes, args.is_launcher) == (processes, is_launcher)
    assert not rendezvous or args.rendezvous() == rendezvous
    assert ("nproc_per_node" in dict(args.unused())) == unused


def test_variables_that_cannot_work_are_named(job, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="MASTER_ADDR is not set"):
        TrainingArguments().rendezvous()
    monkeypatch.setenv("RANK", "$(INDEX)")
    assert "The variable RANK is '$(INDEX)'" in job.run(2)


def test_tasks_of_srun_and_pods_train_as_one_process_does(job, tmp_path):
    job.keys |= STEPS | {"max_steps": 2, "save_strategy": "no", "lora": True}
    words = job.words(**on(2, {}), master_port=free_port(), output_dir=tmp_path / "srun")
    started = [Process(cli.main, words, **srun(rank, 2, 1)) for rank in range(2)]
    words = job.words(**on(4, {}), nproc_per_node=2, output_dir=tmp_path / "pods")
    pods = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    pods["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    started += [Launcher(words, RANK=rank, **pods) for rank in range(2)]
    job.run(**on(1, {}))
    assert [each.result() for each in started] == [0] * 4, [each.printed for each in started]
    assert not any("do not apply" in each.printed for each in started)
    for name, count in {"srun": 2, "pods": 4}.items():
        assert job.record(tmp_path / name)["hardware"]["devices"] == count
        assert_same_run(job.out, tmp_path / name)


def test_threads_and_devices_are_those_that_the_scheduler_gives(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    assert scheduler.threads_per_task() == 16
    for name, value in srun(3, 4, 2).items():
        monkeypatch.setenv(name, str(value))
    assert scheduler.threads_per_task() == 4
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "16")
    assert scheduler.threads_per_task() == 16
    assert (scheduler.local_device_index(4), scheduler.local_device_index(1)) == (3, 0)
