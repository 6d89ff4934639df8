"""Decides what a run does with what is already in its output folder."""

import logging

from llm.arguments import ModelArgument, TrainingArguments
from llm.arguments.paths import locate
from llm.checkpoint.checkpoints import Checkpoint
from llm.checkpoint.folder import OutputFolder
from llm.errors import InputError
from llm.reporting import record
from llm.training.identity import CHANGEABLE, Identity, differences

logger = logging.getLogger(__name__)

_ANEW = "choose another output_dir, or set overwrite_output_dir to start anew"


def output_folder(args: TrainingArguments) -> OutputFolder:
    if not args.output_dir:
        raise InputError("output_dir is required.")
    return OutputFolder(locate(args.output_dir))


def check_output(args: TrainingArguments, model: ModelArgument | None, trains: bool) -> None:
    """Refuses a folder where the run would replace its own input, or someone else's files."""
    folder = output_folder(args)
    folder.check_writable()
    for name in ("model_name_or_path", "lora_path"):
        source = locate(getattr(model, name, None) or "").resolve()
        inside = source.parent if Checkpoint.open(source) else source
        if getattr(model, name, None) and inside == folder.path.resolve():
            raise InputError(f"output_dir holds this run's {name}. Choose another output_dir.")
    if foreign := folder.foreign_results():
        raise InputError(
            f"{folder.path} holds {', '.join(foreign[:3])}, which Sculler did not write and "
            "never replaces. Choose another output_dir."
        )
    earlier = record.read_record(folder.path)
    if not trains and (folder.checkpoints() or (earlier and earlier["trained"])):
        raise InputError(
            f"{folder.path} holds a training run, whose record this one would replace. "
            "Choose another output_dir."
        )


def find_start(
    args: TrainingArguments, identity: Identity, explicit: str | None
) -> Checkpoint | None:
    """The checkpoint to resume from, or None to start anew. It changes nothing on disk."""
    folder = output_folder(args)
    earlier = record.read_record(folder.path)
    finished = earlier is not None and earlier["trained"] and earlier["status"] == "finished"
    complete = [checkpoint for checkpoint in folder.checkpoints() if checkpoint.is_complete]
    if explicit == "true" and not complete:
        raise InputError(f"resume_from_checkpoint: {folder.path} holds no complete checkpoint.")
    if explicit:
        start = complete[-1] if explicit == "true" else _open(explicit)
        occupied = finished or folder.checkpoints()
        if occupied and not _lies_in(start, folder) and not args.overwrite_output_dir:
            raise InputError(
                f"{folder.path} already holds a run. Remove resume_from_checkpoint to go on with "
                f"that one, or {_ANEW}."
            )
    elif args.overwrite_output_dir:
        return None
    elif finished:
        raise InputError(
            f"{folder.path} holds a finished run. To train further, set resume_from_checkpoint "
            f"and a longer schedule. Otherwise {_ANEW}."
        )
    elif not complete:
        return None
    else:
        start = complete[-1]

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
