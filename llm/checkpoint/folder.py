"""A run's output folder: which files in it are ours, and which checkpoints it holds."""

import filecmp
import itertools
import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from llm import atomic
from llm.checkpoint.checkpoints import Checkpoint
from llm.errors import InputError

# The list of the files that we wrote, outside checkpoints.
_LEDGER, _LEDGER_VERSION = ".sculler-files.json", 1
_LOCK = ".sculler-lock"
# Loaders tell a model or an adapter by these, so they are the last to come and the first to go.
_KEYSTONES = ("config.json", "adapter_config.json", "latest_checkpointed_iteration.txt")
_RESULT_NAMES = re.compile(
    r"(adapter_|generation_|tokenizer_|quantize_)?config\.json"
    r"|tokenizer\.(json|model)|chat_template\.jinja"
    r"|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(run|all_results|trainer_state|weight_scales|act_scales)\.json|model-\w+\.gguf"
    r"|latest_checkpointed_iteration\.txt"
)
_CHECKPOINT = re.compile(r"checkpoint-\d+")
_SUPERSEDED = re.compile(r"superseded-\d+-checkpoint-\d+")


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def check_writable(self, field: str = "output_dir") -> None:
        path = self.path.absolute()
        nearest = next(folder for folder in (path, *path.parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"{field}: {nearest} is no folder that you can write to.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out, and clears away what a killed one left half written."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / _LOCK)
        try:
            with suppress(NotImplementedError):  # some network file systems have no locks
                lock.acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(
                f"Another run is writing to {self.path}. Stop it, or choose another output_dir."
            ) from None
        try:
            for leftover in self.path.glob(f"{atomic.SCRATCH}*"):
                shutil.rmtree(leftover, ignore_errors=True)
            yield
        finally:
            lock.release()

    def checkpoints(self, names: re.Pattern[str] = _CHECKPOINT) -> list[Checkpoint]:
        """Our checkpoints, complete or not, oldest first."""
        found = (Checkpoint.open(path) for path in self._entries(names))
        return sorted(filter(None, found), key=lambda checkpoint: checkpoint.step)

    def holds_model(self) -> bool:
        has_gguf = any(
            name.endswith(".gguf") and (self.path / name).exists() for name in self._ledger()
        )
        return has_gguf or any((self.path / name).exists() for name in _KEYSTONES)

    def results(self) -> list[str]:
        """The names of the files that we wrote here, outside checkpoints."""
        return sorted(self._ledger())

    def owns(self, path: Path) -> bool:
        """Whether a run here may replace or remove this file or folder."""
        path, here = path.resolve(), self.path.resolve()
        if path.is_dir():
            return (path.parent if Checkpoint.open(path) else path) == here
        in_checkpoint = Checkpoint.open(path.parent) and path.parent.parent == here
        return bool(in_checkpoint) or (path.parent == here and path.name in self._ledger())

    def foreign_results(self) -> list[str]:
        """The model files and checkpoints here that we did not write, and must not replace."""
        ours = self._ledger()
        names = [path.name for path in self._entries(_RESULT_NAMES) if path.name not in ours]
        for path in self._entries(_CHECKPOINT):
            has_model = any((path / name).exists() for name in _KEYSTONES)
            if has_model and not Checkpoint.open(path) and not self.checkpoints() and not ours:
                names.append(path.name)
        return names

    @contextmanager
    def adding(self, replace_all_but: Collection[str] | None = None) -> Iterator[Path]:
        """Gives a folder to fill. Its files then move here, and count as ours."""
        with atomic.staging(self.path) as staged:
            yield staged
            ours, names = self._ledger(), atomic.files_in(staged)
            for name in (name for name in names if name not in ours):
                path = self.path / name
                if path.exists() and not filecmp.cmp(path, staged / name, shallow=False):
                    raise InputError(f"{path} is not ours to replace. Move it, and run again.")
            if replace_all_but is not None:
                self._clear_results(keep=replace_all_but)
            if not self._ledger() >= set(names):
                self._write_ledger(self._ledger() | set(names))
            atomic.publish(staged, self.path, last=_KEYSTONES)

    def clear(self) -> None:
        """Removes all that we wrote. Checkpoints go first, so a kill leaves nothing to resume."""
        for checkpoint in self.checkpoints() + self.checkpoints(_SUPERSEDED):
            checkpoint.remove()
        self._clear_results()

    def set_aside(self, path: Path) -> Path:
        """Renames a folder that is in the way of a run's coming checkpoints."""
        names = (self.path / f"superseded-{n}-{path.name}" for n in itertools.count(1))
        return path.rename(next(name for name in names if not name.exists()))

    def folders_after(self, step: int) -> list[Path]:
        paths = self._entries(_CHECKPOINT)
        return [path for path in paths if int(path.name.rpartition("-")[2]) > step]

    def rotate(self, limit: int | None, best_step: int | None) -> None:
        """Keeps `limit` checkpoints, but always the newest, to resume from, and the best."""
        checkpoints = self.checkpoints()
        spare = [checkpoint for checkpoint in checkpoints[:-1] if checkpoint.step != best_step]
        for checkpoint in spare[: max(len(checkpoints) - limit, 0)] if limit else ():
            checkpoint.remove()

    def _clear_results(self, keep: Collection[str] = ()) -> None:
        """Removes the files that we wrote outside checkpoints."""
        names = self._ledger() - set(keep)
        present = [name for name in atomic.files_in(self.path) if name in names]
        for name in sorted(present, key=lambda name: name not in _KEYSTONES):
            (self.path / name).unlink()
            for folder in Path(name).parents[:-1]:
                with suppress(OSError):  # it stays unless it is empty
                    (self.path / folder).rmdir()
        if names:
            self._write_ledger(self._ledger() - names)

    def _entries(self, names: re.Pattern[str]) -> list[Path]:
        paths = sorted(self.path.iterdir()) if self.path.is_dir() else []
        return [path for path in paths if names.fullmatch(path.name)]

    def _ledger(self) -> set[str]:
        try:
            return set(json.loads((self.path / _LEDGER).read_bytes())["files"])
        except (OSError, ValueError, KeyError, TypeError):
            return set()

    def _write_ledger(self, names: set[str]) -> None:
        ledger = {"version": _LEDGER_VERSION, "files": sorted(names)}
        atomic.write_text(self.path / _LEDGER, json.dumps(ledger, indent=2))
