"""Looks in on a running command: what a kill would leave behind, and when it starts work."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.link", "open"}
_LISTENERS = []
sys.addaudithook(
    lambda event, args: event in _CHANGES and _LISTENERS and _LISTENERS[0](event, args)
)


def visible_files(folder):
    """The files that a user or another tool would find, with their content."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    shown = (name for name in names if not any(part.startswith(".") for part in name.parts))
    return {name.as_posix(): (folder / name).read_bytes() for name in shown}


def leftovers(folder):
    return [path for path in folder.rglob("*") if path.name.startswith(".") or path.is_symlink()]


@contextlib.contextmanager
def snapshot_every_change(folder, copies, only_visible=False):
    """Copies the folder whenever an entry has come, gone or been replaced.

    With `only_visible`, states that differ only in hidden files or in links count as one.
    """
    seen = set()

    def listen(event, args):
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


@contextlib.contextmanager
def at_first_read(folders, action):
    """Calls `action` when a file in one of these folders is first opened."""
    starts = tuple(f"{folder}{os.sep}" for folder in folders)

    def listen(event, args):
        if event == "open" and str(args[0]).startswith(starts) and Path(args[0]).is_file():
            _LISTENERS.clear()
            action()

    _LISTENERS.append(listen)
    try:
        yield
        assert not _LISTENERS, "It read none of them."
    finally:
        _LISTENERS.clear()
