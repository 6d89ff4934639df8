"""The examples that a run calibrates on, and those that it scores."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm.arguments.finetune import Run
from llm.arguments.quantize import BATCHING
from llm.data import Examples
from llm.data.base_templates import as_tuned, choose_template
from llm.data.examples import Example
from llm.data.splits import read_splits
from llm.data.stream import Stream
from llm.modeling.devices import total_memory


def load_data(run: Run, tokenizer: Any, positions: int) -> dict[str, Any]:
    """`train` is what calibrates. The tokenizer gets the template that the export is saved with."""
    data = as_tuned(run.data.without(*BATCHING), tokenizer)
    if wanted := ["train"] * bool(run.quant.steps) + run.training.splits:
        return read_splits(
            data, tokenizer, wanted, positions=positions, calibrates=True, takes_corpora=True
        )
    choose_template(data, tokenizer)
    return {}


def calibration_examples(
    run: Run, data: Examples | Stream, note: Callable[[str], None]
) -> list[Example]:
    """A shuffled choice. Each part of the run takes the first so many of them."""
    examples = data.head if isinstance(data, Stream) else data
    batches, size = max(run.quant.steps.values()), run.training.per_device_train_batch_size
    if len(examples) < batches * size:
        note(
            f"Calibration has {len(examples):,} examples, not {batches} batches of {size}. Each is "
            "used once."
        )
    order = np.random.RandomState(run.training.order_seed).permutation(len(examples))
    chosen = order[: batches * size]
    return [examples.example(int(index))[: run.data.max_length] for index in chosen]


def scored_examples(
    splits: dict[str, Any], width: int, note: Callable[[str], None]
) -> dict[str, list[Example]]:
    """Each token is held twice in fp32, and all may take a quarter of the host's memory."""
    scored = {name: data for name, data in splits.items() if name != "train"}
    room = (total_memory(torch.device("cpu")) or 0) // 4 // (8 * width) // max(len(scored), 1)
    chosen = {}
    for name, examples in scored.items():
        count = max(int(examples.lengths.cumsum().searchsorted(room, side="right")), 1)
        if count < len(examples):
            note(
                f"Perplexity is of the first {count:,} of {name}'s {len(examples):,} examples, "
                "which fit in memory. `sculler finetune --do_eval` scores an export on all."
            )
        chosen[name] = list(map(examples.example, range(count)))
    return chosen


def tokens_of(examples: list[Example]) -> list[Tensor]:
    return [torch.from_numpy(example.tokens).long() for example in examples]
