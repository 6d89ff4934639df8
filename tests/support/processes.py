"""Real processes that start at once: they are forked from one that has done the imports."""

import atexit
import contextlib
import multiprocessing
import os
import pickle
import random
import socket
import sys
import tempfile
import time
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.forkserver_preload"])
_TIMEOUT_SECONDS = 120


def _child(function, args, environment, directory, folder):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    # A fork drops torch's thread pool, and two threads that both make it anew would abort.
    sys.modules["torch"].set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # or gloo's threads spin on a lock whose holder they displaced
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with (folder / "printed").open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    atexit._clear()  # those of the process that this one is forked from
    (folder / "result").write_bytes(pickle.dumps(function(*args)))
    atexit._run_exitfuncs()  # multiprocessing would skip them


class Process:
    def __init__(self, function, *args, **variables):
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        (self.folder / "printed").touch()
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        inputs = (function, args, environment, Path.cwd(), self.folder)
        self.process = _CONTEXT.Process(target=_child, args=inputs)
        self.process.start()

    @property
    def printed(self):
        return (self.folder / "printed").read_text()

    def wait_for(self, text):
        end = time.monotonic() + _TIMEOUT_SECONDS
        while text not in self.printed:
            assert self.process.is_alive() and time.monotonic() < end, self.printed
            time.sleep(0.01)

    def result(self):
        """What the function returned, or the exit code of a process that ended before it could."""
        self.process.join(_TIMEOUT_SECONDS)
        assert not self.process.is_alive(), f"It hangs:\n{self.printed}"
        file = self.folder / "result"
        return pickle.loads(file.read_bytes()) if file.exists() else self.process.exitcode


def free_port():
    """The next is free too. Both lie below the ports that other tests' connections are given."""
    while True:
        port = random.SystemRandom().randrange(20000, 29000, 2)
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("", port))
            second.bind(("", port + 1))
            return port


@contextlib.contextmanager
def ranks(count, function, *args):
    """Under the variables that torchrun would set."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    if sys.platform != "linux":
        del shared["GLOO_SOCKET_IFNAME"]
    started = [Process(function, *args, **shared, RANK=n, LOCAL_RANK=n) for n in range(count)]
    try:
        yield started
    finally:
        for each in started:
            each.process.kill()


def on_ranks(count, function, *args):
    """Each rank's result, and all that they printed."""
    with ranks(count, function, *args) as started:
        end = time.monotonic() + _TIMEOUT_SECONDS
        while any(each.process.is_alive() for each in started):
            codes = [each.process.exitcode for each in started]
            assert not any(codes) and time.monotonic() < end, "\n".join(e.printed for e in started)
            time.sleep(0.02)
        printed = "".join(each.printed for each in started)
        assert not any(each.process.exitcode for each in started), printed
        return [each.result() for each in started], printed


def _commands(commands):
    from llm import cli
    from llm.parallel.process_group import join_process_group

    join_process_group("cpu")  # once for all commands
    return [cli.main(words) for words in commands]


def run_on_ranks(count, *commands):
    """Runs `sculler` commands in turn, each of which must succeed. Returns what they printed."""
    statuses, printed = on_ranks(count, _commands, commands)
    assert statuses == [[0] * len(commands)] * count, printed
    return printed
