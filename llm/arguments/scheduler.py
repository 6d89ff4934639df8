"""This process's place in a job, from the variables of torchrun, Slurm or Kubernetes."""

import os
import re
from dataclasses import dataclass

from llm.errors import InputError


@dataclass(frozen=True)
class Task:
    """One of the processes that were started with this same command."""

    rank: int = 0
    count: int = 1
    local_rank: int = 0
    # How many of them are on this node. None if the variables do not say.
    local_count: int | None = 1
    # Where they meet.
    address: str | None = None
    port: int | None = None

    @property
    def may_start_ranks(self) -> bool:
        """Whether this task has its node to itself, and is not one of torchrun's ranks already."""
        return self.local_count == 1 and not is_under_torchrun()


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def current_task() -> Task:
    address, port = os.environ.get("MASTER_ADDR"), _number("MASTER_PORT")
    local_rank, local_count = _number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE")
    if "PET_NODE_RANK" in os.environ and local_rank is None:
        # Kubeflow describes its pods to torchrun. Its WORLD_SIZE may count pods or processes.
        address = address or os.environ.get("PET_MASTER_ADDR")
        pod, pods = _number("PET_NODE_RANK") or 0, _number("PET_NNODES") or 1
        return Task(pod, pods, 0, 1, address, port or _number("PET_MASTER_PORT"))
    rank, count = _number("RANK") or 0, _number("WORLD_SIZE")
    # Only `srun` sets these, so a batch script's own commands stay single processes.
    slurm_count = _number("SLURM_STEP_NUM_TASKS")
    if slurm_count and count in (None, slurm_count) and not is_under_torchrun():
        rank, count = _number("RANK", "SLURM_PROCID") or 0, slurm_count
        local_rank = _number("LOCAL_RANK", "SLURM_LOCALID")
        local_count = local_count or _slurm_tasks_on_node()
        address = address or ("127.0.0.1" if local_count == count else _slurm_first_node())
        # Jobs that share a node need ports of their own.
        port = port or 20000 + (_number("SLURM_JOB_ID") or 0) % 9000
    if count in (None, 1):
        return Task()
    if local_rank is None:  # as in a pod, which has its devices to itself
        local_count = local_count or 1
    return Task(rank, count or 1, local_rank or 0, local_count, address, port)


def local_device_index(device_count: int) -> int:
    """The device of this rank. Under `srun --gpus-per-task=1`, each task sees only its own."""
    is_bound = device_count == 1 and "SLURM_LOCALID" in os.environ and not is_under_torchrun()
    return 0 if is_bound else current_task().local_rank


def usable_cpus() -> int:
    """The CPUs that this process may run on, which a scheduler or `taskset` may have limited."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def threads_per_task() -> int:
    """This task's share of its CPUs. Slurm has divided them already, if it was given a number."""
    if asked := _number("SLURM_CPUS_PER_TASK"):
        return min(asked, usable_cpus())
    return max(usable_cpus() // (current_task().local_count or 1), 1)


def _slurm_tasks_on_node() -> int | None:
    """Slurm writes three nodes with 8, 8 and 4 tasks as `8(x2),4`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID") or 0
    return counts[node] if node < len(counts) else None


def _slurm_first_node() -> str | None:
    """For `gpu[07-09,12],other`, it is `gpu07`. A container may not have `scontrol` to ask."""
    nodes = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
    return nodes.partition(",")[0] or None


def _number(*names: str) -> int | None:
    """The value of the first of these variables that is set."""
    for name in names:
        if text := os.environ.get(name, "").strip():
            if not text.isdecimal():
                raise InputError(f"The variable {name} is {text!r:.40}, but must be a number.")
            return int(text)
    return None
