"""A job's output folder: the rules for taking it, and the one way to write in it."""

import filecmp
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from llm import atomic
from llm.arguments.base import Arguments
from llm.arguments.paths import resolve_path
from llm.errors import InputError
from llm.outputs import commit, inventory, lock
from llm.outputs.inputs import data_paths, model_paths
from llm.outputs.inventory import MODELFILE, Inventory
from llm.stored import digest, read_json_object

logger = logging.getLogger(__name__)

# A folder in which another tool has such files is refused at once, not after the work.
_MODEL = (
    r"(adapter_|generation_|tokenizer_|quantize_)?config\.json"
    r"|tokenizer\.(json|model)|chat_template\.jinja"
    r"|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(run|all_results|trainer_state|weight_scales|act_scales)\.json|model-\w+\.gguf"
    r"|latest_checkpointed_iteration\.txt"
)
_SCORES = r"report\.txt|predictions\.jsonl"
_REPORT = "|".join(map(re.escape, inventory.REPORT_FILES))
_NAMES_BY_COMMAND = {
    "eval": f"{_MODEL}|{_SCORES}",
    "report": _REPORT,
    "sweep": rf"{_REPORT}|sweep_state\.json",
}
_NAMES_BY_KEY = {
    "eval_tasks": _SCORES,
    "save_generation_output": r"generated_output\.json",
    "metrics": r"(dev|test|base)_predictions\.jsonl",
    "do_predict": r"rewards\.jsonl",
    "val_size": r"validation_rows\.jsonl",
    "plot_loss": r"training_\w+\.png",
}
_OWNERS = {
    inventory.SAVE_MODEL: "`SFTTrainer.save_model`",
    "upload": "an upload",
    inventory.UNKNOWN: "a job whose run.json is damaged",
}


