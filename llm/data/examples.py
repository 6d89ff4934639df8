"""Tokenized examples, stored compactly, with an account of where they came from."""

import hashlib
import logging
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from llm.arguments import DataArgument
from llm.errors import InputError

logger = logging.getLogger(__name__)

IGNORE = -100


@dataclass(frozen=True)
class Example:
    tokens: NDArray[np.int32]
    # Which tokens the model learns to predict. The first never is: nothing comes before it.
    supervised: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, span: slice) -> "Example":
        return Example(self.tokens[span], self.supervised[span])


class Examples:
    """One split's examples. As a data set, it gives `input_ids` and `labels` like any other."""

    def __init__(self, args: DataArgument | None = None) -> None:
        self.args = args or DataArgument()
        self.rows: Counter[str] = Counter(read=0, kept=0, truncated=0)
        self.dropped: Counter[str] = Counter()
        self.fallbacks: list[str] = []
        self._tokens = array("i")
        self._supervised = array("b")
        self._offsets = array("q", [0])

    @classmethod
    def from_rows(cls, rows: Iterable[Mapping[str, Any]], args: DataArgument | None = None) -> Self:
        """Wraps rows of `input_ids` and unshifted `labels`, where -100 means no loss."""
        if isinstance(rows, Mapping):
            raise InputError("Give one data set, not a mapping of several.")
        examples = cls(args)
        for number, row in enumerate(rows):
            if "input_ids" not in row or "labels" not in row:
                raise InputError(f"Row {number} needs input_ids and labels. See load_splits.")
            tokens, labels = np.asarray(row["input_ids"]), np.asarray(row["labels"])
            if tokens.shape != labels.shape or np.any((labels != IGNORE) & (labels != tokens)):
                raise InputError(f"Row {number}: each label must be its own token, or {IGNORE}.")
            if "attention_mask" in row:
                real = np.asarray(row["attention_mask"], dtype=bool)
                tokens, labels = tokens[real], labels[real]
            if len(tokens) > examples.args.max_length:
                raise InputError(
                    f"Row {number} has {len(tokens)} tokens, and max_length is "
                    f"{examples.args.max_length}. Use Examples.from_rows with a larger one."
                )
            examples.add_row([(tokens.tolist(), (labels != IGNORE).tolist())], "no label")
        if examples.dropped:
            logger.warning(f"{examples.dropped.total()} rows were dropped: they have no label.")
        return examples

    def add_row(self, sequences: Iterable[tuple[Sequence[int], Sequence[bool]]], why: str) -> bool:
        """Adds a row's sequences. With no supervised token, the row is dropped for `why`."""
        before = len(self)
        for tokens, supervised in sequences:
            if any(supervised[1:]):
                self._tokens.extend(tokens)
                self._supervised.extend([False, *supervised[1:]])
                self._offsets.append(len(self._tokens))
        kept = len(self) > before
        self.rows.update(read=1, kept=int(kept))
        if not kept:
            self.dropped[why] += 1
        return kept

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        example = self.example(range(len(self))[index])
        labels = np.where(example.supervised, example.tokens, IGNORE)
        return {"input_ids": example.tokens.tolist(), "labels": labels.tolist()}

    def example(self, index: int) -> Example:
        span = slice(self._offsets[index], self._offsets[index + 1])
        return Example(np.array(self._tokens[span]), np.array(self._supervised[span], dtype=bool))

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(np.array(self._offsets))

    @property
    def largest_token(self) -> int:
        return int(np.asarray(self._tokens).max(initial=0))

    def fingerprint(self) -> str:
        """Changes whenever any token, label or border does."""
        digest = hashlib.sha256()
        for part in (self._offsets, self._tokens, self._supervised):
            digest.update(part)
        return digest.hexdigest()[:16]

    def summary(self) -> dict[str, Any]:
        return {
            "fingerprint": self.fingerprint(),
            "rows_read": self.rows["read"],
            "rows_kept": self.rows["kept"],
            "rows_truncated": self.rows["truncated"],
            "rows_dropped": dict(self.dropped),
            "examples": len(self),
            "tokens": len(self._tokens),
            "supervised_tokens": int(np.count_nonzero(self._supervised)),
        }
