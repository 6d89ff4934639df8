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
from llm.errors import InputError

LAUNCH_FIELDS = ("nproc_per_node", "hostfile")


class Host(NamedTuple):
    address: str
    slots: int


def world_size() -> int:
    """The number of processes, from the launcher's environment. It needs no process group."""
    return int(os.environ.get("WORLD_SIZE", 1))


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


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
        "With `hostfile`, the port on which the first node listens. Every node also reserves the "
        "next port.",
        at_least=1,
        at_most=65534,
    )

    def _resolve(self) -> Iterator[str]:
        yield from super()._resolve()
        self.hosts: list[Host] = []
        try:
            self.hosts = _read_hosts(self.hostfile, self.nproc_per_node) if self.hostfile else []
        except InputError as error:
            yield from error.faults
        if is_launched() and self.planned_processes not in (None, world_size()):
            yield (
                f"The launcher started {world_size()} processes, and nproc_per_node or hostfile "
                f"asks for {self.planned_processes}. Remove the key."
            )

    @property
    def planned_processes(self) -> int | None:
        return sum(host.slots for host in self.hosts) or self.nproc_per_node

    @property
    def processes(self) -> int:
        return self.planned_processes or world_size()

    def unused(self) -> Iterator[tuple[str, str]]:
        yield from super().unused()
        if self.is_non_default("master_port") and not self.hostfile:
            yield "master_port", "one node finds a free port by itself"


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
