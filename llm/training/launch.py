"""One call of `train`: locks the output folder, finds a checkpoint, and records the outcome."""

from contextlib import nullcontext, suppress
from os import PathLike
from typing import TYPE_CHECKING

from llm.checkpoint.checkpoints import Checkpoint
from llm.data import Examples
from llm.data.batching.steps import StepSource, StreamSteps
from llm.data.stream import Stream
from llm.errors import InputError, ScullerError, StoppedError
from llm.parallel.plan import ParallelPlan
from llm.training.checkpointing import resuming
from llm.training.checkpointing.identity import Identity, model_identity, run_identity
from llm.training.loop import TrainingLoop
from llm.training.memory.check import MemoryCheck
from llm.training.records.run_record import write_records

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer


def launch(trainer: "SFTTrainer", resume: str | PathLike[str] | bool | None) -> None:
    args, ranks = trainer.settings, trainer.ranks
    explicit = args.resume_from_checkpoint
    if resume:
        explicit = "true" if resume is True else str(resume)
    identity, writes = _identity(trainer), not args.autotuner_benchmark

    def find_start() -> Checkpoint | None:
        start = resuming.find_start(trainer.output, identity, explicit, reads_content=True)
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
        steps = trainer.get_train_dataloader()
        # Several ranks might disagree about this check. The command has already run it for them.
        if args.processes == 1 and isinstance(trainer.train_dataset, Examples | Stream):
            plan, runner = ParallelPlan(trainer.model, args), trainer.runner
            check = MemoryCheck(plan, runner, trainer.args.device, is_loaded=True)
            check(trainer.train_dataset)
            if isinstance(steps, StreamSteps):
                steps.checks.append(check)
        loop = TrainingLoop(trainer, steps, start)
        if start and _seek(steps, start, identity, bool(explicit)):
            trainer.note(
                f"An earlier release wrote {start.path}, and read the data differently. The run "
                "goes on from its weights on the corrected data."
            )
            loop.train_state.forget_best_checkpoint()  # earlier scores may be of other rows
        # Nothing on disk changes until here, when the run is known to be able to start.
        if writes:
            ranks.on_rank_zero(lambda: resuming.prepare_output_dir(trainer.output, start))
        trainer.identity, trainer.branch = identity, resuming.branch_of(explicit, start)
        trainer.resumed_from = str(start.path) if start else None
        write_records(trainer, "running")
        trainer.is_in_train = True
        try:
            loop.run(explicit is not None)
        except BaseException as error:
            trainer.results = trainer.meter.results()
            stopped = isinstance(error, StoppedError | KeyboardInterrupt)
            with suppress(ScullerError):  # the first error is the one to show
                write_records(trainer, "interrupted" if stopped else "failed")
            raise
        finally:
            trainer.is_in_train = False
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


def _identity(trainer: "SFTTrainer") -> Identity:
    identity = run_identity(trainer.settings, trainer.train_dataset, trainer.eval_dataset)
    identity |= model_identity(trainer.parallel, trainer.settings)
    identity |= trainer.token_fix.identity() | trainer.extra_identity()
    if optimizer := trainer.optimizer:  # the user's own, so the arguments do not describe it
        identity["optim"] = type(optimizer).__name__
        rates = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
        identity["learning_rate"] = [float(rate) for rate in rates]
    return identity
