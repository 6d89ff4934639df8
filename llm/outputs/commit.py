"""Replaces several files of a folder as one change, which a kill cannot leave half done.

The new files are written to a hidden staging folder. The change is committed once a plan is saved
next to them: if this process dies before it has carried the plan out, the next one does it.
"""

import json
import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from llm import atomic
from llm.outputs.inventory import MODEL_MARKERS, is_inside

# In a staging folder: the new files, the plan, the old files, and a link to the old or the new.
NEW, _PLAN, _OLD, _CURRENT = "new", "plan.json", "old", "current"


def commit(stage: Path, remove: Collection[str], note: str) -> None:
    """Moves the files of `stage / NEW` into the stage's parent, and removes the named ones."""
    names = atomic.files_in(stage / NEW)
    remove = sorted(set(remove) - set(names))
    if len(names) == 1 and not remove:
        atomic.publish(stage / NEW, stage.parent)
        return
    for name in (*names, "."):
        atomic.flush(stage / NEW / name)
    atomic.write_text(stage / _PLAN, json.dumps({"remove": remove, "note": note}))
    finish(stage)


def is_committed(stage: Path) -> bool:
    return (stage / _PLAN).exists()


def is_temporary_link(link: Path) -> bool:
    """Whether a killed process left this link in the middle of `_switch`."""
    target = link.readlink()
    return str(target).startswith(".sculler-") and _CURRENT in target.parts


def finish(stage: Path) -> str:
    """Carries out the plan, from wherever it was left, and returns its note."""
    folder, plan = stage.parent, json.loads((stage / _PLAN).read_bytes())
    arriving = sorted(atomic.files_in(stage / NEW), key=_is_marker)
    leaving = list(filter(is_inside, plan["remove"]))
    try:
        _switch(stage, [*arriving, *leaving])
    except OSError:  # without links, we can still keep old and new files from mixing
        for name in sorted([*arriving, *leaving], key=_is_marker, reverse=True):
            (folder / name).unlink(missing_ok=True)
    for name in arriving:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (stage / NEW / name).replace(folder / name)
    for name in leaving:
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):  # it stays unless it is empty
                (folder / parent).rmdir()
    atomic.flush(folder)
    (stage / _PLAN).unlink()
    shutil.rmtree(stage, ignore_errors=True)
    return plan["note"]


def _switch(stage: Path, names: Sequence[str]) -> None:
    """Makes all of these names show their new content in one step.

    Each becomes a symbolic link that leads through `current` to what it held before. Then one
    rename points `current` at the new files. A link to a file that is not there reads as absent.
    """
    current = stage / _CURRENT
    if not current.is_symlink():
        current.symlink_to(_OLD, target_is_directory=True)
    for name in names:
        path, old = stage.parent / name, stage / _OLD / name
        target = Path(os.path.relpath(current / name, path.parent))
        if path.is_symlink() and path.readlink() == target:
            continue
        if path.exists() and not old.exists():
            old.parent.mkdir(parents=True, exist_ok=True)
            old.hardlink_to(path.resolve())
        path.parent.mkdir(parents=True, exist_ok=True)
        _link(path, target, stage)
    _link(current, Path(NEW), stage)


def _link(path: Path, target: Path, stage: Path) -> None:
    (link := atomic.scratch_path(stage)).symlink_to(target)
    link.replace(path)


def _is_marker(name: str) -> bool:
    """Readers take such a file as the sign that the rest is there."""
    return name in MODEL_MARKERS or name == "run.json" or name.endswith(".idx")
