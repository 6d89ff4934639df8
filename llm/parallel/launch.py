"""Starts a command's processes through torchrun, on one node or on several."""

import errno
import logging
import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from llm.arguments.launch import Host, LaunchArgument
from llm.arguments.parsing.credentials import move_tokens_to_env
from llm.arguments.paths import PACKAGE_DIR
from llm.arguments.scheduler import current_task, threads_per_task
from llm.errors import AlreadyReportedError, InputError, ScullerError, first_line
from llm.parallel.supervisor import end_with_launcher, supervise

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"


def run_on_all_ranks(
    work: Callable[[], None], command: Sequence[str], args: LaunchArgument, device: str
) -> None:
    """Calls `work` in this process, or starts the requested processes, each running `command`."""
    if getattr(args, "dry_run", False) or args.processes == 1:
        work()
    elif args.is_launcher:
        _launch(command, args, device)
    else:
        end_with_launcher()
        os.environ.setdefault("OMP_NUM_THREADS", str(threads_per_task()))  # before torch reads it
        from llm.parallel.process_group import failing_together

        with failing_together(device, args):
            work()


def _launch(command: Sequence[str], args: LaunchArgument, device: str) -> None:
    from llm.modeling.devices import choose_device, device_counts

    with ExitStack() as stack:
        hosts, slots = args.hosts, args.ranks_to_start
        if len(hosts) > 1:
            node = stack.enter_context(_claim_host_entry(hosts, args.master_port + 1))
            nodes, slots = len(hosts), hosts[node].slots
            address, port = hosts[0].address, args.master_port
            logger.info(f"This is {hosts[node].address}, node {node} of {nodes}.")
        elif not hosts and (task := current_task()).count > 1:
            node, nodes, (address, port) = task.rank, task.count, args.rendezvous()
        else:
            if hosts:  # the one line must be this node's
                with _claim_host_entry(hosts, args.master_port + 1):
                    slots = hosts[0].slots
            node, nodes, address = 0, 1, _LOOPBACK
            port = stack.enter_context(_loopback_store(args.master_port if hosts else 0))
        kind = choose_device(device).type
        if kind != "cpu" and slots > (count := device_counts()[kind]):
            raise InputError(f"This node has {count} {kind} devices, not {slots}. Ask for fewer.")
        words, variables = move_tokens_to_env(command)
        os.environ.update(variables)
        for name in variables:
            stack.callback(os.environ.pop, name)
        options = [f"--nnodes={nodes}", f"--node-rank={node}", f"--nproc-per-node={slots}"]
        options += [f"--master-addr={address}", f"--master-port={port}"]
        options += [f"--rdzv-conf=timeout={args.rendezvous_timeout}"]
        _torchrun([*options, "-m", "llm.cli", *words], slots)


@contextmanager
def _loopback_store(port: int) -> Iterator[int]:
    """Serves the rendezvous store, and gives its port. 0 takes a free one.

    torchrun's own would listen on every interface. It shares this one, since both are multi-tenant.
    """
    from torch.distributed import TCPStore

    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}: {first_line(error)}. Set another master_port."
        ) from None
    port = listener.getsockname()[1]
    store = TCPStore(
        _LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    yield store.port


@contextmanager
def _claim_host_entry(hosts: Sequence[Host], port: int) -> Iterator[int]:
    """Gives the number of this node's hostfile entry: the first address that it can bind to.

    The port stays bound meanwhile, so another launcher on this machine takes the next entry.
    """
    taken = False
    for number, host in enumerate(hosts):
        try:
            family, *_, address = socket.getaddrinfo(host.address, port, type=socket.SOCK_STREAM)[0]
            claim = socket.create_server((str(address[0]), port), family=family)
        except OSError as error:
            taken |= error.errno == errno.EADDRINUSE
            continue
        with claim:
            yield number
            return
    if taken:
        raise InputError(f"Port {port} is in use, as by another run. Set another master_port.")
    raise InputError(f"No address in the hostfile is this node's. Add {socket.gethostname()}.")


def _torchrun(options: Sequence[str], slots: int) -> None:
    from torch.distributed import DistError, run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.setdefault("OMP_NUM_THREADS", str(max(threads_per_task() // slots, 1)))
    if (PACKAGE_DIR.parent / "setup.py").exists():  # a clone's script runs that clone's code
        paths = (str(PACKAGE_DIR.parent), os.environ.get("PYTHONPATH"))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    logging.disable(logging.ERROR)  # torchrun's own report would bury the rank's error
    try:
        supervise(lambda: run.run(run.parse_args(options)), slots)
    except ChildFailedError as error:
        codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
        rank = min(codes, key=lambda rank: (codes[rank] == -signal.SIGTERM, codes[rank] > 0))
        if codes[rank] > 0:
            raise AlreadyReportedError(max(codes.values())) from None
        raise ScullerError(
            f"Rank {rank} was killed by {signal.Signals(-codes[rank]).name}, perhaps for lack of "
            "memory. Run the same command to resume."
        ) from None
    except DistError as error:
        raise ScullerError(
            f"The nodes lost each other, or never met: {first_line(error)}. Run the same command "
            "on each, and check the first node's address and master_port."
        ) from None
    finally:
        logging.disable(logging.NOTSET)
