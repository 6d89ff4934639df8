"""A split's tokenized examples, with an account of where they came from."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from llm.arguments import DataArgument
from llm.arguments.stages import RowKind
from llm.data.account import TOO_LONG, RowAccount
from llm.data.chat.encoder import EncodedRow
from llm.data.formats.rows import Row, RowError
from llm.data.preference.prompts import PromptSchema
from llm.data.schemas.tokenized import IGNORE_INDEX, TOKENIZED_KEYS, LabelledTokens, read_tokenized
from llm.data.sources.source import Source
from llm.data.token_blocks import INDEX_DTYPE, NO_ROOM, BlockBuilder, TokenBlock
from llm.errors import InputError


@dataclass(frozen=True)
class Example:
    tokens: NDArray[np.int32]
    # Which tokens the model learns to predict. The first never is: nothing comes before it.
    supervised: NDArray[np.bool_]
    # A pair is two sequences end to end: the prompt with the chosen reply, and then, from this
    # index on, the prompt with the rejected one.
    second: int = 0
    # By how much a reward model should prefer a pair's chosen reply.
    margin: float = 0.0
    # Of a single rated reply: 1 if it is good, and -1 if it is bad.
    rating: int = 0
    # Of the same: its prompt with another row's reply, for KTO's baseline.
    mismatched: "Example | None" = None

    @property
    def is_pair(self) -> bool:
        return self.second > 0

    @functools.cached_property
    def digest(self) -> str:
        """A hash of what the model is run on."""
        content = self.tokens.tobytes() + self.supervised.tobytes() + str(self.second).encode()
        return hashlib.blake2b(content, digest_size=16).hexdigest()

    def split(self) -> list["Example"]:
        """Its one or two sequences."""
        return [self[: self.second], self[self.second :]] if self.is_pair else [self[:]]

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

    @property
    def has_only_prompts(self) -> bool:
        return self.source is not None and isinstance(self.source.schema, PromptSchema)

    def count_prompt_tokens(self) -> int:
        """The tokens before each example's first supervised one. A template may add more later."""
        starts, supervised = self.block.index["start"], np.flatnonzero(self.block.supervised)
        return int((supervised[supervised.searchsorted(starts)] - starts).sum())

    def first_of_each_row(self) -> NDArray[Any]:
        return self.block.index[np.unique(self.block.index["row"], return_index=True)[1]]

    def history(self) -> NDArray[Any]:
        """The block's `history`, for the rows of this part."""
        history = self.block.history
        return history[np.isin(history["key"], self.block.index["key"])]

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

    # From `load_splits`: the tokenizer, with the template that the rows were rendered with.
    tokenizer: Any = None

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
        """Wraps rows of `input_ids` and unshifted `labels`, where -100 means no loss.

        A packed row, whose `position_ids` start again, gives one example for each of its parts.
        """
        if isinstance(rows, Mapping):
            raise InputError("Give one data set, not a mapping of several.")
        args, built = args or DataArgument(), BlockBuilder()
        for number, row in enumerate(rows):
            if "input_ids" not in row or "labels" not in row:
                raise InputError(f"Row {number} needs input_ids and labels. See load_splits.")
            try:
                sequences = _sequences(row)
            except RowError as error:
                raise InputError(f"Row {number}: {error}.") from None
            length = max(len(tokens) for tokens, _ in sequences)
            if args.is_set("max_length") and length > args.max_length:
                raise InputError(
                    f"Row {number} has {length} tokens, and max_length is "
                    f"{args.max_length}. Use Examples.from_rows with a larger one."
                )
            built.account.read += 1
            encoded = EncodedRow(sequences, truncated=False)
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
        example = _stored(block, position := int(index - self._starts[number]))
        if not example.rating:
            return example
        own, *given = example.split()
        mismatched = given[0] if given else _mismatched(own, block, position)
        if mismatched and self.args.is_set("max_length"):
            mismatched = mismatched[: self.args.max_length]
        return dataclasses.replace(own, rating=example.rating, mismatched=mismatched)

    @property
    def row_kind(self) -> RowKind:
        if any(part.has_only_prompts for part in self.parts):
            return "prompts"
        if self.column("rating").any():
            return "ratings"
        return "pairs" if self.column("second").any() else "conversations"

    def by_data_set(self) -> dict[str, "Examples"]:
        return {part.name: Examples(self.args, [part], self.day) for part in self.parts}

    def column(self, name: str) -> NDArray[Any]:
        return np.concatenate(
            [np.empty(0, INDEX_DTYPE[name]), *(p.block.index[name] for p in self.parts)]
        )

    @functools.cached_property
    def lengths(self) -> NDArray[np.int64]:
        """Each example's tokens. A pair's prompt counts once, as it is computed once."""
        return self.column("length").astype(np.int64) - self.column("shared")

    @property
    def longest_sequence(self) -> int:
        second = self.column("second")
        return int(np.maximum(second, self.column("length") - second).max(initial=0))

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


def _stored(block: TokenBlock, position: int) -> Example:
    entry = block.index[position]
    span = slice(entry["start"], entry["start"] + entry["length"])
    arrays = np.array(block.tokens[span]), np.array(block.supervised[span])
    return Example(*arrays, int(entry["second"]), float(entry["margin"]), int(entry["rating"]))


def _mismatched(own: Example, block: TokenBlock, position: int) -> Example | None:
    """Its prompt, with the reply of a row before it that has another prompt and another reply.

    The choice depends on the data alone, and not on which rows share a batch.
    """

    def parts(example: Example) -> tuple[Example, Example]:
        start = int(example.supervised.argmax())
        return example[:start], example[start:]

    (prompt, reply), count = parts(own), len(block.index)
    for distance in (2**power for power in range(count.bit_length())):
        other_prompt, other = parts(_stored(block, (position - distance) % count).split()[0])
        if not (
            np.array_equal(prompt.tokens, other_prompt.tokens)
            or np.array_equal(reply.tokens, other.tokens)
        ):
            return Example(
                np.append(prompt.tokens, other.tokens),
                np.append(prompt.supervised, other.supervised),
            )
    return None


def _sequences(row: Mapping[str, Any]) -> list[LabelledTokens]:
    columns = {key: np.asarray(row[key]) for key in TOKENIZED_KEYS if key in row}
    mask = columns.get("attention_mask", np.ones(columns["input_ids"].shape))
    if columns.keys() - {"input_ids", "labels", "attention_mask"} or mask.max(initial=0) > 1:
        return read_tokenized({key: column.tolist() for key, column in columns.items()})
    # Most rows are one plain example, which numpy reads much faster.
    tokens, labels, real = columns["input_ids"], columns["labels"], mask.astype(bool)
    if tokens.shape != labels.shape or np.any((labels != IGNORE_INDEX) & (labels != tokens)):
        raise RowError(f"each label must be its own token, or {IGNORE_INDEX}")
    return [(tokens[real].tolist(), (labels[real] != IGNORE_INDEX).tolist())]
