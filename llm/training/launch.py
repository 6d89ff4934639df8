"""One call of `train`: locks the output folder, finds a checkpoint, and records the outcome."""

import functools
import json
from contextlib import nullcontext, suppress
from os import PathLike
from typing import TYPE_CHECKING

from llm.checkpoint.checkpoints import Checkpoint
from llm.data import Examples
from llm.data.batching.steps import EpochSteps, StepSource, StreamSteps
from llm.data.duplicates import CHAINED_TO_HELD_OUT
from llm.data.stream import Stream
from llm.errors import InputError, ScullerError, StoppedError
from llm.parallel.plan import ParallelPlan
from llm.training import live_weights
from llm.training.agreement import check_same_checkpoint
from llm.training.checkpointing import resuming
from llm.training.checkpointing.identity import Identity, model_identity, run_identity
from llm.training.loop import TrainingLoop
from llm.training.memory.check import MemoryCheck
from llm.training.memory.token_budget import tree_room
from llm.training.records.run_record import write_records

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer


def launch(trainer: "SFTTrainer", resume: str | PathLike[str] | bool | None) -> None:
    args, ranks = trainer.settings, trainer.ranks
    explicit = args.resume_from_checkpoint
    if resume:
        explicit = "true" if resume is True else str(resume)
    identity, writes = _identity(trainer), not args.autotuner_benchmark
    last_run = live_weights.last_run_of(trainer.model)
    is_same_folder = last_run and last_run.folder == trainer.output.path.resolve()
    uses_reference = trainer.criterion.objective.uses_reference
    # A checkpoint is compared with the weights that training began from, not with those in memory.
    resumed = identity
    if last_run and is_same_folder:
        resumed = identity | last_run.starting_weights
    elif last_run and not explicit:  # any checkpoint is refused below, with the better reason
        resumed = {k: v for k, v in identity.items() if k not in last_run.starting_weights}
    # The same run goes on, as when a notebook's cell runs again. Every rank must agree on that.
    goes_on = False
    if (
        last_run
        and not trainer.output.overwrite
        and all(ranks.gather(last_run.is_current(trainer)))
    ):
        goes_on = True
        may_adopt = not (explicit or uses_reference)
        if may_adopt and live_weights.adopt_finished_run(trainer, last_run, resumed):
            return

    def find_start() -> Checkpoint | None:
        start = resuming.find_start(trainer.output, resumed, explicit, reads_content=True)
        if start and last_run and not explicit and not (goes_on and start.step == last_run.step):
            raise live_weights.rollback_error(start)
        if start and last_run and uses_reference and not trainer.reference.has_trained:
            raise InputError(
                f"Resuming from {start.path} needs the weights that the run began with, as its "
                "reference, but the model in memory has been trained. Load the model again."
            )
        if start and resume is False:
            raise InputError(
                f"{start.path} exists already. Set overwrite_output_dir to start over."
            )
        return start

    claim = ranks.claim_output(trainer.output, resumes=True) if writes else nullcontext()
    with claim, trainer.stop.listening():
        start = ranks.on_rank_zero(find_start) if writes else None
        if writes:
            ranks.check_shared_folder(trainer.output.path)
        ranks.check_agreement(trainer.post_training.identity | trainer.extra_identity())
        if start:
            check_same_checkpoint(ranks, start, resuming.is_inside(start, trainer.output))
        steps = trainer.post_training.steps(trainer.get_train_dataloader())
        room = 0
        # Several ranks might disagree about this check. The command has already run it for them.
        if args.processes == 1 and isinstance(trainer.train_dataset, Examples | Stream):
            plan, runner = ParallelPlan(trainer.model, args), trainer.runner
            check = MemoryCheck(plan, runner, trainer.args.device, is_loaded=True)
            check(trainer.train_dataset)
            if isinstance(steps, StreamSteps):
                steps.checks.append(check)
            has_trees = isinstance(steps, EpochSteps) and steps.items.has_trees
            # The user's own loss may be a mean over the micro-batch.
            if (has_trees or isinstance(steps, StreamSteps)) and not trainer.overridden_method():
                progress = start.manifest["progress"] if start else {}
                room = tree_room(check, progress.get("tree_room"))
        if isinstance(steps, EpochSteps | StreamSteps):
            steps.set_tree_room(room)
        loop = TrainingLoop(trainer, steps, start)
        if start and _seek(steps, start, identity, bool(explicit)):
            trainer.note(
                f"An earlier release wrote {start.path}, and read the data differently. The run "
                "goes on from its weights on the corrected data."
            )
            loop.train_state.forget_best_checkpoint()  # earlier scores may be of other rows
        if start and start.has_older_data_rules and isinstance(steps, StreamSteps):
            steps.checks.append(functools.partial(_note_newly_skipped, trainer))
        if start:
            identity = resumed
        elif last_run:
            trainer.note(
                f"The model starts from weights that an earlier run in this process trained, in "
                f"{last_run.folder}. To start from the saved model, load it again."
            )
        # Nothing on disk changes until here, when the run is known to be able to start.
        if writes:
            ranks.on_rank_zero(lambda: resuming.prepare_output_dir(trainer.output, start))
        trainer.identity, trainer.branch = identity, resuming.branch_of(explicit, start)
        trainer.resumed_from = str(start.path) if start else None
        write_records(trainer, "running")
        trainer.is_in_train = True
        has_finished = False
        try:
            loop.run(explicit is not None)
            loop.train_state.check_same_position()
            has_finished = True
        except BaseException as error:
            trainer.results = trainer.meter.results()
            stopped = isinstance(error, StoppedError | KeyboardInterrupt)
            with suppress(ScullerError):  # the first error is the one to show
                write_records(trainer, "interrupted" if stopped else "failed")
            raise
        finally:
            trainer.is_in_train = False
            live_weights.remember_run(trainer, has_finished)
        write_records(trainer, "trained")


def _seek(steps: StepSource, start: Checkpoint, identity: Identity, is_explicit: bool) -> bool:
    """Restores the position in the data. Returns whether this release reads it differently."""
    try:
        steps.load_state_dict(start.manifest["progress"]["stream"])
    except InputError:
        if not start.has_older_data_rules:
            raise
        if not is_explicit:
            raise resuming.older_data_error(start) from None
        steps.load_state_dict(None)  # the old position means nothing in the new stream
        return True
    return bool(resuming.corrected_data(start, identity))


def _note_newly_skipped(trainer: "SFTTrainer", window: Examples) -> None:
    """A stream's position tells only of its current window, but a later one may differ."""
    if CHAINED_TO_HELD_OUT in window.account.dropped:
        trainer.note(
            "The earlier release that began this run trained on rows that continue dev or test "
            "rows. They are now skipped, so the steps differ from here on."
        )


def _identity(trainer: "SFTTrainer") -> Identity:
    identity = run_identity(trainer.settings, trainer.train_dataset, trainer.eval_dataset)
    identity |= model_identity(trainer.parallel, trainer.settings)
    identity |= (
        trainer.token_fix.identity() | trainer.post_training.identity | trainer.extra_identity()
    )
    if given := trainer.optimizer_cls_and_kwargs:
        identity["optim"] = f"{given[0].__name__} {json.dumps(given[1], default=str)}"
    if optimizer := trainer.optimizer:  # the user's own, so the arguments do not describe it
        identity["optim"] = type(optimizer).__name__
        rates = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
        identity["learning_rate"] = [float(rate) for rate in rates]
    return identity
