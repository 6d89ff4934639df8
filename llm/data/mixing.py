"""Splits off a validation set, and mixes several data sets by their weights."""

import itertools
import logging
from collections.abc import Sequence

import numpy as np

from llm.arguments import DataArgument
from llm.data.account import RowAccount
from llm.data.examples import DatasetPart
from llm.data.token_blocks import REPLY_BITS
from llm.errors import InputError

logger = logging.getLogger(__name__)

_NOT_DRAWN = "not drawn"
_MAX_ROWS = 10**7


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers in the weights' proportions, whose sum is `total`."""
    ends = [round(total * end / sum(weights)) for end in itertools.accumulate(weights)]
    return [end - start for start, end in zip([0, *ends], ends, strict=False)]


def held_out_counts(val_size: float, sizes: Sequence[int]) -> list[int]:
    total = round(val_size * sum(sizes)) if val_size < 1 else int(val_size)
    return [max(count, 1) for count in apportion(total, sizes)]


def hold_out(part: DatasetPart, count: int) -> tuple[DatasetPart, DatasetPart]:
    """Splits about `count` rows off, by a hash of their text.

    Every seed and model then gets the same rows, and no duplicate of one stays in the train split.
    """
    keys, index = np.sort(part.first_of_each_row()["key"]), part.block.index
    last = keys[min(count, len(keys)) - 1]
    if index["second"].any() or index["rating"].any():  # a prompt's other replies would leak
        last |= np.uint64(REPLY_BITS)
    is_held = index["key"] <= last
    if is_held.all():
        raise InputError(
            f"val_size leaves nothing of {part.name} to train on: it has {len(keys):,} rows. "
            "Lower val_size."
        )
    held = part.with_index(index[is_held], RowAccount())
    held.block.account.read = held.block.account.kept
    rest = part.block.account.copy()
    rest.read -= held.block.account.read
    return part.with_index(index[~is_held], rest), held


def blend(
    args: DataArgument,
    own: Sequence[DatasetPart],
    general: Sequence[DatasetPart],
    samples: Sequence[int | None],
) -> list[DatasetPart]:
    """An epoch's rows. `samples` has each part's `num_samples`, the general parts' last."""
    parts = [*own, *general]
    sizes = [count or part.block.account.kept for part, count in zip(parts, samples, strict=True)]
    counts = sizes[: len(own)]
    if args.dataset_weights:
        counts = _weighted_counts(counts, args.dataset_weights)
    if general:
        total = max(round(sum(counts) * args.train_dataset_mix_ratio), 1)
        counts += apportion(total, sizes[len(own) :])
    if len(parts) > 1 or any(samples):
        for part, count in zip(parts, counts, strict=True):
            logger.info(
                f"{part.name}: an epoch takes {count:,} rows from its {part.block.account.kept:,}, "
                f"which is {count / sum(counts):.1%} of the epoch."
            )
    return [sample_rows(part, count) for part, count in zip(parts, counts, strict=True)]


def _weighted_counts(sizes: Sequence[int], weights: Sequence[float]) -> list[int]:
    """Rows in an epoch that has these shares, and is just long enough to see every row."""
    scale = max(size / weight for size, weight in zip(sizes, weights, strict=True))
    if scale * sum(weights) > max(100 * sum(sizes), _MAX_ROWS):
        raise InputError(
            f"dataset_weights would make an epoch of {scale * sum(weights):.3g} rows out of "
            f"{sum(sizes):,}. Bring them closer to the data sets' sizes, or set lazy."
        )
    return [round(scale * weight) for weight in weights]


def sample_rows(part: DatasetPart, count: int) -> DatasetPart:
    """`count` rows: whole copies of the data set, then a fixed random sample for the remainder."""
    if count == part.block.account.kept:
        return part
    rows, index = part.first_of_each_row()["row"], part.block.index
    if count > max(100 * len(rows), _MAX_ROWS):
        raise InputError(f"{count:,} rows cannot be drawn from {part.name}. Ask for fewer.")
    repeats, rest = divmod(count, len(rows))
    sample = np.random.RandomState(0).permutation(rows)[:rest]
    account = part.block.account.copy()
    if not repeats:
        account.dropped[_NOT_DRAWN] = len(rows) - rest
    drawn = np.concatenate([*[index] * repeats, index[np.isin(index["row"], sample)]])
    return part.with_index(drawn, account)
