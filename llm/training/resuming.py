"""Decides what a run does with what is already in its output folder."""

import itertools
import logging
from collections.abc import Iterable

from llm.arguments import TrainingArguments
from llm.arguments.base import Arguments
from llm.arguments.convert import ConvertArgument
from llm.arguments.merge import MergeArgument
from llm.arguments.paths import SOURCES, locate
from llm.checkpoint.checkpoints import Checkpoint
from llm.checkpoint.folder import OutputFolder
from llm.errors import InputError
from llm.reporting import record
from llm.training.identity import CHANGEABLE, Identity, differences

logger = logging.getLogger(__name__)

_INPUTS = (*SOURCES, "chat_template")
_ANEW = "choose another output_dir, or set overwrite_output_dir to start anew"


def output_folder(args: TrainingArguments | MergeArgument | ConvertArgument) -> OutputFolder:
    if not args.output_dir:
        raise InputError("output_dir is required.")
    return OutputFolder(locate(args.output_dir))


def check_output(
    folder: OutputFolder, inputs: Iterable[Arguments | None], replaces_run: bool
) -> None:
    """Refuses a folder where writing would replace the run's own input, or someone else's work."""
    folder.check_writable()
    for group, name in itertools.product(inputs, _INPUTS):
        if (path := getattr(group, name, None)) and folder.owns(locate(path)):
            raise InputError(f"{folder.path} holds this run's {name}. Choose another output_dir.")
    if foreign := folder.foreign_results():
        raise InputError(
            f"{folder.path} holds {', '.join(foreign[:3])}, which Sculler did not write and "
            "never replaces. Choose another output_dir."
        )
    earlier = record.read_record(folder.path)
    if not replaces_run and (folder.checkpoints() or (earlier and earlier["trained"])):
        raise InputError(
            f"{folder.path} holds a training run, whose results this would replace. "
            "Choose another output_dir."
        )


def check_free(folder: OutputFolder, inputs: Iterable[Arguments], overwrites: bool) -> None:
    """The same, for a command that makes one model out of another."""
    check_output(folder, inputs, replaces_run=False)
    if folder.holds_model() and not overwrites:
        raise InputError(
            f"{folder.path} holds a model. Choose another output_dir, or set overwrite_output_dir."
        )


def branch_of(explicit: str | None, start: Checkpoint | None) -> str | None:
    """The checkpoint that a run was told to start from. Its own checkpoints all name it."""
    if explicit and explicit != "true":
        return str(locate(explicit).resolve())
    return start.manifest["branch"] if start else None


def find_start(
    args: TrainingArguments, identity: Identity, explicit: str | None
) -> Checkpoint | None:
    """The checkpoint to resume from, or None to start anew. It changes nothing on disk."""
    folder = output_folder(args)
    newest = next((c for c in reversed(folder.checkpoints()) if c.is_complete), None)
    earlier = record.read_record(folder.path)
    status = earlier["status"] if earlier and earlier["trained"] else None
    # With its model saved and no checkpoint, all that a run could still do is start again.
    finished = status == "finished" or (status == "trained" and folder.holds_model() and not newest)
    if not explicit:
        if args.overwrite_output_dir or not (newest or finished):
            return None
        if finished or not newest:
            further = " To train it further, set resume_from_checkpoint." if newest else ""
            raise InputError(f"{folder.path} holds a finished run: {_ANEW}.{further}")
        return _checked(newest, identity, explicit=False)

    if explicit == "true":
        if not newest:
            raise InputError(f"resume_from_checkpoint: {folder.path} has no complete checkpoint.")
        return _checked(newest, identity, explicit=True)
    # The same command, run again after a stop, must not fall back to where it first began.
    is_rerun = newest and newest.manifest["branch"] == branch_of(explicit, None) and not finished
    if newest and is_rerun and not differences(newest.manifest["identity"], identity):
        return newest
    start = _open(explicit)
    if (finished or newest) and not _lies_in(start, folder) and not args.overwrite_output_dir:
        raise InputError(
            f"{folder.path} already holds a run. Remove resume_from_checkpoint to go on with "
            f"that one, or {_ANEW}."
        )
    return _checked(start, identity, explicit=True)


def _checked(start: Checkpoint, identity: Identity, explicit: bool) -> Checkpoint:
    changes = differences(start.manifest["identity"], identity)
    if refused := [
        text for name, text in changes.items() if not explicit or name not in CHANGEABLE
    ]:
        way_out = "Undo that" if changes.keys() - CHANGEABLE else "Set resume_from_checkpoint to it"
        more = f"; and {len(refused) - 5} more" if refused[5:] else ""
        raise InputError(
            f"Cannot resume from {start.path}: {'; '.join(refused[:5])}{more}. "
            f"{way_out}, or {_ANEW}."
        )
    return start


def make_room(args: TrainingArguments, start: Checkpoint | None) -> None:
    """Clears the way for the run's checkpoints. Only `overwrite_output_dir` removes any."""
    folder = output_folder(args)
    if args.overwrite_output_dir and not (start and _lies_in(start, folder)):
        folder.clear()
    for path in folder.folders_after(start.step if start else 0):
        checkpoint = Checkpoint.open(path)
        if checkpoint or any(path.glob("*.safetensors")):
            state = "later" if checkpoint and checkpoint.is_complete else "incomplete"
            logger.warning(f"The {state} {path.name} is set aside as {folder.set_aside(path)}.")


def _open(name: str) -> Checkpoint:
    checkpoint = Checkpoint.open(locate(name))
    if checkpoint is None or not checkpoint.is_complete:
        state = "is incomplete" if checkpoint else "is no checkpoint that Sculler wrote"
        raise InputError(
            f"resume_from_checkpoint = {name!r} {state}. Give a whole checkpoint-N folder. To "
            "start from other weights, set model_name_or_path or lora_path."
        )
    return checkpoint


def _lies_in(checkpoint: Checkpoint, folder: OutputFolder) -> bool:
    return checkpoint.path.resolve().parent == folder.path.resolve()
