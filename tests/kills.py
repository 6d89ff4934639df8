"""What a kill would leave behind, at each point where a command changes its folder."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.link", "open"}
_LISTENERS = []
sys.addaudithook(lambda event, _: event in _CHANGES and _LISTENERS and _LISTENERS[0]())


def visible(folder):
    """The files that a user or another tool would find, with their content."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    shown = (name for name in names if not any(part.startswith(".") for part in name.parts))
    return {name.as_posix(): (folder / name).read_bytes() for name in shown}


def leftovers(folder):
    return [path for path in folder.rglob("*") if path.name.startswith(".") or path.is_symlink()]


@contextlib.contextmanager
def every_state_of(folder, copies, only_visible=False):
    """Copies the folder whenever an entry has come, gone or been replaced.

    With `only_visible`, states that differ only in hidden files or in links count as one.
    """
    seen = set()

    def listen():
        _LISTENERS.clear()
        paths = [Path(place, n) for place, dirs, files in os.walk(folder) for n in dirs + files]
        if only_visible:
            hidden = {path for path in paths if ".sculler-" in str(path)}
            is_staging = any("partial" in path.name for path in hidden)
            files = (path for path in paths if path not in hidden and path.is_file())
            state = frozenset([is_staging, *((path, path.stat().st_ino) for path in files)])
        else:
            state = frozenset((path, path.lstat().st_ino) for path in paths)
        if paths and state not in seen:
            seen.add(state)
            shutil.copytree(folder, copies / str(len(seen)), symlinks=True)
        _LISTENERS.append(listen)

    _LISTENERS.append(listen)
    try:
        yield
    finally:
        _LISTENERS.clear()
