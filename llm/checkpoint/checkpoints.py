"""A checkpoint on disk: a folder with a manifest that lists its files."""

import functools
import itertools
import json
import logging
import re
import shutil
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from llm import atomic
from llm.stored import read_versioned

logger = logging.getLogger(__name__)

MANIFEST = "checkpoint.json"
FORMAT, VERSION = "sculler-checkpoint", 1
# Raise this in any release in which the same keys and files can give other tokens or steps.
DATA_RULES = 4

_FIELDS = {"version": int, "step": int, "identity": dict, "progress": dict, "files": dict}
_FOLDER_NAME = re.compile(r"checkpoint-(\d+)")
# Part of the format: a file's checksum is the CRC-32 of the CRC-32s of such blocks.
_BLOCK = 2**24
_READERS = 8


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> Self | None:
        """The checkpoint in this folder, or None if it has no valid manifest of ours."""
        manifest = read_versioned(path / MANIFEST, FORMAT, VERSION)
        has_fields = all(isinstance(manifest.get(key), kind) for key, kind in _FIELDS.items())
        is_valid = has_fields and manifest["files"] and "branch" in manifest
        return cls(path, manifest) if is_valid else None

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def has_older_data_rules(self) -> bool:
        return self.manifest.get("data_rules") != DATA_RULES

    @property
    def is_complete(self) -> bool:
        """False where a copy was cut short, or a file was removed since."""
        sizes = {self.path / name: size for name, size in self.manifest["files"].items()}
        return all(file.is_file() and file.stat().st_size == size for file, size in sizes.items())

    @property
    def is_intact(self) -> bool:
        """Complete, and with the content that was saved. This reads every file, once."""
        if not self.is_complete:
            return False
        if (saved := self.manifest.get("checksums")) is None:  # the first release took none
            return True
        files = {name: self.path / name for name in self.manifest["files"]}
        return saved == {n: _known_checksum(f, f.stat().st_ctime_ns) for n, f in files.items()}

    def remove(self) -> None:
        """Removes the files that we wrote. Anything that the user put beside them stays."""
        ours = [*self.manifest["files"], MANIFEST]
        present = atomic.files_in(self.path)
        if self.path.is_symlink():
            self.path.unlink()
        elif set(present) <= set(ours):
            if atomic.rename_folder(self.path, hidden := atomic.scratch_path(self.path.parent)):
                shutil.rmtree(hidden)
            else:
                (self.path / MANIFEST).unlink()
                shutil.rmtree(self.path)
        else:
            for name in (name for name in ours if name in present):
                (self.path / name).unlink()


@contextmanager
def writing_checkpoint(path: Path, **manifest: Any) -> Iterator[Path]:
    """Gives a folder to fill, which then becomes the checkpoint at `path`, manifest last."""
    with atomic.staging(path.parent) as staged:
        yield staged
        atomic.follow_umask(staged)
        names = atomic.files_in(staged)
        content = {"format": FORMAT, "version": VERSION, "data_rules": DATA_RULES, **manifest}
        content["files"] = {name: (staged / name).stat().st_size for name in names}
        content["checksums"] = {name: _checksum(staged / name) for name in names}
        (staged / MANIFEST).write_text(json.dumps(content, indent=2), "utf-8")
        if any((path / name).exists() for name in (*names, MANIFEST)):
            set_aside(path, "other")
        atomic.publish(staged, path, last=[MANIFEST])


def checkpoints_in(folder: Path) -> list[Checkpoint]:
    """A run's checkpoints, complete or not, oldest first."""
    found = map(Checkpoint.open, folders_after(folder, -1))
    return sorted(filter(None, found), key=lambda checkpoint: checkpoint.step)


def folders_after(folder: Path, step: int) -> list[Path]:
    """Whatever is named like a checkpoint of a later step."""
    matches = ((path, _FOLDER_NAME.fullmatch(path.name)) for path in folder.glob("checkpoint-*"))
    return sorted(path for path, match in matches if match and int(match[1]) > step)


def set_aside(path: Path, state: str) -> None:
    """Renames a folder whose name a run's coming checkpoint needs."""
    names = (path.with_name(f"superseded-{n}-{path.name}") for n in itertools.count(1))
    if not atomic.rename_folder(path, aside := next(name for name in names if not name.exists())):
        atomic.publish(path, aside, last=[MANIFEST])
        shutil.rmtree(path)
    logger.warning(f"The {state} {path.name} is set aside as {aside}.")


def rotate_checkpoints(folder: Path, limit: int | None, best_step: int | None) -> None:
    """Keeps `limit` checkpoints, but always the newest, to resume from, and the best."""
    checkpoints = checkpoints_in(folder)
    spare = [checkpoint for checkpoint in checkpoints[:-1] if checkpoint.step != best_step]
    excess = max(len(checkpoints) - limit, 0) if limit else 0
    for checkpoint in spare[:excess]:
        checkpoint.remove()


def _checksum(file: Path) -> int:
    """Threads take a block each, so that the sums keep up with a fast disk."""

    def of_block(start: int) -> bytes:
        with file.open("rb") as stream:
            stream.seek(start)
            return zlib.crc32(stream.read(_BLOCK)).to_bytes(4)

    with ThreadPoolExecutor(_READERS) as pool:
        return zlib.crc32(b"".join(pool.map(of_block, range(0, file.stat().st_size, _BLOCK))))


@functools.cache
def _known_checksum(file: Path, last_change: int) -> int:
    return _checksum(file)
