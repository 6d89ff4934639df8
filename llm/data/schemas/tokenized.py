"""Reads a row that is already tokenized: `input_ids`, with labels or a mask."""

import itertools
from collections.abc import Mapping
from typing import Any

from llm.data.formats.rows import RowError
from llm.data.schemas.values import as_structure

IGNORE_INDEX = -100
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
TOKENIZED_KEYS = {
    "input_ids",
    "labels",
    "attention_mask",
    "position_ids",
    "seq_lengths",
    *_LOSS_MASKS,
}

# Token ids, and which of them are learned.
LabelledTokens = tuple[list[int], list[bool]]


def read_tokenized(row: Mapping[str, Any]) -> list[LabelledTokens]:
    """The row's examples, without padding. A packed row has several."""
    tokens = _numbers(row, "input_ids")
    columns = {key: _numbers(row, key) for key in sorted(TOKENIZED_KEYS & row.keys())}
    lengths = columns.pop("seq_lengths", [len(tokens)])
    for key, column in columns.items():
        if len(column) != len(tokens):
            raise RowError(
                f"`{key}` has {len(column)} items for {len(tokens)} tokens. Give one for each"
            )
    if sum(lengths) != len(tokens):
        raise RowError("`seq_lengths` must add up to the number of `input_ids`")
    if not all(0 <= token < 2**31 for token in tokens):
        raise RowError("`input_ids` has a number that is not a token id")
    labels = columns.get("labels", tokens)
    if any(label not in (token, IGNORE_INDEX) for token, label in zip(tokens, labels, strict=True)):
        raise RowError(
            f"each of its `labels` must be its own token, or {IGNORE_INDEX}. Do not shift them"
        )
    masks = [columns[key] for key in _LOSS_MASKS if key in columns]
    if any(set(mask) - {0, 1} for mask in masks):
        raise RowError("its loss mask must hold only 0 and 1")

    # An attention mask of 1, 1, 2, 2 numbers the examples of a pack. 0 is padding.
    owners, positions = (
        columns.get("attention_mask", [1] * len(tokens)),
        columns.get("position_ids"),
    )
    starts = {0, *itertools.accumulate(lengths)}
    examples: list[LabelledTokens] = []
    previous = None
    for index, owner in enumerate(owners):
        if not owner:
            continue
        if index in starts or owner != previous or (positions and positions[index] == 0):
            examples.append(([], []))
        examples[-1][0].append(tokens[index])
        examples[-1][1].append(labels[index] != IGNORE_INDEX and all(m[index] for m in masks))
        previous = owner
    if not any(any(learned[1:]) for _, learned in examples):
        raise RowError("none of its tokens after the first has a label to learn")
    return examples


def _numbers(row: Mapping[str, Any], key: str) -> list[int]:
    value = as_structure(row[key], f"`{key}`")
    if not isinstance(value, list) or not all(isinstance(item, int) for item in value):
        raise RowError(f"`{key}` must be a list of whole numbers, one for each token")
    return list(map(int, value))
