"""A split's tokenized examples, with an account of where they came from."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from llm.arguments import DataArgument
from llm.data.account import TOO_LONG, RowAccount
from llm.data.chat.encoder import EncodedRow
from llm.data.formats.rows import Row
from llm.data.schemas.tokenized import IGNORE_INDEX
from llm.data.sources.source import Source
from llm.data.token_blocks import INDEX_DTYPE, NO_ROOM, BlockBuilder, TokenBlock
from llm.errors import InputError


@dataclass(frozen=True)
class Example:
    tokens: NDArray[np.int32]
    # Which tokens the model learns to predict. The first never is: nothing comes before it.
    supervised: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, span: slice) -> "Example":
        return Example(self.tokens[span], self.supervised[span])


@dataclass(frozen=True)
class DatasetPart:
    """One data set's examples in a split. The block's index may omit or repeat examples."""

    name: str
    block: TokenBlock
    # Describes a row's location from its file number, line and item.
    place: Callable[[int, int, int], str] = lambda file, line, item: f"row {item}"
    # Whether the caller tokenized the rows, and so chose their lengths.
    is_pretokenized: bool = False
    # Where the rows can be read again, by the index's `row`.
    source: Source | None = None

    def first_of_each_row(self) -> NDArray[Any]:
        return self.block.index[np.unique(self.block.index["row"], return_index=True)[1]]

    def where(self, entry: Any) -> str:
        return self.place(int(entry["file"]), int(entry["line"]), int(entry["item"]))

    def with_index(self, index: NDArray[Any], account: RowAccount) -> "DatasetPart":
        """A copy with only these examples. The account's totals are updated to match."""
        part = dataclasses.replace(
            self, block=dataclasses.replace(self.block, index=index, account=account)
        )
        rows = part.first_of_each_row()
        account.kept, account.truncated = len(rows), int(rows["cut"].sum())
        account.examples = len(index)
        account.tokens = int(index["length"].sum(dtype=np.int64))
        account.supervised = int(index["supervised"].sum(dtype=np.int64))
        return part


class Examples:
    """One split's examples. It is also a torch-style data set of `input_ids` and `labels`."""

    def __init__(
        self, args: DataArgument, parts: Sequence[DatasetPart], day: str | None = None
    ) -> None:
        self.args, self.parts, self.day = args, list(parts), day
        self.account = RowAccount()
        for part in parts:
            self.account.add(part.block.account)
        self.fallbacks = list(self.account.fallbacks)
        self._starts = np.cumsum([0, *(len(part.block.index) for part in parts)])

    @classmethod
    def from_rows(cls, rows: Iterable[Mapping[str, Any]], args: DataArgument | None = None) -> Self:
        """Wraps rows of `input_ids` and unshifted `labels`, where -100 means no loss."""
        if isinstance(rows, Mapping):
            raise InputError("Give one data set, not a mapping of several.")
        args, built = args or DataArgument(), BlockBuilder()
        for number, row in enumerate(rows):
            if "input_ids" not in row or "labels" not in row:
                raise InputError(f"Row {number} needs input_ids and labels. See load_splits.")
            tokens, labels = np.asarray(row["input_ids"]), np.asarray(row["labels"])
            if tokens.shape != labels.shape or np.any(
                (labels != IGNORE_INDEX) & (labels != tokens)
            ):
                raise InputError(
                    f"Row {number}: each label must be its own token, or {IGNORE_INDEX}."
                )
            if "attention_mask" in row:
                real = np.asarray(row["attention_mask"], dtype=bool)
                tokens, labels = tokens[real], labels[real]
            if args.is_set("max_length") and len(tokens) > args.max_length:
                raise InputError(
                    f"Row {number} has {len(tokens)} tokens, and max_length is "
                    f"{args.max_length}. Use Examples.from_rows with a larger one."
                )
            built.account.read += 1
            encoded = EncodedRow(
                [(tokens.tolist(), (labels != IGNORE_INDEX).tolist())], truncated=False
            )
            if not built.keep(encoded, Row(0, "", item=number, number=number)):
                built.account.count(built.account.dropped, "without a label", f"row {number}")
        built.account.warn("Rows")
        return cls(args, [DatasetPart("rows", built.build(), is_pretokenized=True)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        example = self.example(range(len(self))[index])
        labels = np.where(example.supervised, example.tokens, IGNORE_INDEX)
        return {"input_ids": example.tokens.tolist(), "labels": labels.tolist()}

    def example(self, index: int) -> Example:
        number = int(self._starts.searchsorted(index, side="right")) - 1
        block = self.parts[number].block
        entry = block.index[index - self._starts[number]]
        span = slice(entry["start"], entry["start"] + entry["length"])
        return Example(np.array(block.tokens[span]), np.array(block.supervised[span]))

    def by_data_set(self) -> dict[str, "Examples"]:
        return {part.name: Examples(self.args, [part], self.day) for part in self.parts}

    def column(self, name: str) -> NDArray[Any]:
        return np.concatenate(
            [np.empty(0, INDEX_DTYPE[name]), *(p.block.index[name] for p in self.parts)]
        )

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.column("length").astype(np.int64)

    @property
    def largest_token(self) -> int:
        return int(self.column("largest").max(initial=0))

    def coverage(self) -> dict[str, int]:
        """How many rows a score of these examples leaves out, or sees truncated."""
        left_out = sum(self.account.dropped.get(reason, 0) for reason in (TOO_LONG, NO_ROOM))
        counts = {"rows_too_long": left_out, "rows_truncated": self.account.truncated}
        return {name: count for name, count in counts.items() if count}

    def fingerprint(self) -> str:
        """Changes whenever a token, a label or an example's boundary does."""
        return hashlib.sha256(self.column("digest").tobytes()).hexdigest()[:16]

    def summary(self) -> dict[str, Any]:
        sets = {part.name: part.block.account.summary() for part in self.parts}
        return {"fingerprint": self.fingerprint(), **self.account.summary(), "data_sets": sets}
