"""Keeps an export that failed its perplexity check in a subfolder, until the user accepts it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from llm.arguments.hub import UPLOAD_FIELDS
from llm.errors import InputError, ScullerError
from llm.outputs import Output, inventory
from llm.outputs.inputs import data_paths, model_paths
from llm.reporting import record
from llm.stored import digest

FOLDER, REJECTED_STATUS = "rejected-export", "rejected"

# These may change between the run that was rejected and the one that accepts it.
_FREE_KEYS = {
    *("max_perplexity_ratio", "output_dir", "disable_tqdm", "hub_token", "aistudio_token"),
    "upload_system_prompt",
    *(key for switch, keys in UPLOAD_FIELDS.items() for key in (switch, *keys)),
}


class RejectedError(ScullerError):
    """The export is far worse than its source."""


class RejectedExport:
    """The subfolder has its own inventory, so an earlier export in `output` is left unchanged."""

    def __init__(self, output: Output) -> None:
        self.output, self.folder = output, Output("quant", path=output.path / FOLDER)
        self.path, self.folder.overwrite = self.folder.path, True
        self.folder.settings = output.settings  # so that it never replaces this run's input
        self.signature = digest(json.dumps([*self._origin()], default=str), 64)

    def check(self) -> None:
        """Refuses, before any work, a subfolder of that name that holds something else."""
        if self.path.exists():
            self.folder.check()
            if self.folder.inventory.command and not self._record():
                raise InputError(f"{self.path} holds another export. Move it, and run again.")

    def keep(self, staged: Path) -> None:
        with self.folder.writing(finished=False) as kept:
            for path in list(staged.iterdir()):
                shutil.move(path, kept)

    def record_of_same_run(self) -> dict[str, Any] | None:
        """The rejected export's record, if it is complete and this run would make the same one."""
        saved = self._record()
        is_same = saved and saved["quantization"]["check"]["signature"] == self.signature
        return saved if is_same and not self.folder.inventory.missing else None

    def link_into(self, staged: Path) -> None:
        """Links or copies the files, so that a run that is killed meanwhile loses nothing."""
        for name in self.folder.inventory.files - {record.NAME, inventory.MODEL_CARD}:
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                (staged / name).hardlink_to(self.path / name)
            except OSError:  # not every file system has links
                shutil.copyfile(self.path / name, staged / name)

    def discard(self) -> None:
        if not self._record():
            return
        with self.folder.writing(remove=self.folder.inventory.files):
            pass
        (self.path / inventory.NAME).unlink(missing_ok=True)
        with suppress(OSError):  # it stays unless it is empty
            self.path.rmdir()

    def _record(self) -> dict[str, Any] | None:
        saved = record.read_record(self.path)
        return saved if saved and saved["status"] == REJECTED_STATUS else None

    def _origin(self) -> Iterator[object]:
        """The arguments, and the size and time of each local file that they name."""
        settings = self.output.settings
        yield {key: value for key, value in settings.items() if key not in _FREE_KEYS}
        for _, path in (*model_paths(settings), *data_paths(settings)):
            with suppress(OSError):  # a hub's name need not be a valid path
                for file in filter(Path.is_file, [path, *sorted(path.glob("*"))]):
                    yield file.name, file.stat().st_size, file.stat().st_mtime_ns