class Output:
    """A job claims its output before it starts work, and then changes it only through `writing`.

    `groups` are the job's arguments. They name the folder, the inputs and the overwrite flag.
    """

    key, overwrite_key = "output_dir", "overwrite_output_dir"

    def __init__(self, command: str, *groups: Arguments | None, path: Path | None = None) -> None:
        self.command, self.job = command, uuid.uuid4().hex
        self.settings = {k: v for group in groups if group for k, v in group.to_dict().items()}
        # The keys that the user set, which `run.json` needs for the run to be repeated.
        self.given = sorted({k for g in groups if g for k in g.to_dict() if g.was_given(k)})
        self.overwrite = bool(self.settings.pop(self.overwrite_key, False))
        if not (path or self.settings.get(self.key)):
            raise InputError(f"{self.key} is required.")
        self.path = self.folder = path or resolve_path(self.settings[self.key])
        # Whether the same command was killed just as it put its result in place.
        self.is_rerun = False
        self._signature = digest(json.dumps([command, self.settings], default=str), 64)
        self.is_locked = False
        self._checked: Inventory | None = None

    @property
    def inventory(self) -> Inventory:
        return inventory.read_inventory(self.folder)

    def hidden(self, name: str) -> Path:
        """The path of a hidden working file or folder, which is not part of the result."""
        return self.folder / f".sculler-{name}"

    def check(self, resumes: bool = False) -> None:
        """Refuses an output that this job may not write. It changes nothing on disk.

        With `resumes`, an unfinished run of the same command is allowed. The caller must then
        check that the run has the same settings.
        """
        self.check_writable()
        self._checked = earlier = self.inventory
        if earlier.job == self.job:
            return
        if earlier.command:
            self.check_inputs(self._inputs(earlier))
        if earlier.command not in (None, self.command):
            raise InputError(
                f"{self.path} belongs to {_owner(earlier.command)}, and {_owner(self.command)} "
                f"never replaces that. Choose another {self.key}."
            )
        if inventory.is_checkpoint(self.folder):
            raise InputError(f"{self.folder} is a run's checkpoint. Choose another {self.key}.")
        if foreign := self._foreign(earlier):
            raise InputError(
                f"{self.folder} holds {', '.join(foreign[:3])}, which Sculler did not write and "
                f"never replaces. Choose another {self.key}."
            )
        if earlier.command:
            self._check_earlier(earlier, resumes)

    def check_inputs(self, inputs: Iterable[tuple[str, Path]]) -> None:
        """Refuses to replace any of these paths. Each comes with the key that names it."""
        names = {name.partition("/")[0] for name in self.inventory.files}
        ours = {_real(path) for path in (*map(self.folder.joinpath, names), *self._checkpoints())}
        for key, path in inputs:
            if not ours.isdisjoint([_real(path), *_real(path).parents]):
                raise InputError(f"{self.path} holds this run's {key}. Choose another {self.key}.")

    def check_writable(self) -> None:
        folder = self.folder.absolute()
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"{self.key}: {nearest} is not a folder that you can write to.")

    @contextmanager
    def claimed(self, resumes: bool = False) -> Iterator[None]:
        """Locks the output, and checks it. Inside this job's own claim, it does nothing."""
        is_nested = self.is_locked
        with self.locked():
            if not is_nested:
                self.check(resumes)
                self._check_file_system()
            yield

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other jobs out, and first finishes or clears away what a killed one left."""
        with ExitStack() as stack:
            if not self.is_locked:
                self.check_writable()
                files = self.hidden("lock"), self.hidden("holder")
                try:
                    stack.enter_context(lock.exclusive(*files, _owner(self.command)))
                except lock.BusyError as holder:
                    raise InputError(
                        f"{self.path} is in use by {holder}. Stop that job, or choose another "
                        f"{self.key}."
                    ) from None
                self.is_locked = True
                stack.callback(setattr, self, "is_locked", False)
                self._recover()
            yield

    def begin(self, remove: Collection[str] = ()) -> None:
        """Marks the folder as this job's, unfinished. The files in it stay, and become its own."""
        with self.writing(finished=False, remove=remove, keeps_earlier=True):
            pass

    def finish(self) -> None:
        """Marks the result as complete."""
        with self.writing(finished=True):
            pass

    @contextmanager
    def writing(
        self,
        finished: bool | None = None,
        remove: Collection[str] = (),
        keeps_earlier: bool = False,
    ) -> Iterator[Path]:
        """Yields a staging folder. On exit its files are added and `remove` deleted, atomically.

        An earlier job's files are deleted too, unless `keeps_earlier` makes them this job's.
        `finished` changes whether the result counts as complete.
        """
        with self.claimed(), atomic.explaining_write_errors(self.folder):
            self.finish_commits()  # Ctrl-C may have cut one short
            stage = self.hidden(f"partial-{uuid.uuid4().hex[:8]}")
            try:
                (staged := stage / commit.NEW).mkdir(parents=True)
                yield staged
                atomic.follow_umask(staged)
                earlier, names = self.inventory, set(atomic.files_in(staged))
                if earlier.job != self.job and earlier != self._checked:
                    self.check()  # a file of the same name may have come under another lock
                if MODELFILE in names - earlier.files and (self.folder / MODELFILE).exists():
                    logger.warning(f"{self.folder / MODELFILE} is yours, so it stays as it is.")
                    (staged / MODELFILE).unlink()
                    names.remove(MODELFILE)
                for name in names - earlier.files:
                    self._check_free(self.folder / name, staged / name)
                is_own = earlier.job == self.job
                kept = earlier.files - set(remove) if is_own or keeps_earlier else frozenset()
                finished = is_own and earlier.finished if finished is None else finished
                gone = {*remove, *earlier.files} - kept
                if (new := Inventory(self.command, self.job, finished, kept | names)) != earlier:
                    gone |= self._stage_inventory(new, staged)
                gone = {name for name in gone if os.path.lexists(self.folder / name)}
                commit.commit(stage, gone, self._signature)
            finally:
                if not commit.is_committed(stage):
                    shutil.rmtree(stage, ignore_errors=True)

    def _check_file_system(self) -> None:
        """Tries what every save needs. Links, locks and renaming folders all have fallbacks."""
        probe = self.hidden(f"partial-{uuid.uuid4().hex[:8]}")
        with atomic.explaining_write_errors(self.folder):
            try:
                probe.mkdir()
                for name in ("new", "old"):
                    (probe / name).write_text(name)
                try:
                    atomic.flush(probe / "new")
                    (probe / "new").replace(probe / "old")
                except OSError as error:
                    raise InputError(
                        f"{self.key}: the file system of {self.folder} cannot replace a file by "
                        f"renaming another ({error.strerror}), which saving needs. Choose a "
                        "folder on a disk, and copy the result from there."
                    ) from None
            finally:
                shutil.rmtree(probe, ignore_errors=True)

    def _check_earlier(self, earlier: Inventory, resumes: bool) -> None:
        if not (self.overwrite or self.is_rerun or (resumes and not earlier.finished)):
            state = "a finished" if earlier.finished else "an unfinished"
            raise InputError(
                f"{self.path} holds {state} run of {_owner(self.command)}. Choose another "
                f"{self.key}, or set {self.overwrite_key} to replace it."
            )

    def _inputs(self, earlier: Inventory) -> Iterator[tuple[str, Path]]:
        for key, path in model_paths(self.settings):
            yield key, path
            if earlier.holds_model:
                yield from ((key, file) for file in path.glob("*"))
        yield from data_paths(self.settings)

    def _checkpoints(self) -> list[Path]:
        return inventory.checkpoint_folders(self.folder)

    def _foreign(self, earlier: Inventory) -> list[str]:
        """Other tools' files under the names that this job's result may have."""
        patterns = [_NAMES_BY_COMMAND.get(self.command, _MODEL)]
        patterns += [names for key, names in _NAMES_BY_KEY.items() if self.settings.get(key)]
        if _MODEL in patterns[0] and not earlier.command:
            patterns.append(r"checkpoint-\d+/(adapter_)?config\.json")
        paths = (*self.folder.glob("*"), *self.folder.glob("checkpoint-*/*config.json"))
        names = {path.relative_to(self.folder).as_posix() for path in paths if path.exists()}
        return sorted(n for n in names - earlier.files if re.fullmatch("|".join(patterns), n))

    def _check_free(self, path: Path, new: Path) -> None:
        """A script may have saved the same tokenizer there already."""
        if os.path.lexists(path) and not (path.is_file() and _is_same_content(path, new)):
            raise InputError(f"{path} was not written by this job. Move it, and run again.")

    def _stage_inventory(self, new: Inventory, staged: Path) -> set[str]:
        """Writes the new inventory, and returns the names of the files that it makes obsolete."""
        (staged / inventory.NAME).write_text(new.to_json(), "utf-8")
        return {inventory.VERSION_1_NAME}

    def _stages(self) -> list[Path]:
        return sorted(self.folder.glob(f"{self.hidden('partial-').name}*"))

    def finish_commits(self) -> list[str]:
        """Completes any change that was cut short, and returns the signatures of their jobs."""
        return [commit.finish(stage) for stage in self._stages() if commit.is_committed(stage)]

    def _recover(self) -> None:
        with atomic.explaining_write_errors(self.folder):
            self.is_rerun = self._signature in self.finish_commits()
        for stage in self._stages():
            shutil.rmtree(stage, ignore_errors=True)


def _owner(command: str | None) -> str:
    return _OWNERS.get(command or "", f"`sculler {command}`")


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises on a loop of links


def _is_same_content(old: Path, new: Path) -> bool:
    """Our configs have the same settings as transformers', and some spellings for older readers."""
    if old.name not in ("config.json", "tokenizer_config.json"):
        return filecmp.cmp(old, new, shallow=False)
    theirs, ours = read_json_object(old), read_json_object(new)
    renamed = {"tokenizer_class", "extra_special_tokens"}
    return bool(theirs) and all(ours.get(key) == theirs[key] for key in theirs.keys() - renamed)
