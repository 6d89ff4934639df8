"""The train split under `lazy`: an endless run of windows, each tokenized when it is reached."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm.data.account import RowAccount
from llm.data.duplicates import IN_HELD_OUT, drop_rows, row_keys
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

# A checkpoint's position counts in windows, so these two are part of its format.
WINDOW_ROWS, _WINDOW_CHARACTERS = 4096, 2**25
_HEAD_ROWS = 128


@dataclass
class Cursor:
    """How far one source has been read."""

    passes: int = 0
    # The rows of this pass, and their checksum.
    rows: int = 0
    checksum: int = 0
    # That of a whole pass, once there has been one.
    whole: int | None = None
    # The rows that windows have taken, in all passes.
    taken: int = 0
    # Of the first pass alone, so that each row counts once.
    account: RowAccount = field(default_factory=RowAccount)


class _Feed:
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
                raise InputError(f"{self.pick.source.label} changed while it was read. Undo that.")
            cursor.passes, cursor.whole = cursor.passes + 1, cursor.checksum
            cursor.rows, cursor.checksum, self._rows = 0, 0, self.open()
        else:
            cursor.rows, cursor.taken = cursor.rows + 1, cursor.taken + 1
            cursor.checksum = _checksum(cursor.checksum, row)
        return row


class Stream:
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
            raise InputError(f"lazy cannot draw the num_samples of {sampled[0]}. Remove either.")
        weights = args.dataset_weights or [1.0]
        shares = [weight / sum(weights) for weight in weights]
        shares += [args.train_dataset_mix_ratio / len(general) for _ in general]
        counts = iter(held_out_counts(args.val_size, [1 for pick in own if pick.provides_dev]))
        self._feeds = [
            _Feed(pick, share, next(counts) if pick.provides_dev else 0, args.encoding)
            for pick, share in zip(picks, shares, strict=True)
        ]
        self.held_out = [self._held_out(feed) for feed in self._feeds if feed.held]
        # The first rows show most faults before any weights load.
        self.head = Examples(args, [self._head(feed) for feed in self._feeds], self.day)
        self.fallbacks = self.head.fallbacks
        # A score may be taken before a row's copy is reached, so it is the copy that gives way.
        self.scored_keys: NDArray[np.uint64] = row_keys(self.held_out)

    def window(self, repeats: bool = True) -> Examples:
        """The next rows, in the sources' shares. It ends early where an epoch does."""
        feeds, size = self._feeds, 0
        epoch = min(feed.cursor.passes for feed in feeds)
        taken: dict[tuple[int, int], list[Row]] = {}
        for _ in range(WINDOW_ROWS):
            number = min(
                range(len(feeds)), key=lambda n: (feeds[n].cursor.taken + 1) / feeds[n].share
            )
            if row := feeds[number].take():
                taken.setdefault((number, feeds[number].cursor.passes), []).append(row)
                size += len(str(row.content))
                if isinstance(row.content, RowTooLargeError) and not self.args.skip_bad_rows:
                    break
            if size > _WINDOW_CHARACTERS or min(feed.cursor.passes for feed in feeds) > epoch:
                break
        parts = []
        for (number, passes), rows in taken.items():
            if repeats or not passes:
                part = self._tokenize(feeds[number].pick, rows)
                parts.append(drop_rows(part, self.scored_keys, IN_HELD_OUT))
            if not passes:
                feeds[number].cursor.account.add(parts[-1].block.account)
        for feed in feeds:
            self.row_tokenizer.check(feed.cursor.account, feed.pick.source.label, is_trained=True)
            if feed.cursor.passes and not feed.cursor.account.kept:
                raise InputError(
                    f"Every row of {feed.pick.source.label} is in dev or test too, so none is left "
                    "to train on. Hold out other rows."
                )
        return Examples(self.args, parts, self.day)

    def cursors(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(feed.cursor) for feed in self._feeds]

    def seek(self, cursors: Sequence[dict[str, Any]] = ()) -> None:
        """Goes to what `cursors` gave, or to the start."""
        for feed, saved in itertools.zip_longest(self._feeds, cursors):
            account = RowAccount(**saved["account"]).copy() if saved else RowAccount()
            feed.seek(Cursor(**(saved or {}) | {"account": account}))

    def shares(self) -> list[float]:
        return [feed.share for feed in self._feeds]

    def report(self) -> None:
        for feed in self._feeds:
            feed.cursor.account.report(feed.pick.source.label)

    def summary(self) -> dict[str, Any]:
        total, sets = RowAccount(), {}
        for feed in self._feeds:
            total.add(feed.cursor.account)
            sets[feed.pick.name] = feed.cursor.account.summary() | {"passes": feed.cursor.passes}
        return {"fingerprint": self.head.fingerprint(), **total.summary(), "data_sets": sets}

    def _tokenize(self, pick: SelectedSource, rows: Iterable[Row]) -> DatasetPart:
        source, row_tokenizer = pick.source, self.row_tokenizer
        blocks = (row_tokenizer.block(source, run) for run in row_tokenizer.runs(rows))
        return DatasetPart(
            pick.name, concatenate_blocks(raising_row_errors(blocks, source.label)), source.place
        )

    def _held_out(self, feed: _Feed) -> DatasetPart:
        source = feed.pick.source
        part = self._tokenize(feed.pick, first_rows(source.rows(feed.encoding), feed.held))
        check_not_empty(part.block.account, source.label)
        part.block.account.report(f"{source.label}, held out as dev")
        return part

    def _head(self, feed: _Feed) -> DatasetPart:
        """The first rows, and as many more as it takes to keep one."""
        rows, label = feed.open(), feed.pick.source.label
        blocks: list[TokenBlock] = []
        while not any(block.account.kept for block in blocks[-1:]):
            blocks.append(self._tokenize(feed.pick, first_rows(rows, _HEAD_ROWS)).block)
            if not blocks[-1].account.read:
                break
        part = DatasetPart(feed.pick.name, concatenate_blocks(blocks), feed.pick.source.place)
        if feed.held and not part.block.account.read:
            raise InputError(f"val_size leaves nothing of {label} to train on. Lower val_size.")
        check_not_empty(part.block.account, label)
        part.block.account.report(f"The start of {label}")
        return part


def changed_data_error(what: str) -> InputError:
    return InputError(
        f"Cannot resume: {what} have changed. Undo that, choose another output_dir, or set "
        "overwrite_output_dir to start anew."
    )


def _checksum(before: int, row: Row) -> int:
    text = str(row.content) if isinstance(row.content, str | dict) else ""
    return zlib.crc32(text.encode(errors="backslashreplace") + b"\n", before)
