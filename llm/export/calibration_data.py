"""Chooses the examples that a run calibrates on, and those that it scores."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from llm.arguments import DataArgument
from llm.arguments.commands.finetune import FinetuneConfig
from llm.arguments.commands.quantize import BATCHING_FIELDS
from llm.arguments.paths import PACKAGE_DIR
from llm.data import Examples
from llm.data.chat.base_templates import choose_template, with_saved_prompt_settings
from llm.data.examples import Example
from llm.data.sources.catalog import Catalog
from llm.data.sources.split_names import UNSPLIT
from llm.data.splits import read_splits
from llm.data.stream import Stream
from llm.modeling.devices import total_memory

# The perplexity check's limits in tokens: in total, and for one row, whose logits are all held.
_CHECK_TOKENS, _LONGEST_CHECKED = 8192, 2048
_WINDOW = 512


def load_data(run: FinetuneConfig, tokenizer: Any, positions: int) -> dict[str, Any]:
    """Reads the splits, of which `train` calibrates. Gives the tokenizer the export's template."""
    data = with_saved_prompt_settings(run.data.without(*BATCHING_FIELDS), tokenizer)
    useful = {"train"} if run.quant.steps else set()
    useful |= {"dev"} if run.quant.max_perplexity_ratio else set()
    chosen = set(run.training.splits)
    chosen |= useful & _offered(data, run.training.splits) if useful else set()
    chosen |= {"train"} if run.quant.needs_calibration_data else set()
    if wanted := [split for split in ("train", "dev", "test") if split in chosen]:
        return read_splits(
            data, tokenizer, wanted, positions=positions, calibrates=True, allow_running_text=True
        )
    choose_template(data, tokenizer)
    return {}


def shipped_text(name: str, tokenizer: Any, positions: int) -> list[Example]:
    """Windows of a shipped text. Each starts with what the tokenizer puts first, such as BOS."""
    text = (PACKAGE_DIR / "samples/quant" / f"{name}.txt").read_text("utf-8")
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    with_special_tokens = tokenizer.encode(text, verbose=False)
    start = with_special_tokens[: with_special_tokens.index(tokens[0])]
    size = max(min(_WINDOW, positions) - len(start), 1)
    windows = (start + tokens[at : at + size] for at in range(0, len(tokens), size))
    return [Example(np.array(each, np.int32), np.arange(len(each)) > 0) for each in windows]


def check_examples(
    dev: Examples | None, tokenizer: Any, positions: int
) -> tuple[str, list[Example]]:
    """A description and the rows of the perplexity check: a sample of dev, or a shipped text."""
    if dev is not None:
        lengths, order = dev.lengths, np.random.RandomState(0).permutation(len(dev))
        order = order[lengths[order] <= min(positions, _LONGEST_CHECKED)]
        if len(order := order[lengths[order].cumsum() <= _CHECK_TOKENS]):
            examples = [dev.example(int(index)) for index in order]
            return f"{len(examples):,} of dev's {len(dev):,} examples", examples
    windows = shipped_text("check", tokenizer, positions)
    return "the shipped text", windows[: _CHECK_TOKENS // len(windows[0])]


def calibration_examples(
    run: FinetuneConfig, data: Examples | Stream, note: Callable[[str], None]
) -> list[Example]:
    """A shuffled sample. Each algorithm takes as many as it needs, from the start."""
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
    """As many examples as fit in a quarter of the host's memory, at two fp32 states a token."""
    scored = {name: data for name, data in splits.items() if name != "train"}
    room = (total_memory(torch.device("cpu")) or 0) // 4 // (8 * width) // max(len(scored), 1)
    chosen = {}
    for name, examples in scored.items():
        if coverage := examples.coverage():
            counts = ", ".join(f"{key}: {count:,}" for key, count in coverage.items())
            note(f"Perplexity does not cover all of {name} ({counts}).")
        count = max(int(examples.lengths.cumsum().searchsorted(room, side="right")), 1)
        if count < len(examples):
            note(
                f"Perplexity is of the first {count:,} of {name}'s {len(examples):,} examples, "
                "which fit in memory. `sculler finetune --do_eval` scores an export on all."
            )
        chosen[name] = list(map(examples.example, range(count)))
    return chosen


def _offered(data: DataArgument, scored: list[str]) -> set[str]:
    """Which of train and dev the user's data has."""
    if not (data.dataset_name_or_path or data.dataset):
        return {"dev"} if data.eval_dataset else set()
    data_sets = Catalog(data).find("dataset" if data.dataset else "dataset_name_or_path")
    offered = set()
    if data.val_size or data.eval_dataset or any("dev" in each.splits for each in data_sets):
        offered.add("dev")
    # Rows without a split are what is scored, if there is nothing else to score.
    training = {"train", "quant", UNSPLIT} if offered or not scored else {"train", "quant"}
    if all(training & each.splits.keys() for each in data_sets):
        offered.add("train")
    return offered
