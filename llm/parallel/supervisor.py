"""Ties a node's ranks to their launcher: they get its signals, and never outlive it."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil

from llm.errors import AlreadyReportedError, StoppedError

# The seconds that ranks get to save after a signal. torchrun's are 30, and fixed in torch 2.11.
GRACE_SECONDS = 600
_LAUNCHER = "SCULLER_LAUNCHER_PID"
_PR_SET_PDEATHSIG = 1


def supervise(torchrun: Callable[[], object], rank_count: int) -> None:
    """Calls `torchrun` in another thread, where it leaves signals alone, and handles them here."""
    launcher, errors = psutil.Process(), list[BaseException]()
    others, ranks = set(launcher.children()), set[psutil.Process]()

    def run() -> None:
        try:
            torchrun()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    os.environ[_LAUNCHER] = str(launcher.pid)
    told, deadline, was_killed = set[psutil.Process](), None, False
    with _recording_signals() as received:
        thread.start()
        while thread.is_alive():
            thread.join(0.2)
            if received or len(ranks) < rank_count:  # this goes through all processes
                ranks |= set(launcher.children()) - others
            alive = {rank for rank in ranks if rank.is_running()}
            if received and not ranks:  # the nodes have not met yet
                raise AlreadyReportedError(128 + received[0])
            if received:
                deadline = deadline or time.monotonic() + GRACE_SECONDS
                number = signal.SIGINT if received[0] == signal.SIGINT else signal.SIGTERM
                _each(alive - told, lambda rank, number=number: rank.send_signal(number))
                told |= alive
                if alive and (time.monotonic() > deadline or signal.SIGINT in received[1:]):
                    _each(alive, psutil.Process.kill)
                    was_killed = True
            if (received or alive != ranks) and os.name == "posix":
                _each(alive, psutil.Process.resume)  # a stopped process acts on no signal
    del os.environ[_LAUNCHER]
    if errors and was_killed:
        raise StoppedError(
            "The ranks were killed before they had finished saving. Run the same command to resume "
            "from the last whole checkpoint.",
            received[0],
        )
    if errors:
        raise AlreadyReportedError(128 + received[0]) if received else errors[0]


def end_with_launcher() -> None:
    """Makes this rank end as soon as Sculler's launcher does, even if that is killed."""
    if not (pid := os.environ.pop(_LAUNCHER, None)):
        return
    if sys.platform == "linux" and os.getppid() == int(pid):
        # The kernel then kills even a rank that is stopped, or stuck inside a driver.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() == int(pid):
            return

    def wait() -> None:
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


@contextmanager
def _recording_signals() -> Iterator[list[int]]:
    """An ignored signal stays ignored, as SIGHUP is under `nohup`."""
    received: list[int] = []
    on_main = threading.current_thread() is threading.main_thread()
    names = ("SIGINT", "SIGTERM", "SIGHUP") if on_main else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    before = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in numbers
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _each(processes: Iterable[psutil.Process], action: Callable[..., None]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)
