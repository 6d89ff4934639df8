"""Writes files and folders so that they appear whole or not at all."""

import logging
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from llm.errors import ScullerError, first_line

logger = logging.getLogger(__name__)

# Whatever has this prefix is unfinished, and the next run removes it.
SCRATCH = ".sculler-partial-"


def scratch_path(parent: Path) -> Path:
    return parent / f"{SCRATCH}{uuid.uuid4().hex[:8]}"


@contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """A hidden folder to write into. It is gone afterwards, unless it was published."""
    folder = scratch_path(parent)
    try:
        with explaining_write_errors(parent):
            folder.mkdir(parents=True)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lets one process at a time read or build the cache entry in `folder`."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{folder}.lock")
    try:
        held = lock.acquire(timeout=1)
    except Timeout:
        logger.info(f"Waiting for another process, which is preparing the same files in {folder}.")
        held = lock.acquire()
    with held:
        yield


def destination_of(staged: Path) -> Path:
    """The output folder that a hidden staging folder lies in, for use in messages."""
    return next(path for path in (staged, *staged.parents) if path.name.startswith(SCRATCH)).parent


@contextmanager
def explaining_write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except ScullerError:
        raise
    except Exception as error:  # a full disk is not an OSError in safetensors or torch.save
        raise ScullerError(
            f"Cannot write to {folder}: {first_line(error)}. What was saved before is intact. "
            "Check the disk's free space, then run the same command again."
        ) from error


def files_in(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def publish(staged: Path, destination: Path, last: Sequence[str] = ()) -> None:
    """Moves the staged files into `destination`, all at once if that folder is new.

    Into a folder that exists they move one by one. `last` names the files by which a reader tells
    that the rest is there: their old versions go first, and their new ones come last.
    """
    names = files_in(staged)
    for name in names:
        flush(staged / name)
    if not destination.exists():
        flush(staged)
        staged.rename(destination)
    else:
        for name in set(last) & set(names):
            (destination / name).unlink(missing_ok=True)
        for name in sorted(names, key=lambda name: name in last):
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(destination / name)
        flush(destination)
    flush(destination.parent)


def write_text(path: Path, text: str) -> None:
    with staging(path.parent) as staged:
        (staged / path.name).write_text(text, "utf-8")
        publish(staged, path.parent)


def flush(path: Path) -> None:
    """Syncs a file or folder to disk. Not every system can sync a folder."""
    with suppress(OSError) if path.is_dir() else nullcontext():
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
