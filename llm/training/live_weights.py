"""Remembers which run last trained a model in this process, so that no rerun rolls it back.

A run resumes from its newest checkpoint by itself. That suits a freshly loaded model, but in a
notebook the model in memory may be ahead of the checkpoint.
"""

import copy
import json
import logging
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from llm.checkpoint.checkpoints import Checkpoint
from llm.errors import InputError
from llm.modeling.fingerprint import fingerprint
from llm.modeling.structure import unwrap_peft
from llm.training.checkpointing.identity import Identity, differences

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer

logger = logging.getLogger(__name__)

# The keys of a run's identity that describe the weights that it started from.
_STARTING_WEIGHTS = ("model (its weights)", "lora_path")
_OUTCOME = (
    *("state", "results", "meter", "fallbacks", "save_dtype"),
    *("started", "resumed_from", "token_budget"),
)


class LastRun(NamedTuple):
    folder: Path
    # The id under which it owns that folder.
    job: str
    step: int
    identity: Identity
    # Of the trainable weights, as the run left them.
    fingerprint: str
    # If it finished: its trainer's `_OUTCOME` attributes, and the base model's scores.
    outcome: dict[str, Any] | None
    base_scores: Any

    @property
    def starting_weights(self) -> Identity:
        return {key: self.identity[key] for key in _STARTING_WEIGHTS}

    def is_current(self, trainer: "SFTTrainer") -> bool:
        """Whether the trainer's folder and weights are still as this run left them."""
        output = trainer.output
        is_same_folder = output.path.resolve() == self.folder and output.inventory.job == self.job
        return is_same_folder and _fingerprint(trainer.model) == self.fingerprint


_LAST_RUNS: weakref.WeakKeyDictionary[Any, LastRun] = weakref.WeakKeyDictionary()


def last_run_of(model: Any) -> LastRun | None:
    return _LAST_RUNS.get(unwrap_peft(model))


def remember_run(trainer: "SFTTrainer", has_finished: bool) -> None:
    """Keeps no reference to the trainer, whose optimizer must be free to go."""
    if trainer.state.global_step and not trainer.settings.parallel_dims.splits_model:
        outcome = {name: getattr(trainer, name) for name in _OUTCOME}
        _LAST_RUNS[unwrap_peft(trainer.model)] = LastRun(
            trainer.output.path.resolve(),
            trainer.output.job,
            trainer.state.global_step,
            trainer.identity,
            _fingerprint(trainer.model),
            copy.deepcopy(outcome) if has_finished else None,
            trainer.base_comparison.base,
        )


def adopt_finished_run(trainer: "SFTTrainer", run: LastRun, identity: Identity) -> bool:
    """If `run` is this very run and has finished, takes over its results, and returns True."""
    if not run.outcome or differences(json.loads(json.dumps(run.identity)), identity):
        return False
    for name, value in copy.deepcopy(run.outcome).items():
        setattr(trainer, name, value)
    trainer.identity, trainer.base_comparison.base = run.identity, run.base_scores
    trainer.create_optimizer()  # run.json names it
    trainer.output.job = run.job
    trainer.output.continue_training()
    logger.warning(already_finished(run.step))
    return True


def already_finished(step: int) -> str:
    return (
        f"This run has already finished, at step {step}, so the weights stay as they are. To train "
        "them further, choose another output_dir."
    )


def rollback_error(start: Checkpoint) -> InputError:
    return InputError(
        f"Resuming from {start.path} would replace the weights in memory, which have been trained "
        "since. To train those further, choose another output_dir or set overwrite_output_dir. To "
        "go back to the checkpoint, load the model again, or pass resume_from_checkpoint=True."
    )


def _fingerprint(model: Any) -> str:
    return fingerprint(weight for weight in model.parameters() if weight.requires_grad)
