"""Keeps two jobs from writing to one output at the same time."""

import itertools
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import filelock

from llm import atomic
from llm.locks import file_lock

# A lock may not reach other nodes. So the holder also touches its file this often, and a job on
# another node takes over only after it has watched that file stay untouched for the longer time.
_TOUCH_SECONDS, _WATCH_SECONDS = 5.0, 20.0
# A file that is older than this was left by a killed job, even if the nodes' clocks differ.
_SURELY_STALE_SECONDS = 600


class BusyError(Exception):
    """Another job has the lock. The message describes that job."""


@contextmanager
def exclusive(lock_file: Path, holder_file: Path, job: str) -> Iterator[None]:
    """Takes the lock at once, or raises BusyError. The lock ends with the process.

    Afterwards nothing is left behind, not even the folders that were made for it.
    """
    new_folders = list(itertools.takewhile(lambda path: not path.exists(), lock_file.parents))
    try:
        with atomic.explaining_write_errors(lock_file.parent):
            lock_file.parent.mkdir(parents=True, exist_ok=True)
            lock = file_lock(lock_file)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise BusyError(_holder(holder_file)) from None
    try:
        if _is_held_on_another_node(holder_file):
            raise BusyError(_holder(holder_file))
    except BaseException:
        lock.release()
        raise
    released = threading.Event()
    try:
        since = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
        with atomic.explaining_write_errors(lock_file.parent):
            holder = f"{job} (process {os.getpid()} on {socket.gethostname()}, since {since})"
            holder_file.write_text(holder, "utf-8")
        threading.Thread(target=_keep_touching, args=(holder_file, released), daemon=True).start()
        yield
    finally:
        released.set()
        for file in (holder_file, lock_file):  # while it is held, or we might remove the next's
            with suppress(OSError):
                file.unlink()
        lock.release()
        for folder in new_folders:
            with suppress(OSError):  # it stays unless it is empty
                folder.rmdir()


def _keep_touching(file: Path, released: threading.Event) -> None:
    while not released.wait(_TOUCH_SECONDS):
        with suppress(OSError):
            os.utime(file)


def _is_held_on_another_node(file: Path) -> bool:
    def touched() -> float:
        with file.open("rb") as opened:  # NFS asks its server only when a file is opened
            return os.fstat(opened.fileno()).st_mtime

    node = re.search(r" on (\S+), since ", _holder(file))
    if node and node[1] != socket.gethostname():
        with suppress(OSError):  # its holder has just finished
            first, end = touched(), time.monotonic() + _WATCH_SECONDS
            while time.time() - first < _SURELY_STALE_SECONDS and time.monotonic() < end:
                time.sleep(_TOUCH_SECONDS / 5)
                if touched() != first:
                    return True
    return False


def _holder(file: Path) -> str:
    with suppress(OSError, ValueError):
        if (text := file.read_text("utf-8")) and text.isprintable():
            return text[:200]
    return "another job"
