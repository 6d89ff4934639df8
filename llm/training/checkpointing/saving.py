"""Writes a trainer's whole state as a checkpoint, and restores it."""

import dataclasses
import functools
import json
import math
import random
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from transformers.trainer_callback import ExportableState

from llm.arguments import DataArgument
from llm.checkpoint.checkpoints import Checkpoint, rotate_checkpoints, writing_checkpoint
from llm.checkpoint.optimizer_state import (
    load_optimizer_state,
    read_optimizer_state,
    save_optimizer_state,
)
from llm.checkpoint.sharded_weights import load_sharded_weights, save_sharded_weights
from llm.checkpoint.weights import load_weights, save_tokenizer_and_generation_config, save_weights
from llm.data.chat.templates import stop_tokens
from llm.data.examples import Example
from llm.data.stream import Stream
from llm.errors import DivergedError, InputError, first_line
from llm.evaluation.heldout_loss import score_batches
from llm.modeling.loading.saved_adapter import sample_frozen_weights
from llm.parallel.weight_shard import local_tensor
from llm.training.optim.updater import DIVERGED_ADVICE
from llm.training.records.meter import Meter

STATE_FILE = "trainer_state.json"
_RANDOM, _METHOD = "rng_state.pt", "method.pt"
_CARRIED = (
    *("global_step", "epoch", "num_input_tokens_seen", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_PROBE_TOKENS = 16


def write_model(trainer: Any, folder: Path, dtype: torch.dtype | None) -> None:
    """Every rank calls it."""
    if trainer.ranks.parallel_dims.splits_model:
        save_sharded_weights(trainer.share, folder, dtype)
    elif trainer.ranks.rank == 0:
        save_weights(trainer.model, folder, dtype)
    if trainer.ranks.rank == 0 and isinstance(trainer.model, PeftModel):
        origin = trainer.origin
        origin.changes.write(folder)
        is_ours = origin.args and origin.args.has_adapter
        base = origin.base if is_ours else sample_frozen_weights(trainer.whole, bool(origin.scheme))
        base.write(folder)
    if trainer.ranks.rank == 0 and (tokenizer := trainer.processing_class) is not None:
        save_tokenizer_and_generation_config(
            trainer.model.generation_config, tokenizer, stop_tokens(tokenizer), folder
        )


def read_model(trainer: Any, folder: Path) -> None:
    if not _is_intact(trainer, folder):
        raise InputError(f"{folder} is damaged. Run the same command again to go on without it.")
    if trainer.ranks.parallel_dims.splits_model:
        load_sharded_weights(trainer.share, folder)
    else:
        load_weights(trainer.model, folder)


def check_finite(trainer: Any) -> None:
    """Refuses to go on with weights that are not finite, or so large that the loss is not."""
    # No later step has tried the last update, so a few tokens try it here.
    tokens = np.arange(_PROBE_TOKENS, dtype=np.int32)
    if (train := trainer.train_dataset) is not None:
        tokens = (
            (train.head if isinstance(train, Stream) else train).example(0).tokens[:_PROBE_TOKENS]
        )
    probe = Example(tokens, np.arange(len(tokens)) > 0)
    batches = trainer.runner.collator(DataArgument(), training=False)([[[probe]]]).batches
    loss = score_batches(trainer.share, batches).loss
    weights = [part for part in map(local_tensor, trainer.updater.weights) if part.numel()]
    largest = torch.nn.utils.get_total_norm(weights, math.inf).item()
    if not all(map(math.isfinite, [loss, *trainer.ranks.gather(largest)])):
        step = trainer.state.global_step
        raise DivergedError(
            f"After step {step}, the model's output is not finite. {DIVERGED_ADVICE}"
        )


def save_checkpoint(trainer: Any, stream: dict[str, Any] | None) -> Path:
    check_finite(trainer)
    state, control, ranks = trainer.state, trainer.control, trainer.ranks
    path = trainer.output.path / f"checkpoint-{state.global_step}"
    if state.best_global_step == state.global_step:
        state.best_model_checkpoint = str(path.absolute())
    state.stateful_callbacks = {name: c.state() for name, c in _stateful(trainer).items()}
    generators = ranks.gather(_random_state(trainer.args.device))[:: ranks.parallel_dims.tensor]
    progress = {
        "meter": dataclasses.asdict(trainer.meter),
        "updater": trainer.updater.state_dict(),
        "stream": stream,
        "micro_batch_tokens": trainer.token_budget,
        "owes_evaluation": control.should_evaluate,
        "stopped_early": control.should_training_stop and state.global_step < state.max_steps,
    }

    manifest = {"identity": trainer.identity, "branch": trainer.branch, "progress": progress}
    staging = functools.partial(writing_checkpoint, path, step=state.global_step, **manifest)
    # If it exists, it is the one that we resumed from, only to finish its evaluation.
    if not ranks.on_rank_zero(lambda: Checkpoint.open(path)):
        with ranks.shared_staging(staging) as staged:
            write_model(trainer, staged, None)
            save_optimizer_state(trainer.optimizer, trainer.share, staged)
            if ranks.rank == 0:
                torch.save(generators, staged / _RANDOM)
                if method := trainer.rule.state_dict():
                    torch.save(method, staged / _METHOD)
                state.save_to_json(staged / STATE_FILE)
    limit = trainer.settings.save_total_limit
    ranks.on_rank_zero(lambda: rotate_checkpoints(path.parent, limit, state.best_global_step))
    return path


def restore_checkpoint(trainer: Any, checkpoint: Checkpoint) -> None:
    """Restores all but the schedule, which is built from the arguments and wound forward."""
    path, progress = checkpoint.path, checkpoint.manifest["progress"]
    try:
        read_model(trainer, path)
        moments = read_optimizer_state(trainer.optimizer, trainer.share, path)
        generators = torch.load(path / _RANDOM, "cpu", weights_only=True)
        if trainer.rule.state_dict():
            trainer.rule.load_state_dict(torch.load(path / _METHOD, "cpu", weights_only=True))
        saved = json.loads((path / STATE_FILE).read_bytes())
    except InputError:
        raise
    except Exception as error:  # safetensors, zip and pickle share no base class
        raise InputError(
            f"{path} is damaged: {first_line(error)}. Remove it to resume from an earlier one."
        ) from None

    with warnings.catch_warnings(action="ignore"):  # that no optimizer step came first
        for _ in range(checkpoint.step):
            trainer.lr_scheduler.step()
    load_optimizer_state(trainer.optimizer, moments)
    trainer.updater.load_state_dict(progress["updater"])
    trainer.meter = Meter.from_dict(progress["meter"])

    for name in _CARRIED:
        setattr(trainer.state, name, saved[name])
    _find_best(trainer, path)
    for name, callback in _stateful(trainer).items():
        vars(callback).update(saved["stateful_callbacks"].get(name, {}).get("attributes", {}))
    ranks = trainer.ranks
    if ranks.rng_rank < len(generators):
        _set_random_state(trainer.args.device, generators[ranks.rng_rank])
    if len(generators) != ranks.size // ranks.parallel_dims.tensor:
        trainer.note("The number of processes changed on resuming, and so did dropout's noise.")


def _find_best(trainer: Any, resumed: Path) -> None:
    """The run's folder may have moved, or the checkpoint may have left it."""
    state = trainer.state
    if state.best_model_checkpoint is None:
        return
    recorded = Path(state.best_model_checkpoint)
    for path in (resumed.parent / recorded.name, recorded):
        if _is_intact(trainer, path):
            state.best_model_checkpoint = str(path.absolute())
            return
    trainer.note(f"The best checkpoint, {recorded.name}, is gone or damaged. It is chosen afresh.")
    state.best_model_checkpoint = state.best_global_step = state.best_metric = None


def _is_intact(trainer: Any, folder: Path) -> bool:
    """One rank reads the checkpoint for all."""
    return trainer.ranks.on_rank_zero(lambda: bool((c := Checkpoint.open(folder)) and c.is_intact))


def _stateful(trainer: Any) -> dict[str, Any]:
    callbacks = trainer.callback_handler.callbacks
    return {type(c).__name__: c for c in callbacks if isinstance(c, ExportableState)}


def _random_state(device: torch.device) -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        state[device.type] = getattr(torch, device.type).get_rng_state(device)
    return state


def _set_random_state(device: torch.device, state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type], device)
