"""Decides where a run starts, given the checkpoints in its output folder."""

import operator

from llm.arguments import TrainingArguments
from llm.arguments.paths import resolve_path
from llm.checkpoint.checkpoints import Checkpoint, checkpoints_in, folders_after, set_aside
from llm.errors import InputError
from llm.outputs.inventory import checkpoint_folders
from llm.training.checkpointing.identity import CHANGEABLE_KEYS, DATA_KEYS, Identity, differences
from llm.training.records.output import RunOutput

_START_OVER = "choose another output_dir, or set overwrite_output_dir to start anew"


def branch_of(explicit: str | None, start: Checkpoint | None) -> str | None:
    """The path that `resume_from_checkpoint` named, which all later checkpoints record."""
    if explicit and explicit != "true":
        return str(resolve_path(explicit).resolve())
    return start.manifest["branch"] if start else None


def find_start(
    folder: RunOutput, identity: Identity, explicit: str | None, reads_content: bool = False
) -> Checkpoint | None:
    """The checkpoint to resume from, or None to start from step 0. It changes nothing on disk.

    `explicit` is the value of `resume_from_checkpoint`. Without `reads_content`, only file sizes
    are checked and not checksums, which is quick.
    """
    is_usable = operator.attrgetter("is_intact" if reads_content else "is_complete")
    if folder.overwrite and not explicit:
        return None
    newest = next(filter(is_usable, reversed(checkpoints_in(folder.path))), None)
    earlier = folder.inventory
    # With a result saved and no checkpoint, all that a run could still do is start again.
    is_over = earlier.finished and not folder.is_rerun if newest else folder.holds_result
    finished = is_over and earlier.job != folder.job
    if not explicit:
        if finished:
            further = " To train it further, set resume_from_checkpoint." if newest else ""
            raise InputError(
                f"{folder.path} holds a finished run of `sculler {folder.command}`: "
                f"{_START_OVER}.{further}"
            )
        return newest and _check_identity(newest, identity, explicit=False)

    if explicit == "true":
        if not newest:
            raise InputError(f"resume_from_checkpoint: {folder.path} has no complete checkpoint.")
        return _check_identity(newest, identity, explicit=True)
    # The same command, run again after a stop, must not fall back to where it first began.
    is_rerun = newest and newest.manifest["branch"] == branch_of(explicit, None) and not finished
    if newest and is_rerun and not differences(newest.manifest["identity"], identity):
        return newest
    start = Checkpoint.open(resolve_path(explicit))
    if start is None or not is_usable(start):
        raise InputError(
            f"resume_from_checkpoint = {explicit!r} is {_describe_damage(start)}. Give a whole "
            "checkpoint-N folder. To start from other weights, set model_name_or_path or lora_path."
        )
    if (finished or newest) and not is_inside(start, folder) and not folder.overwrite:
        raise InputError(
            f"{folder.path} already holds a run. Remove resume_from_checkpoint to go on with "
            f"that one, or {_START_OVER}."
        )
    return _check_identity(start, identity, explicit=True)


def check_output_dir(output: RunOutput, args: TrainingArguments) -> Checkpoint | None:
    """A quick check, before any data is read. Returns the checkpoint that the run would resume."""
    if args.autotuner_benchmark:  # it writes nothing
        return None
    output.check(resumes=args.do_train)
    return find_start(output, {}, args.resume_from_checkpoint) if args.do_train else None


def corrected_data(start: Checkpoint, identity: Identity) -> set[str]:
    """The differences from the checkpoint that a later release's data fixes may explain."""
    if not start.has_older_data_rules:
        return set()
    return differences(start.manifest["identity"], identity).keys() & set(DATA_KEYS)


def older_data_error(start: Checkpoint) -> InputError:
    return InputError(
        f"Cannot resume exactly from {start.path}: the training data is not what it was. "
        "An earlier release wrote that checkpoint, and fixes since then change how some rows are "
        "read (see the changelog). To go on from its weights on the data as it is now, set "
        f"resume_from_checkpoint to it. Or {_START_OVER}."
    )


def _check_identity(start: Checkpoint, identity: Identity, explicit: bool) -> Checkpoint:
    changes = differences(start.manifest["identity"], identity)
    if corrected := corrected_data(start, identity):
        changes = {name: text for name, text in changes.items() if name not in corrected}
        if not (explicit or changes):
            raise older_data_error(start)
    if refused := [
        text for name, text in changes.items() if not explicit or name not in CHANGEABLE_KEYS
    ]:
        way_out = (
            "Undo the change"
            if changes.keys() - CHANGEABLE_KEYS
            else "Set resume_from_checkpoint to it"
        )
        more = f"; and {len(refused) - 5} more" if refused[5:] else ""
        raise InputError(
            f"Cannot resume from {start.path}: {'; '.join(refused[:5])}{more}. "
            f"{way_out}, or {_START_OVER}."
        )
    return start


def prepare_output_dir(folder: RunOutput, start: Checkpoint | None) -> None:
    """Moves later checkpoints aside. Only `overwrite_output_dir` removes any."""
    is_resumed = bool(start and is_inside(start, folder))
    if folder.overwrite and not is_resumed:
        for old in filter(None, map(Checkpoint.open, checkpoint_folders(folder.path))):
            old.remove()
    for path in folders_after(folder.path, start.step if start else 0):
        if checkpoint := Checkpoint.open(path):
            set_aside(path, "later" if checkpoint.is_intact else _describe_damage(checkpoint))
        elif any(path.glob("*.safetensors")):
            set_aside(path, "incomplete")
    folder.begin_training(is_resumed)


def _describe_damage(checkpoint: Checkpoint | None) -> str:
    if checkpoint is None:
        return "not a checkpoint that Sculler wrote, or its checkpoint.json is damaged"
    return "damaged" if checkpoint.is_complete else "incomplete"


def is_inside(checkpoint: Checkpoint, folder: RunOutput) -> bool:
    return checkpoint.path.resolve().parent == folder.path.resolve()
