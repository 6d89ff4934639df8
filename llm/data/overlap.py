"""Removes training rows from the dev and test splits, so that scores are on unseen rows."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from llm.arguments import DataArgument
from llm.data.chains import stock_openings
from llm.data.duplicates import IN_TRAIN, RowMatches, contained_keys, drop_rows, source_keys
from llm.data.examples import DatasetPart
from llm.data.formats.tables import NoHeaderError
from llm.data.sources.selection import SelectedSource
from llm.data.sources.split_names import HELD_OUT
from llm.data.stream import Stream
from llm.display import printable
from llm.errors import InputError

logger = logging.getLogger(__name__)

_SWITCHES = {"dev": "do_eval", "test": "do_predict"}


def remove_train_overlap(
    args: DataArgument,
    picks: dict[str, list[SelectedSource]],
    parts: dict[str, list[DatasetPart]],
    stream: Stream | None,
    required: Collection[str],
    calibrates: bool,
) -> None:
    """Changes the dev and test `parts`. Under `lazy`, the stream skips their rows instead."""
    if not (parts["dev"] or parts["test"]):
        return
    training = [pick.source for pick in picks["train"] + picks["seen"]]
    if stream:  # it cannot skip all the rows that start with a greeting, for one row's sake
        trained = stock_openings(np.concatenate([each.history() for each in stream.head.parts]))
    else:
        unloaded = _unloaded_keys(args, picks["seen"])
        trained = np.concatenate([contained_keys(parts["train"]), *unloaded])
    for split in HELD_OUT:
        unseen = []
        for number, part in enumerate(parts[split]):
            source = picks[split][number].source if number < len(picks[split]) else None
            if source and any(source.label == each.label for each in training):
                logger.warning(f"{source.label} is named as {split} data too: it is not held out.")
            else:
                if stream:
                    stream.scored.append(part)
                part = _unseen(part, trained, split, split in required, calibrates)
            unseen += [part] if len(part.block.index) else []
        parts[split] = unseen


def _unloaded_keys(args: DataArgument, picks: Sequence[SelectedSource]) -> list[NDArray[np.uint64]]:
    keys = []
    try:
        for pick in picks:
            with suppress(NoHeaderError):  # running text has no rows to compare
                keys.append(source_keys(pick.source, args.encoding))
    except InputError as error:
        raise InputError(
            f"{error} The training rows are read so that none is scored. To score all rows of a "
            "file, name only that file."
        ) from None
    return keys


def _unseen(
    part: DatasetPart, trained: NDArray[np.uint64], split: str, is_required: bool, calibrates: bool
) -> DatasetPart:
    rest = drop_rows(part, trained, IN_TRAIN)
    account = rest.block.account
    if not account.kept and calibrates:  # the export is compared with its source, on the same rows
        logger.warning(f"The {split} rows of {part.name} are the calibration rows.")
        return part
    if not account.kept and is_required:
        raise InputError(
            f"Every {split} row of {part.name} is in the training data too, so none is held out. "
            f"Give other rows, or pass --{_SWITCHES[split]} false. To score the training data, "
            "name its file in eval_dataset."
        )
    if rest is not part:
        found = RowMatches(account.dropped[IN_TRAIN], account.places[IN_TRAIN])
        logger.warning(printable(f"Rows of {split} that are in train too are not scored: {found}."))
    return rest
