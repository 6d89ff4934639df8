"""A checkpoint on disk: a folder with a manifest that lists its files."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from llm import atomic
from llm.errors import InputError

MANIFEST = "checkpoint.json"
FORMAT, VERSION = "sculler-checkpoint", 1


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> Self | None:
        """The checkpoint in this folder, or None if it holds none of ours."""
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
        except (OSError, ValueError):
            return None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            return None
        if manifest["version"] > VERSION:
            raise InputError(f"{path} was written by a newer Sculler. Upgrade to use it.")
        return cls(path, manifest)

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def is_complete(self) -> bool:
        """False where a copy was cut short, or a file was removed since."""
        sizes = {self.path / name: size for name, size in self.manifest["files"].items()}
        return all(file.is_file() and file.stat().st_size == size for file, size in sizes.items())

    def remove(self) -> None:
        """Removes the files that we wrote. Anything that the user put beside them stays."""
        ours = [*self.manifest["files"], MANIFEST]
        present = atomic.files_in(self.path)
        if self.path.is_symlink():
            self.path.unlink()
        elif set(present) <= set(ours):
            shutil.rmtree(self.path.rename(atomic.scratch_path(self.path.parent)))
        else:
            for name in (name for name in ours if name in present):
                (self.path / name).unlink()


@contextmanager
def writing_checkpoint(path: Path, **manifest: Any) -> Iterator[Path]:
    """Gives a folder to fill, which then becomes the checkpoint at `path` in one move."""
    with atomic.staging(path.parent) as staged:
        yield staged
        files = {name: (staged / name).stat().st_size for name in atomic.files_in(staged)}
        content = {"format": FORMAT, "version": VERSION, **manifest, "files": files}
        (staged / MANIFEST).write_text(json.dumps(content, indent=2), "utf-8")
        atomic.publish(staged, path, last=[MANIFEST])
