"""Splits off a validation set, and mixes several data sets by their weights."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm.arguments import DataArgument
from llm.data.account import RowAccount
from llm.data.chains import stock_openings
from llm.data.examples import DatasetPart
from llm.data.token_blocks import REPLY_BITS
from llm.display import printable
from llm.errors import InputError

logger = logging.getLogger(__name__)

_NOT_DRAWN = "not drawn"
_MAX_ROWS = 10**7
_LAST_HASH = np.iinfo(np.uint64).max


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers in the weights' proportions, whose sum is `total`."""
    ends = [round(total * end / sum(weights)) for end in itertools.accumulate(weights)]
    return [end - start for start, end in zip([0, *ends], ends, strict=False)]


def held_out_counts(val_size: float, sizes: Sequence[int]) -> list[int]:
    total = round(val_size * sum(sizes)) if val_size < 1 else int(val_size)
    return [max(count, 1) for count in apportion(total, sizes)]


def hold_out(part: DatasetPart, count: int) -> tuple[DatasetPart, DatasetPart]:
    """Splits about `count` rows off, by a hash of their text.

    Every seed and model then gets the same rows. No duplicate of one stays in the train split, and
    no row that continues one or that one continues.
    """
    rows, index = part.first_of_each_row(), part.block.index
    groups, is_chained = _groups(part, rows)
    is_taken = np.isin(groups, _chosen_groups(groups, is_chained, count))
    if is_taken.all():
        if count < len(rows) and is_chained.all() and groups.min() == groups.max():
            start = part.where(rows[rows["said"] == groups[0]][0])
            raise InputError(
                f"val_size cannot split {part.name}: every row repeats the conversation of "
                f"{printable(start)}, so dev would be scored on replies that were trained on. "
                "Remove val_size, and give other conversations in eval_dataset."
            )
        raise InputError(
            f"val_size leaves nothing of {part.name} to train on: it has {len(rows):,} rows. "
            "Lower val_size."
        )
    if is_chained.any() and not count / 2 <= is_taken.sum() <= 2 * count:
        logger.warning(
            f"val_size asks for {count:,} rows of {part.name}, and gets {is_taken.sum():,}, since "
            "rows that continue one another stay together."
        )
    is_held = np.isin(index["row"], rows["row"][is_taken])
    held = part.with_index(index[is_held], RowAccount())
    held.block.account.read = held.block.account.kept
    rest = part.block.account.copy()
    rest.read -= held.block.account.read
    return part.with_index(index[~is_held], rest), held


def _groups(part: DatasetPart, rows: NDArray[Any]) -> tuple[NDArray[np.uint64], NDArray[np.bool_]]:
    """For each row, a hash that is equal for rows that must stay together, and if it is in a chain.

    A chain's hash is that of its shortest row, which all the others start with.
    """
    groups = rows["key"].copy()
    if rows["second"].any() or rows["rating"].any():  # a prompt's other replies would leak
        groups |= np.uint64(REPLY_BITS)
    history = part.history()
    is_stock = np.isin(rows["said"], stock_openings(history))
    groups[is_stock] = _LAST_HASH  # it is learned with the rows that start with it anyway
    links = history[np.isin(history["said"], rows["said"][~is_stock])]
    is_continued = np.isin(rows["said"], links["said"])
    groups[is_continued] = rows["said"][is_continued]
    keys, oldest = np.unique(links["key"], return_index=True)
    continues = np.isin(rows["key"], keys)
    groups[continues] = links["said"][oldest][keys.searchsorted(rows["key"][continues])]
    return groups, is_continued | continues


def _chosen_groups(
    groups: NDArray[np.uint64], is_chained: NDArray[np.bool_], count: int
) -> NDArray[np.uint64]:
    """The groups with the lowest hashes that together have about `count` rows."""
    hashes, firsts, sizes = np.unique(groups, return_index=True, return_counts=True)
    if count >= len(groups):
        return hashes
    chosen, missing = [], count
    for number, size in enumerate(sizes.tolist()):
        # Skip a chain that would overshoot by more than it fills, or that is most of the data.
        if is_chained[firsts[number]] and (size >= 2 * missing or 2 * size > len(groups)):
            continue
        chosen.append(number)
        if (missing := missing - size) <= 0:
            break
    return hashes[chosen or [int(sizes.argmin())]]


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
