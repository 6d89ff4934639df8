"""An output folder's inventory: the job that owns the folder, and the files that it wrote there."""

import functools
import glob
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llm.stored import RUN_FORMAT, digest, read_json_object, read_versioned

# It is not hidden, so that `cp folder/*` and `rm folder/*` take it along with the files.
NAME, VERSION = "sculler-files.json", 2
VERSION_1_NAME = ".sculler-files.json"

# Loaders recognize a model or an adapter by these files.
MODEL_MARKERS = ("config.json", "adapter_config.json", "latest_checkpointed_iteration.txt")
CHECKPOINT_NAMES = re.compile(r"(superseded-\d+-)?checkpoint-\d+")
MODEL_CARD = "README.md"
# Ollama's. People also write their own, and a result is whole without ours.
MODELFILE = "Modelfile"
REPORT_FILES = frozenset({"report.md", "report.html", "tuning.csv", "export.csv"})
# Owners that are not commands.
SAVE_MODEL, UNKNOWN = "save_model", "unknown"

_RECORD, _SWEEP_STATE, _QAT_FOLDER = "run.json", "sweep_state.json", "training"
_FINAL_RECORDS = {"all_results.json", "trainer_state.json"}


@dataclass(frozen=True)
class Inventory:
    # None if the folder has no owner.
    command: str | None = None
    # A random id that distinguishes two jobs of the same command.
    job: str = ""
    finished: bool = False
    # Relative paths. Checkpoints list their own files.
    files: frozenset[str] = frozenset()
    # Files that were listed, but no longer exist.
    missing: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def holds_model(self) -> bool:
        return any(name in MODEL_MARKERS or name.endswith(".gguf") for name in self.files)

    def to_json(self) -> str:
        owner = {"command": self.command, "job": self.job, "finished": self.finished}
        content = {"version": VERSION, **owner, "files": sorted(self.files)}
        return json.dumps(content, indent=2) + "\n"


def read_inventory(folder: Path) -> Inventory:
    """Reads a folder's inventory. If none of the job's files is left, the folder has no owner."""
    saved = read_versioned(folder / NAME, None, VERSION)
    if isinstance(command := saved.get("command"), str) and command.isidentifier():
        inventory = Inventory(
            command, str(saved.get("job")), bool(saved.get("finished")), _listed(saved)
        )
    else:
        inventory = _infer(folder)
    present = _present(folder, inventory.files)
    inventory = replace(inventory, files=present, missing=inventory.files - present)
    if MODEL_CARD in present and _is_edited(folder / MODEL_CARD):  # it is the user's file now
        inventory = replace(inventory, files=present - {MODEL_CARD})
    is_training = inventory.command == "quant" and (folder / _QAT_FOLDER).is_dir()
    return (
        inventory if inventory.files or is_training or checkpoint_folders(folder) else Inventory()
    )


def with_checksum(card: str) -> str:
    """A model card's text, with a last line that shows later whether the user has edited it."""
    return f"{card}\n<!-- checksum {digest(card)} -->\n"


def _is_edited(card: Path) -> bool:
    text = card.read_text("utf-8", "replace")
    return text != with_checksum(text.rpartition("\n<!-- checksum")[0])


def without_results(paths: Iterable[Path]) -> list[Path]:
    """Drops the paths that a Sculler job wrote. A result is read as data only if it is named."""

    @functools.cache
    def results(folder: Path) -> set[str]:
        files = (name.partition("/")[0] for name in read_inventory(folder).files)
        return {NAME, *files, *(path.name for path in checkpoint_folders(folder))}

    in_checkpoint = functools.cache(is_checkpoint)
    return [p for p in paths if p.name not in results(p.parent) and not in_checkpoint(p.parent)]


def find_matches(pattern: Path) -> list[Path]:
    """Expands a glob. Results of jobs match only if it ends in a plain name, like `*/x.jsonl`."""
    matches = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    return without_results(matches) if glob.escape(pattern.name) != pattern.name else list(matches)


def is_checkpoint(folder: Path) -> bool:
    return read_json_object(folder / "checkpoint.json").get("format") == "sculler-checkpoint"


def checkpoint_folders(folder: Path) -> list[Path]:
    named = (path for path in folder.glob("*checkpoint-*") if CHECKPOINT_NAMES.fullmatch(path.name))
    return sorted(filter(is_checkpoint, named))


def is_inside(name: object) -> bool:
    """A list of files may come from elsewhere, and must not reach out of its folder."""
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts


def _infer(folder: Path) -> Inventory:
    """Infers the owner from the run records, for a version 1 inventory or a missing one."""
    listed = _listed(read_json_object(folder / VERSION_1_NAME))
    files = listed - REPORT_FILES  # a report could join any folder
    checkpoints, record = checkpoint_folders(folder), read_json_object(folder / _RECORD)
    if record.get("format") == RUN_FORMAT and str(record.get("command")).isidentifier():
        status = record.get("status")
        if not listed and status in ("trained", "finished"):  # a result has a checkpoint's names
            names = {file.name for path in checkpoints[-1:] for file in path.iterdir()}
            files = _present(folder, [*names, *_FINAL_RECORDS]) if names else files
        if record["command"] == "quant":
            status = read_json_object(folder / _QAT_FOLDER / _RECORD).get("status", status)
        return Inventory(record["command"], "", status == "finished", files | {_RECORD})
    if read_json_object(folder / _SWEEP_STATE).get("format") == "sculler-sweep":
        return Inventory("sweep", files=listed | {_SWEEP_STATE})
    if checkpoints:
        identity = read_json_object(checkpoints[-1] / "checkpoint.json").get("identity")
        command = "pretrain" if "max_seq_length" in str(identity) else "finetune"
        return Inventory(command, "", files >= _FINAL_RECORDS, files)
    if files:
        return Inventory(UNKNOWN if _RECORD in files else SAVE_MODEL, "", True, files)
    return Inventory("report", files=listed)


def _listed(saved: dict[str, Any]) -> frozenset[str]:
    names = saved.get("files")
    return frozenset(filter(is_inside, names if isinstance(names, list) else ()))


def _present(folder: Path, names: Iterable[str]) -> frozenset[str]:
    return frozenset(name for name in names if (folder / name).is_file())
