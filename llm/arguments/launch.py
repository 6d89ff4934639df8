"""How many processes a run has, and where they start."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from llm.arguments import limits
from llm.arguments.base import Arguments, option
from llm.arguments.parsing.config_files import read_text
from llm.arguments.paths import resolve_path
from llm.arguments.scheduler import current_task
from llm.errors import InputError


class Host(NamedTuple):
    address: str
    slots: int


def world_size() -> int:
    """The number of processes that a launcher or scheduler started. It needs no process group."""
    return current_task().count


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_first_process() -> bool:
    return current_task().rank == 0


@dataclass(kw_only=True)
class LaunchArgument(Arguments):
    """Starts a process for each device, in place of `torchrun`."""

    nproc_per_node: int | None = option(
        None,
        "The number of processes to start on each node, usually one per GPU.",
        at_least=1,
        at_most=limits.MAX_PROCESSES_PER_NODE,
    )
    hostfile: str | None = option(
        None,
        "For several nodes: a file with one line `ADDRESS slots=N` per node. Run the same command "
        "on every node.",
    )
    master_port: int = option(
        29500,
        "With several nodes, the port on which the first node listens. With `hostfile`, every node "
        "also reserves the next port.",
        at_least=1,
        at_most=65534,
    )
    ddp_timeout: int = option(
        1800,
        "The seconds after which a stuck rank ends the run. Waiting for a rank that is loading, "
        "tokenizing, saving or uploading does not count.",
        at_least=1,
    )

    def _resolve(self) -> Iterator[str]:
        yield from super()._resolve()
        self.hosts: list[Host] = []
        try:
            self.hosts = _read_hosts(self.hostfile, self.nproc_per_node) if self.hostfile else []
        except InputError as error:
            yield from error.faults

    @property
    def ranks_to_start(self) -> int:
        """The ranks that this process starts on its node, without a hostfile."""
        of_kubeflow = os.environ.get("PET_NPROC_PER_NODE", "")  # or "auto", its default
        return self.nproc_per_node or (int(of_kubeflow) if of_kubeflow.isdecimal() else 1)

    @property
    def is_launcher(self) -> bool:
        """Whether this process starts the ranks, and is not one itself."""
        asks = sum(host.slots for host in self.hosts) > 1 or self.ranks_to_start > 1
        return asks and current_task().may_start_ranks

    @property
    def planned_processes(self) -> int | None:
        if not self.is_launcher:
            return None
        return sum(host.slots for host in self.hosts) or self.ranks_to_start * world_size()

    @property
    def processes(self) -> int:
        return self.planned_processes or world_size()

    @property
    def rendezvous_timeout(self) -> int:
        """The seconds for all nodes to arrive. Even a short `ddp_timeout` leaves time to start."""
        return min(max(self.ddp_timeout, 900), 14 * 24 * 3600)

    def rendezvous(self) -> tuple[str, int]:
        """The address and the port at which the tasks of a launcher or scheduler meet."""
        task = current_task()
        if not task.address:
            raise InputError(
                f"This is one of {task.count} processes, but MASTER_ADDR is not set. Set it to the "
                "first node's address."
            )
        is_ours = self.is_non_default("master_port") and "MASTER_PORT" not in os.environ
        return task.address, self.master_port if is_ours else task.port or self.master_port

    def unused(self) -> Iterator[tuple[str, str]]:
        yield from super().unused()
        task = current_task()
        if self.is_non_default("master_port") and not self.hostfile:
            if task.count == 1:
                yield "master_port", "one node finds a free port by itself"
            elif self.rendezvous()[1] != self.master_port:
                yield "master_port", "the launcher has chosen the port"
        if self.is_non_default("ddp_timeout") and self.processes == 1:
            yield "ddp_timeout", "a single process"
        reason = f"the launcher has started {task.count} processes already"
        if self.hosts and not self.is_launcher:
            if sum(host.slots for host in self.hosts) != task.count:
                yield "hostfile", reason
        elif not self.is_launcher and self.nproc_per_node not in (None, task.local_count):
            yield "nproc_per_node", reason


def _read_hosts(name: str, slots: int | None) -> list[Host]:
    """Reads a hostfile. If `slots` is given, it overrides the count on each line."""
    if not resolve_path(name).is_file():
        raise InputError(f"hostfile = {name!r}: no such file.")
    hosts: dict[str, Host] = {}
    for number, line in enumerate(read_text(name).splitlines(), 1):
        if not (line := line.partition("#")[0].strip()):
            continue
        found = re.fullmatch(r"([\w.:-]+)(?:\s+slots\s*=\s*([1-9]\d{0,8}))?(?:\s+type=\S+)?", line)
        if not found or not (count := slots or int(found[2] or 0)):
            raise InputError(f"{name}, line {number}: must be `ADDRESS slots=N`.")
        if count > (most := limits.MAX_PROCESSES_PER_NODE):
            raise InputError(f"{name}, line {number}: a node has at most {most} slots.")
        if found[1] in hosts:
            raise InputError(f"{name}, line {number}: {found[1]} comes twice. Keep one.")
        hosts[found[1]] = Host(found[1], count)
    if not hosts:
        raise InputError(f"{name} names no node. Add a line `ADDRESS slots=N` for each.")
    return list(hosts.values())
