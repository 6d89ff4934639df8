"""Streams the train split under `lazy`, tokenizing one window of rows at a time."""

import dataclasses
import functools
import itertools
import logging
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from llm.data.account import RowAccount
from llm.data.duplicates import CHAINED_TO_HELD_OUT, drop_held_out
from llm.data.examples import DatasetPart, Examples
from llm.data.formats.rows import Row, RowTooLargeError
from llm.data.mixing import held_out_counts
from llm.data.sources.selection import SelectedSource
from llm.data.sources.source import first_rows
from llm.data.token_blocks import (
    RowTokenizer,
    TokenBlock,
    check_not_empty,
    concatenate_blocks,
    raising_row_errors,
)
from llm.errors import InputError

logger = logging.getLogger(__name__)

# A checkpoint's position counts in windows, so these two are part of its format.
WINDOW_ROWS, _WINDOW_CHARACTERS = 4096, 2**25
_HEAD_ROWS = 128


@dataclass
class Cursor:
    """How far one source has been read. Checkpoints store these fields by name."""

    passes: int = 0
    # The rows of this pass, and their checksum.
    rows: int = 0
    checksum: int = 0
    # The checksum of a complete pass, once there has been one.
    whole: int | None = None
    # The rows that windows have taken, in all passes.
    taken: int = 0
    # Of the first pass alone, so that each row counts once.
    account: RowAccount = field(default_factory=RowAccount)


class _SourceReader:
    def __init__(self, pick: SelectedSource, share: float, held: int, encoding: str | None) -> None:
        self.pick, self.share, self.held, self.encoding = pick, share, held, encoding
        self.cursor, self._rows = Cursor(), self.open()

    def open(self) -> Iterator[Row]:
        """Its rows, past those that are held out."""
        rows = self.pick.source.rows(self.encoding)
        for _ in first_rows(rows, self.held):
            pass
        yield from rows

    def seek(self, cursor: Cursor) -> None:
        """Passes over the rows before the cursor, and checks them, without tokenizing any."""
        self.cursor, self._rows = cursor, self.open()
        checksum = functools.reduce(_checksum, itertools.islice(self._rows, cursor.rows), 0)
        whole = functools.reduce(_checksum, self.open(), 0) if cursor.passes else None
        if (checksum, whole) != (cursor.checksum, cursor.whole):
            raise changed_data_error(f"the rows of {self.pick.source.label} that were trained on")

    def take(self) -> Row | None:
        """The next row, or None at the end of a pass."""
        cursor, row = self.cursor, next(self._rows, None)
        if row is None:
            if not cursor.rows or cursor.whole not in (None, cursor.checksum):
                raise InputError(f"{self.pick.source.label} changed while it was read. Undo it.")
            cursor.passes, cursor.whole = cursor.passes + 1, cursor.checksum
            cursor.rows, cursor.checksum, self._rows = 0, 0, self.open()
        else:
            cursor.rows, cursor.taken = cursor.rows + 1, cursor.taken + 1
            cursor.checksum = _checksum(cursor.checksum, row)
        return row


