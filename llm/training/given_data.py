"""Turns the data sets that a caller gives the trainer into `Examples`."""

import itertools
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

from torch.utils.data import IterableDataset

from llm.arguments import DataArgument
from llm.data import Examples, load_splits
from llm.data.chat.tokenizer_records import copy_tokenizer
from llm.data.stream import Stream
from llm.errors import InputError

# These say which rows make up the training data. The other keys say how any row is read.
_SELECTING_KEYS = (
    *("dataset_name_or_path", "task_name_or_path", "task_name", "dataset", "eval_dataset"),
    *("dataset_dir", "encoding", "max_samples", "val_size", "dataset_weights", "lazy"),
    *("train_dataset_mix_ds", "train_dataset_mix_ratio"),
)


def tokenizer_for(tokenizer: Any, splits: Iterable[Any]) -> Any:
    """A copy of the caller's tokenizer, with the template that the first split was made with."""
    carried = (getattr(split, "tokenizer", None) for split in splits)
    source = next((each for each in carried if each is not None), tokenizer)
    if source is None:
        return None
    return copy_tokenizer(source if tokenizer is None else tokenizer, settings_from=source)


def to_examples(
    data: Any, split: str, tokenizer: Any, training_args: DataArgument | None, stage: str
) -> Examples | Stream:
    """Rows of text are read as the training data was, whose arguments are `training_args`."""
    if isinstance(data, Examples | Stream):
        return data
    if isinstance(data, IterableDataset):
        raise InputError(
            f"The {split} data is an IterableDataset, which may have no end. Stream it with "
            "load_splits and lazy, pass list(dataset), or pass transformers.TrainingArguments."
        )
    if isinstance(data, Mapping):
        raise InputError(f"The {split} data must be one data set, not a mapping of several.")
    if isinstance(data, str | bytes | PathLike) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        raise InputError(
            f"The {split} data must be rows, such as a list or a Dataset, and it is of type "
            f"{type(data).__name__}. To read files, call load_splits."
        )
    if not hasattr(data, "columns"):  # iterating over a DataFrame gives no rows
        rows = iter(data)
        if (first := next(rows, None)) is None:
            return Examples.from_rows([])
        if rows is data:  # a generator, which has now lost its first row
            data = itertools.chain([first], rows)
        if isinstance(first, Mapping) and first.keys() >= {"input_ids", "labels"}:
            return Examples.from_rows(data)
    if tokenizer is None:
        raise InputError(f"The {split} data is not tokenized. Pass processing_class to do that.")
    args = (training_args or DataArgument()).without(*_SELECTING_KEYS)
    name = split if split in ("train", "dev") else "test"
    return load_splits(args, tokenizer, [name], data={name: data}, stage=stage)[name]
