"""Writes and reads the model of a run, whatever its parallel layout. Every rank calls these."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftModel

from llm.arguments import DataArgument
from llm.checkpoint.checkpoints import Checkpoint
from llm.checkpoint.sharded_weights import load_sharded_weights, save_sharded_weights
from llm.checkpoint.weights import (
    load_weights,
    save_extras,
    save_tokenizer_and_generation_config,
    save_weights,
)
from llm.data.batching.batches import Batch
from llm.data.chat.templates import stop_tokens
from llm.data.examples import Example
from llm.data.stream import first_examples
from llm.errors import DivergedError, InputError
from llm.modeling.loading.builder import origin_of
from llm.modeling.loading.saved_adapter import sample_frozen_weights
from llm.modeling.reward_model import is_reward_model, save_reward_tokenizer
from llm.objectives import Outputs
from llm.parallel.data_parallel import DataParallel
from llm.parallel.ranks import Ranks
from llm.parallel.weight_shard import local_tensor
from llm.training.optim.updater import DIVERGED_ADVICE

_PROBE_TOKENS = 16


def write_model(
    parallel: DataParallel, tokenizer: Any, folder: Path, dtype: torch.dtype | None
) -> None:
    """Saves the model or adapter with its tokenizer. A `dtype` of None keeps the weights exact."""
    model, ranks = parallel.runner.model, parallel.ranks
    if ranks.parallel_dims.splits_model:
        save_sharded_weights(parallel, folder, dtype)
    elif ranks.rank == 0:
        save_weights(model, folder, dtype)
    if ranks.rank == 0 and isinstance(model, PeftModel):
        origin = origin_of(model)
        origin.changes.write(folder)
        if origin.args and origin.args.has_adapter:
            origin.base.write(folder)
        else:  # the user's own PEFT model
            sample_frozen_weights(parallel.full_model, bool(origin.scheme)).write(folder)
    if ranks.rank == 0 and tokenizer is not None and is_reward_model(model):
        save_reward_tokenizer(tokenizer, model.config, folder)
    elif ranks.rank == 0 and tokenizer is not None:
        save_tokenizer_and_generation_config(
            model.generation_config, tokenizer, stop_tokens(tokenizer), folder
        )
    if ranks.rank == 0:
        save_extras(model, folder)


def read_model(parallel: DataParallel, folder: Path) -> None:
    """Copies a checkpoint's weights into the model."""
    if not is_intact(parallel.ranks, folder):
        raise InputError(f"{folder} is damaged. Run the same command again to go on without it.")
    if parallel.ranks.parallel_dims.splits_model:
        load_sharded_weights(parallel, folder)
    else:
        load_weights(parallel.runner.model, folder)


def is_intact(ranks: Ranks, folder: Path) -> bool:
    """Whether the checkpoint matches its checksums. Rank 0 reads it for all."""
    return ranks.on_rank_zero(lambda: bool((c := Checkpoint.open(folder)) and c.is_intact))


def check_finite(parallel: DataParallel, train: Any, step: int) -> None:
    """Raises DivergedError if the weights are not finite, or so large that the logits are not."""
    # No training step has run since the last update, so a few tokens test it here.
    tokens = np.arange(_PROBE_TOKENS, dtype=np.int32)
    if train is not None:
        tokens = first_examples(train).example(0).tokens[:_PROBE_TOKENS]
    probe = Example(tokens, np.arange(len(tokens)) > 0)
    batches = parallel.runner.collator(DataArgument(), training=False)([[[probe]]]).batches
    run = functools.partial(parallel.criterion.apply, _logits_size)
    sizes = [size for _, size in parallel.map_batches(run, batches) if size is not None]
    weights = [part for part in map(local_tensor, parallel.trained) if part.numel()]
    largest = torch.nn.utils.get_total_norm(weights, math.inf).item()
    if not all(map(math.isfinite, parallel.ranks.gather(largest + sum(sizes)))):
        raise DivergedError(
            f"After step {step}, the model's output is not finite. {DIVERGED_ADVICE}"
        )


def _logits_size(outputs: Outputs, batch: Batch) -> float:
    return outputs.head.logits(outputs.hidden).float().abs().sum().item()