class Stream:
    """An endless mix of several sources, which never holds more than one window of rows."""

    # From `load_splits`: the tokenizer, with the template that the rows were rendered with.
    tokenizer: Any = None

    def __init__(
        self,
        row_tokenizer: RowTokenizer,
        own: Sequence[SelectedSource],
        general: Sequence[SelectedSource],
    ) -> None:
        self.row_tokenizer, self.args, self.day = (
            row_tokenizer,
            row_tokenizer.args,
            row_tokenizer.encoder.day,
        )
        args, picks = self.args, [*own, *general]
        if sampled := [pick.name for pick in picks if pick.samples]:
            raise InputError(
                f"lazy cannot draw the num_samples of {sampled[0]}. Remove one of them."
            )
        weights = args.dataset_weights or [1.0]
        shares = [weight / sum(weights) for weight in weights]
        shares += [args.train_dataset_mix_ratio / len(general) for _ in general]
        counts = iter(held_out_counts(args.val_size, [1 for pick in own if pick.provides_dev]))
        self._readers = [
            _SourceReader(pick, share, next(counts) if pick.provides_dev else 0, args.encoding)
            for pick, share in zip(picks, shares, strict=True)
        ]
        self.held_out = [self._held_out(reader) for reader in self._readers if reader.held]
        # The first rows show most faults before any weights load.
        self.head = Examples(args, [self._head(reader) for reader in self._readers], self.day)
        self.fallbacks = self.head.fallbacks
        # Dev rows may be scored before their duplicates are reached, so the stream skips those.
        # `remove_train_overlap` adds them, with `held_out` among them.
        self.scored: list[DatasetPart] = []
        self._warned_of_chains = False

    def window(self, repeats: bool = True) -> Examples:
        """The next rows, in the sources' shares. It ends early where an epoch does."""
        readers, size = self._readers, 0
        epoch = min(reader.cursor.passes for reader in readers)
        taken: dict[tuple[int, int], list[Row]] = {}
        for _ in range(WINDOW_ROWS):
            number = min(
                range(len(readers)), key=lambda n: (readers[n].cursor.taken + 1) / readers[n].share
            )
            if row := readers[number].take():
                taken.setdefault((number, readers[number].cursor.passes), []).append(row)
                size += len(str(row.content))
                if isinstance(row.content, RowTooLargeError) and not self.args.skip_bad_rows:
                    break
            if size > _WINDOW_CHARACTERS or min(reader.cursor.passes for reader in readers) > epoch:
                break
        parts = []
        for (number, passes), rows in taken.items():
            if repeats or not passes:
                part = self._tokenize(readers[number].pick, rows)
                parts.append(drop_held_out(part, self.scored))
            if not passes:
                readers[number].cursor.account.add(parts[-1].block.account)
        for reader in readers:
            self.row_tokenizer.check(
                reader.cursor.account, reader.pick.source.label, is_trained=True
            )
            if reader.cursor.passes and not reader.cursor.account.kept:
                raise InputError(
                    f"Every row of {reader.pick.source.label} is in dev or test too, so none is "
                    "left to train on. Hold out other rows."
                )
        window = Examples(self.args, parts, self.day)
        chained = window.account.dropped.get(CHAINED_TO_HELD_OUT)
        if chained and not self._warned_of_chains:
            self._warned_of_chains = True
            logger.warning(
                f"{chained:,} of the next {window.account.read:,} rows are skipped, since each is "
                f"{CHAINED_TO_HELD_OUT}. The run's end counts all such rows."
            )
        return window

    def cursors(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(reader.cursor) for reader in self._readers]

    def seek(self, cursors: Sequence[dict[str, Any]] = ()) -> None:
        """Returns to a position from `cursors()`, or to the start."""
        for reader, saved in itertools.zip_longest(self._readers, cursors):
            account = RowAccount(**saved["account"]).copy() if saved else RowAccount()
            reader.seek(Cursor(**(saved or {}) | {"account": account}))

    def file_sizes(self) -> list[int]:
        return [file.stat().st_size for each in self._readers for file in each.pick.source.files]

    def shares(self) -> list[float]:
        return [reader.share for reader in self._readers]

    def report(self) -> None:
        for reader in self._readers:
            reader.cursor.account.report(reader.pick.source.label)

    def summary(self) -> dict[str, Any]:
        total, sets = RowAccount(), {}
        for reader in self._readers:
            total.add(reader.cursor.account)
            sets[reader.pick.name] = reader.cursor.account.summary() | {
                "passes": reader.cursor.passes
            }
        return {"fingerprint": self.head.fingerprint(), **total.summary(), "data_sets": sets}

    def _tokenize(self, pick: SelectedSource, rows: Iterable[Row]) -> DatasetPart:
        source, row_tokenizer = pick.source, self.row_tokenizer
        blocks = (row_tokenizer.block(source, run) for run in row_tokenizer.chunks(rows))
        return DatasetPart(
            pick.name,
            concatenate_blocks(raising_row_errors(blocks, source.label)),
            source.place,
            source=source,
        )

    def _held_out(self, reader: _SourceReader) -> DatasetPart:
        source = reader.pick.source
        part = self._tokenize(reader.pick, first_rows(source.rows(reader.encoding), reader.held))
        check_not_empty(part.block.account, source.label)
        part.block.account.report(f"{source.label}, held out as dev")
        return part

    def _head(self, reader: _SourceReader) -> DatasetPart:
        """The first rows. It reads on until at least one row is kept."""
        rows, label = reader.open(), reader.pick.source.label
        blocks: list[TokenBlock] = []
        while not any(block.account.kept for block in blocks[-1:]):
            blocks.append(self._tokenize(reader.pick, first_rows(rows, _HEAD_ROWS)).block)
            if not blocks[-1].account.read:
                break
        part = DatasetPart(reader.pick.name, concatenate_blocks(blocks), reader.pick.source.place)
        if reader.held and not part.block.account.read:
            raise InputError(f"val_size leaves nothing of {label} to train on. Lower val_size.")
        check_not_empty(part.block.account, label)
        part.block.account.report(f"The start of {label}")
        return part


def first_examples(data: Examples | Stream) -> Examples:
    """The examples that are known before training: all of a split, or the start of a stream."""
    return data.head if isinstance(data, Stream) else data


def changed_data_error(what: str) -> InputError:
    return InputError(
        f"Cannot resume: {what} have changed. Undo the change, choose another output_dir, or set "
        "overwrite_output_dir to start again."
    )


def _checksum(before: int, row: Row) -> int:
    text = str(row.content) if isinstance(row.content, str | dict) else ""
    return zlib.crc32(text.encode(errors="backslashreplace") + b"\n", before)
