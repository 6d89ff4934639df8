"""Everything that a checkpoint holds, and how it is saved and restored."""

import dataclasses
import functools
import json
import random
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback, TrainerState
from transformers.trainer_callback import ExportableState

from llm.checkpoint.checkpoints import Checkpoint, writing_checkpoint
from llm.checkpoint.optimizer_state import (
    load_optimizer_state,
    read_optimizer_state,
    save_optimizer_state,
)
from llm.data.batching.steps import StepSource
from llm.errors import InputError, first_line
from llm.hub.snapshots import pinned_commits
from llm.parallel.data_parallel import DataParallel
from llm.stored import digest
from llm.training.checkpointing.saving import is_intact, read_model, write_model
from llm.training.optim.update_hooks import UpdateHooks
from llm.training.optim.updater import Updater
from llm.training.records.meter import Meter

STATE_FILE = "trainer_state.json"
_RNG_FILE, _HOOKS_FILE = "rng_state.pt", "method.pt"
# The other fields of transformers' TrainerState follow from the arguments, which may have changed.
_RESTORED_FIELDS = (
    *("global_step", "epoch", "num_input_tokens_seen", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)


@dataclasses.dataclass
class TrainState:
    """The state of a run, with the process's random generators. Every rank calls each method."""

    # The model, or this rank's part of it.
    parallel: DataParallel
    tokenizer: Any
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler
    updater: Updater
    hooks: UpdateHooks
    steps: StepSource
    # The step number, the logs so far, and the best score.
    progress: TrainerState
    meter: Meter
    callbacks: Sequence[TrainerCallback]

    def save(self, path: Path, loop_state: dict[str, Any], **manifest: Any) -> None:
        """Writes a checkpoint. `loop_state` goes under `progress` in its manifest."""
        progress, ranks = self.progress, self.parallel.ranks
        if progress.best_global_step == progress.global_step:
            progress.best_model_checkpoint = str(path.absolute())
        progress.stateful_callbacks = {name: c.state() for name, c in self._stateful().items()}
        self.check_same_position()
        rng_states = ranks.gather(_rng_state(self.parallel.runner.device))
        manifest["progress"] = {
            "meter": dataclasses.asdict(self.meter),
            "updater": self.updater.state_dict(),
            "stream": self.steps.state_dict(),
            **loop_state,
        }
        manifest["revisions"] = pinned_commits()
        staging = functools.partial(writing_checkpoint, path, step=progress.global_step, **manifest)
        # If it exists, the run resumed from it, only to finish its evaluation.
        if not ranks.on_rank_zero(lambda: Checkpoint.open(path)):
            with ranks.shared_staging(staging) as staged:
                write_model(self.parallel, self.tokenizer, staged, None)
                save_optimizer_state(self.optimizer, self.parallel, staged)
                if ranks.rank == 0:
                    torch.save(rng_states[:: ranks.parallel_dims.tensor], staged / _RNG_FILE)
                    if hooks_state := self.hooks.state_dict():
                        torch.save(hooks_state, staged / _HOOKS_FILE)
                    progress.save_to_json(staged / STATE_FILE)

    def check_same_position(self) -> None:
        """A stream's position has checksums of its rows, which no rank could compare earlier."""
        if position := self.steps.state_dict():
            checksum = digest(json.dumps(position, sort_keys=True))
            self.parallel.ranks.check_agreement({"the checksum of the rows so far": checksum})

    def restore(self, checkpoint: Checkpoint, warn: Callable[[str], None]) -> None:
        """Loads all but the position in the data, which `launch` restores.

        The schedule is not stored. It is built from the arguments and stepped forward, so that a
        resumed run may change it.
        """
        path, ranks = checkpoint.path, self.parallel.ranks
        try:
            read_model(self.parallel, path)
            optimizer_state = read_optimizer_state(self.optimizer, self.parallel, path)
            rng_states = torch.load(path / _RNG_FILE, "cpu", weights_only=True)
            if self.hooks.state_dict():
                self.hooks.load_state_dict(torch.load(path / _HOOKS_FILE, "cpu", weights_only=True))
            saved = json.loads((path / STATE_FILE).read_bytes())
        except InputError:
            raise
        except Exception as error:  # safetensors, zip and pickle share no base class
            raise InputError(
                f"{path} is damaged: {first_line(error)}. Remove it to resume from an earlier one."
            ) from None

        with warnings.catch_warnings(action="ignore"):  # that no optimizer step came first
            for _ in range(checkpoint.step):
                self.scheduler.step()
        load_optimizer_state(self.optimizer, optimizer_state)
        self.updater.load_state_dict(checkpoint.manifest["progress"]["updater"])
        self.meter.load_state_dict(checkpoint.manifest["progress"]["meter"])
        vars(self.progress).update({name: saved[name] for name in _RESTORED_FIELDS})
        if self.progress.best_model_checkpoint:
            self._locate_best(path.parent, warn)
        for name, callback in self._stateful().items():
            vars(callback).update(saved["stateful_callbacks"].get(name, {}).get("attributes", {}))
        if ranks.rng_rank < len(rng_states):
            _set_rng_state(self.parallel.runner.device, rng_states[ranks.rng_rank])
        if len(rng_states) != ranks.size // ranks.parallel_dims.tensor:
            warn("The number of processes changed on resuming, and so did dropout's noise.")

    def forget_best_checkpoint(self) -> None:
        progress = self.progress
        progress.best_model_checkpoint = progress.best_global_step = progress.best_metric = None

    def _locate_best(self, run_folder: Path, warn: Callable[[str], None]) -> None:
        """The run's folder may have moved, or the checkpoint may have been copied out of it."""
        recorded = Path(self.progress.best_model_checkpoint)
        for path in (run_folder / recorded.name, recorded):
            if is_intact(self.parallel.ranks, path):
                self.progress.best_model_checkpoint = str(path.absolute())
                return
        warn(f"The best checkpoint, {recorded.name}, is gone or damaged. A new best is chosen.")
        self.forget_best_checkpoint()

    def _stateful(self) -> dict[str, Any]:
        return {type(c).__name__: c for c in self.callbacks if isinstance(c, ExportableState)}


def _rng_state(device: torch.device) -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        state[device.type] = getattr(torch, device.type).get_rng_state(device)
    return state


def _set_rng_state(device: torch.device, state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type], device)
