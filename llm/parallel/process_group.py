"""Joins a run's processes into a process group, and ends them all when one fails."""

import atexit
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from llm.arguments.base import warn_unused
from llm.arguments.launch import LaunchArgument
from llm.arguments.scheduler import current_task
from llm.data import node
from llm.display import sanitized
from llm.errors import AlreadyReportedError, ScullerError, first_line
from llm.modeling.devices import choose_device
from llm.parallel.watchdog import Watchdog

# The watchdog applies `ddp_timeout`. A group's own timeout would also count the wait for a save.
_NO_TIMEOUT = timedelta(days=3650)
_MESSAGE_BYTES = 2**12
# Seconds to wait: for other ranks to hit the same error, for a message to go round the ring of
# ranks, and for this rank to exit by itself once it has the message.
_SAME_ERROR_WAIT, _RING_WAIT, _EXIT_WAIT = 0.3, 2.0, 10.0


def join_process_group(choice: str, args: LaunchArgument | None = None) -> bool:
    """Makes the process group, unless there is one. Python objects always travel by gloo."""
    task, args = current_task(), args or LaunchArgument()
    if task.count == 1 or dist.is_initialized():
        if Watchdog.running:
            Watchdog.running.timeout = args.ddp_timeout
        elif task.count > 1 and args.is_non_default("ddp_timeout"):
            warn_unused([("ddp_timeout", "your own process group has its own timeout")])
        return False
    device, backend = choose_device(choice), "gloo"
    if device.type != "cpu":
        getattr(torch, device.type).set_device(device)
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    if task.local_count == task.count:
        # On one machine, nothing needs to listen on the address of its host name.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    address, port = args.rendezvous()
    # torch and accelerate read only these names, whichever scheduler started the process.
    variables = {"RANK": task.rank, "WORLD_SIZE": task.count, "LOCAL_RANK": task.local_rank}
    variables |= {"LOCAL_WORLD_SIZE": task.local_count} if task.local_count else {}
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    try:
        store = _start_watching(args)
        dist.init_process_group(
            backend, store=store, rank=task.rank, world_size=task.count, timeout=_NO_TIMEOUT
        )
    except (RuntimeError, ValueError) as error:
        Watchdog.stop_running()
        raise ScullerError(
            f"The processes cannot join: {first_line(error)}. Check the launcher's addresses; "
            "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME choose the network."
        ) from None
    return True


def leave_timeout_to_watchdog(group: Any) -> None:
    """For every further process group. One of a user's own default group keeps torch's timeout."""
    if Watchdog.running and isinstance(group, dist.ProcessGroup):
        # It is public from torch 2.14 on, where its private name warns.
        set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
        set_timeout(_NO_TIMEOUT, group)


def _start_watching(args: LaunchArgument) -> dist.Store:
    """Connects to the ranks' store, and gives the process group's part of it."""
    Watchdog.stop_running()
    timeout = timedelta(seconds=args.rendezvous_timeout)
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(_NO_TIMEOUT)
    # torchrun keeps its store when it restarts the ranks.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    host = f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"
    # Each has a connection of its own, since one that waits for a key blocks its other users.
    node.store = dist.PrefixStore(f"{attempt}/node/{host}", store.clone())
    watched = dist.PrefixStore(f"{attempt}/watchdog", store.clone())
    Watchdog(watched, rank, size, host, args.ddp_timeout).start()
    atexit.register(Watchdog.stop_running)
    return dist.PrefixStore(f"{attempt}/group", store)


@contextmanager
def failing_together(device: str, args: LaunchArgument) -> Iterator[None]:
    """If any rank fails inside, each node shows that rank's error, and exits."""
    has_joined, ring = join_process_group(device, args), _StatusRing()
    if Watchdog.running:
        Watchdog.running.ranks_end_together = True
    try:
        yield
        dist.all_reduce(torch.zeros(1), group=ring.group)  # rank 0 may still be uploading
    except BaseException as error:
        if isinstance(error, RuntimeError) or isinstance(error.__cause__, RuntimeError):
            ring.listener.join(_RING_WAIT)
            if ring.received or Watchdog.has_fired():  # only a collective that lost its peer
                raise AlreadyReportedError(1) from None
        ring.own_error = str(error) if isinstance(error, ScullerError) else first_line(error)
        ring.send(f"rank {ring.rank}: {ring.own_error}")
        ring.listener.join(_RING_WAIT)
        if (
            isinstance(error, ScullerError)
            and ring.received_own_error
            and not _is_local_rank_zero()
        ):
            raise AlreadyReportedError(error.exit_code) from None
        raise
    else:
        ring.send("")
        ring.listener.join()
        if has_joined:
            dist.destroy_process_group()
    finally:
        ring.forced_exit.cancel()
        if has_joined:
            Watchdog.stop_running()
            node.store = None


class _StatusRing:
    """Each rank waits for one message from the rank before it: how the run ended.

    A dead rank's connection closes, which ends that wait too. NCCL alone would hang.
    """

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
        self.received = self.own_error = ""
        self._send_once = threading.Lock()
        self.forced_exit = threading.Timer(_EXIT_WAIT, os._exit, [1])
        self.listener = threading.Thread(target=self._listen, daemon=True)
        self.listener.start()

    @property
    def received_own_error(self) -> bool:
        """Whether the message that came round the ring is this rank's own error."""
        return bool(self.own_error) and self.received.partition(": ")[2] == self.own_error

    def send(self, message: str) -> None:
        if self._send_once.acquire(blocking=False):
            data = message.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
            tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            with suppress(RuntimeError):  # the next one may be dead too
                dist.send(tensor, (self.rank + 1) % self.size, self.group)

    def _listen(self) -> None:
        before, data = (self.rank - 1) % self.size, torch.zeros(_MESSAGE_BYTES, dtype=torch.uint8)
        try:
            dist.recv(data, before, self.group)
            self.received = bytes(data.tolist()).rstrip(b"\0").decode(errors="replace")
        except RuntimeError:
            self.received = f"rank {before}: It died. Run the same command to resume."
        if not self.received:
            return
        self.send(self.received)
        self.forced_exit.start()
        # The launcher stops all when one exits, so the others wait until the first has printed.
        time.sleep(_SAME_ERROR_WAIT if _is_local_rank_zero() else 2 * _SAME_ERROR_WAIT)
        if _is_local_rank_zero() and not (self.received_own_error or Watchdog.has_fired()):
            print(f"error: {sanitized(self.received)}", file=sys.stderr, flush=True)


def _is_local_rank_zero() -> bool:
    return current_task().local_rank == 0
