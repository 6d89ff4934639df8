"""Writes files and folders so that they appear whole or not at all."""

import logging
import os
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import Timeout

from llm.errors import ScullerError, first_line
from llm.locks import file_lock

logger = logging.getLogger(__name__)

# Whatever has this prefix is unfinished, and the next run removes it.
SCRATCH = ".sculler-partial-"
_ABANDONED_SECONDS = 24 * 3600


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
    """Lets one process at a time read or build the cache entry in `folder`.

    That only saves work. Another node may not see the lock, so build apart and then publish.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = file_lock(Path(f"{folder}.lock"))
    try:
        held = lock.acquire(timeout=1)
    except Timeout:
        logger.info(f"Waiting for another process, which is preparing the same files in {folder}.")
        held = lock.acquire()
    with held:
        yield


def build_entry(
    folder: Path, build: Callable[[Path], None], is_whole: Callable[[], bool], manifest: str
) -> None:
    """Calls `build` on a private, empty folder, which then becomes the cache entry `folder`.

    Another node may do the same meanwhile. An equal entry is then kept, since on a network file
    system a file that is replaced is lost to those that have it mapped.
    """
    remove_abandoned(folder.parent)
    if not is_whole():
        shutil.rmtree(folder, ignore_errors=True)
    staged = scratch_path(folder.parent)
    try:
        staged.mkdir(0o700)  # tokens decode to the text, which may be private
        build(staged)
        with explaining_write_errors(folder.parent):
            for name in (*files_in(staged), "."):
                flush(staged / name)
            if rename_folder(staged, folder):  # it fails if another node was first
                return
            with suppress(OSError):
                is_equal = (folder / manifest).read_bytes() == (staged / manifest).read_bytes()
                if is_equal and is_whole():
                    return
            publish(staged, folder, last=[manifest])
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def remove_abandoned(parent: Path) -> None:
    """Removes a cache's old staging folders. A recent one may be another node's, and in use."""
    for staged in parent.glob(f"{SCRATCH}*"):
        with suppress(OSError):
            changed = max(path.stat().st_mtime for path in (staged, *staged.rglob("*")))
            if time.time() - changed > _ABANDONED_SECONDS:
                shutil.rmtree(staged)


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


def follow_umask(staged: Path) -> None:
    """Gives safetensors files the mode of any other new file. That library always sets 0600.

    A link is left alone, since its mode is also that of a file somewhere else.
    """
    found = {path: path.lstat() for path in staged.rglob("*.safetensors")}
    files = [path for path, own in found.items() if stat.S_ISREG(own.st_mode) and own.st_nlink == 1]
    if not files:
        return
    # os.umask can only be read by setting it for all threads, and a default ACL overrides it.
    (probe := scratch_path(staged)).touch()
    mode = stat.S_IMODE(probe.stat().st_mode)
    probe.unlink()
    for path in files:
        with suppress(OSError):  # not every file system has modes
            path.chmod(mode)


def publish(staged: Path, destination: Path, last: Sequence[str] = ()) -> None:
    """Moves the staged files into `destination`, all at once if that folder is new.

    Into a folder that exists they move one by one, and so they do where folders cannot be renamed.
    `last` names the files by which a reader tells that the rest is there: their old versions go
    first, and their new ones come last.
    """
    names = files_in(staged)
    for name in names:
        flush(staged / name)
    flush(staged)
    if destination.exists() or not rename_folder(staged, destination):
        destination.mkdir(staged.stat().st_mode & 0o777, exist_ok=True)
        for name in set(last) & set(names):
            (destination / name).unlink(missing_ok=True)
        for name in sorted(names, key=lambda name: name in last):
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(destination / name)
        flush(destination)
    flush(destination.parent)


def rename_folder(folder: Path, destination: Path) -> bool:
    """False if that fails, as it always does on some mounts of an object store."""
    try:
        folder.rename(destination)
    except OSError:
        return False
    return True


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
