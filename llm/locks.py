"""Locks that end with their process, also on a file system that has none."""

import errno
import os
import sys
import tempfile
from pathlib import Path

from filelock import BaseFileLock, FileLock

from llm.stored import digest

_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP}


def file_lock(path: Path) -> BaseFileLock:
    """A lock on this path, whose folder must exist. It may hold only among one node's processes.

    Without `flock`, filelock would make a marker file, which a killed process leaves for ever. So
    the lock is then taken in this node's folder for temporary files.
    """
    if sys.platform == "win32" or _has_flock(path):
        return FileLock(path)
    name = f"sculler-{os.getuid()}-{digest(os.path.realpath(path), 32)}.lock"
    return FileLock(Path(tempfile.gettempdir(), name))


def _has_flock(path: Path) -> bool:
    import fcntl

    # On a network file system, only a file's lock is the server's, and a folder's always works.
    with tempfile.TemporaryFile(dir=path.parent, prefix=".sculler-") as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _UNSUPPORTED
    return True
