"""Keeps two jobs from writing to one output at the same time."""

import itertools
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import filelock

from llm import atomic


class BusyError(Exception):
    """Another job has the lock. The message describes that job."""


@contextmanager
def exclusive(lock_file: Path, holder_file: Path, job: str) -> Iterator[None]:
    """Takes the lock at once, or raises BusyError. The lock ends with the process.

    Afterwards nothing is left behind, not even the folders that were made for it.
    """
    new_folders = list(itertools.takewhile(lambda path: not path.exists(), lock_file.parents))
    lock = filelock.FileLock(lock_file)
    try:
        with atomic.explaining_write_errors(lock_file.parent):
            lock_file.parent.mkdir(parents=True, exist_ok=True)
        with suppress(NotImplementedError):  # some network file systems have no locks
            lock.acquire(timeout=0)
    except filelock.Timeout:
        raise BusyError(_holder(holder_file)) from None
    try:
        since = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
        with atomic.explaining_write_errors(lock_file.parent):
            holder = f"{job} (process {os.getpid()} on {socket.gethostname()}, since {since})"
            holder_file.write_text(holder, "utf-8")
        yield
    finally:
        for file in (holder_file, lock_file):  # while it is held, or we might remove the next's
            with suppress(OSError):
                file.unlink()
        lock.release()
        for folder in new_folders:
            with suppress(OSError):  # it stays unless it is empty
                folder.rmdir()


def _holder(file: Path) -> str:
    with suppress(OSError, ValueError):
        if (text := file.read_text("utf-8")) and text.isprintable():
            return text[:200]
    return "another job"
