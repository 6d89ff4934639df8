"""Reads a file of prompts, and pairs each of its rows with its replies."""

import dataclasses
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from llm.arguments.commands.generate import PromptArgument
from llm.data.account import RowAccount
from llm.data.chat.prompts import Prompt, PromptBuilder
from llm.data.formats import read_lines, suffix_of
from llm.data.formats.json_text import record_of
from llm.data.formats.rows import Row, RowError, SkippedLine, check_decoded
from llm.data.formats.tables import NoHeaderError
from llm.data.schemas.conversation import Conversation
from llm.data.schemas.row_schema import RowSchema
from llm.data.sources.source import Source, find_sources, first_rows
from llm.data.sources.split_names import UNSPLIT
from llm.data.token_blocks import BAD, MAX_ERRORS_SHOWN
from llm.display import printable
from llm.errors import InputError
from llm.inference.reply_rows import reply_rows
from llm.inference.requests import Reply
from llm.outputs.row_files import json_text
from llm.outputs.spool import Spool

logger = logging.getLogger(__name__)

_PROBED_ROWS, _TOKENIZED_TOGETHER = 20, 64


@dataclass
class PromptEntry:
    """One row of the file."""

    place: str
    line: int
    record: Any
    # A conversation once it is read, a prompt once that is built, or the reason that it is bad.
    state: Conversation | Prompt | RowError


class PromptFile:
    """Its rows are read once, and then wait in a temporary file and not in memory."""

    def __init__(
        self, args: PromptArgument, tuned: Sequence[RowSchema] = (), source: Source | None = None
    ) -> None:
        """`tuned` are the column maps of the model's training data.

        `source` is for rows in memory. Without it, `args` names the file.
        """
        self.args, self.account = args, RowAccount()
        self._collect = list if source else Spool
        self.source = _with_schema(source or _source(args), args, tuned)
        self.entries: list[PromptEntry] | Spool[PromptEntry] = self._collect(self._read())
        if not self.entries:
            raise InputError(f"{self.source.label} has no rows.")
        self.raise_for_bad_rows()

    def prompts(self, builder: PromptBuilder) -> Spool[Prompt]:
        """The prompts of the valid rows."""
        self.entries = self._collect(self._with_prompts(builder))
        self.raise_for_bad_rows()
        prompts = Spool[Prompt]()
        for entry in self.entries:
            if isinstance(entry.state, Prompt):
                prompts.append(entry.state)
            else:
                self.account.count(self.account.dropped, BAD, entry.place)
        self.account.warn(self.source.label)
        return prompts

    def rows(self, replies: Iterable[Reply], samples: int = 1) -> Iterator[dict[str, Any]]:
        """The output's rows. `replies` has `samples` replies for each valid row, in order."""
        waiting = iter(replies)
        for entry in self.entries:
            if isinstance(entry.state, Prompt):
                own = list(islice(waiting, samples))
                yield from reply_rows(entry.record, own, entry.state.reference)
            else:
                error = printable(f"{entry.place}: {entry.state}.")
                yield {"input": entry.record, "output": None, "error": error}

    def raise_for_bad_rows(self) -> None:
        bad = (entry for entry in self.entries if isinstance(entry.state, RowError))
        shown = [printable(f"{e.place}: {e.state}.") for e in islice(bad, MAX_ERRORS_SHOWN)]
        count, total = len(shown) + sum(1 for _ in bad), len(self.entries)
        if count and (not self.args.skip_bad_rows or count == total):
            advice = " skip_bad_rows answers the rest." if count < total else ""
            raise InputError(
                *shown[:-1], f"{shown[-1]}\n{count:,} of {total:,} rows are bad.{advice}"
            )

    def _read(self) -> Iterator[PromptEntry]:
        source, args = self.source, self.args
        rows = _lines(source.files[0], args) if _is_lines(source) else source.rows(args.encoding)
        for row in first_rows(rows, args.max_samples) if args.max_samples else rows:
            place = source.place(row.file, row.line, row.item)
            if isinstance(row.content, SkippedLine):
                self.account.count(self.account.remarks, row.content.remark, place)
            else:
                yield _entry(place, row, source.schema)

    def _with_prompts(self, builder: PromptBuilder) -> Iterator[PromptEntry]:
        entries, shapes, text_shapes = iter(self.entries), Counter[str](), set[str]()
        while block := list(islice(entries, _TOKENIZED_TOGETHER)):
            valid = [(each, each.state) for each in block if isinstance(each.state, Conversation)]
            for (entry, row), built in zip(
                valid, builder.build([r for _, r in valid]), strict=True
            ):
                entry.state = built
                shapes[row.shape] += 1
                if row.text is not None:
                    text_shapes.add(row.shape)
            self.account.add(RowAccount(unread_keys=[k for _, r in valid for k in r.unread_keys]))
            yield from block
        for shape, count in shapes.items():
            is_text = shape in text_shapes
            how = "plain text to continue, with no chat template" if is_text else "prompts"
            logger.info(printable(f"{self.source.label}: {count:,} rows of `{shape}` are {how}."))


def _source(args: PromptArgument) -> Source:
    sources = find_sources(args.dataset_name_or_path or "", args.task_name)
    split = next((name for name in (UNSPLIT, "test", "dev", "train") if name in sources), None)
    if split is None:
        raise InputError(
            f"{args.dataset_name_or_path} has no test, dev or train split. Name a file."
        )
    if split != UNSPLIT:
        logger.info(f"Answering {sources[split].label}.")
    return sources[split]


def _with_schema(source: Source, args: PromptArgument, tuned: Sequence[RowSchema]) -> Source:
    """Without `columns`, uses the training data's column map if the rows have its keys."""
    candidates = () if args.columns or _is_lines(source) else tuned
    for schema in candidates:
        schema = dataclasses.replace(schema, needs_reply=False)
        candidate = dataclasses.replace(source, schema=schema)
        with suppress(NoHeaderError):
            rows = first_rows(candidate.rows(args.encoding), _PROBED_ROWS)
            if any(_has_keys_of(schema, row) for row in rows):
                columns = json.dumps(schema.columns, ensure_ascii=False)
                logger.info(printable(f"As in the model's tuning, columns = {columns}."))
                return candidate
    return dataclasses.replace(source, schema=RowSchema(args.columns or {}, needs_reply=False))


def _has_keys_of(schema: RowSchema, row: Row) -> bool:
    with suppress(RowError):
        record = None if isinstance(row.content, SkippedLine) else record_of(row.content)
        return isinstance(record, dict) and schema.is_header(list(record))
    return False


def _is_lines(source: Source) -> bool:
    return source.table is None and [suffix_of(file) for file in source.files] == [".txt"]


def _lines(path: Path, args: PromptArgument) -> Iterator[Row]:
    for number, whole in enumerate(read_lines(path, args.encoding), 1):
        if (line := whole.removesuffix("\n")).strip():
            yield Row(number, line if line.startswith('{"') else {"prompt": line})


def _entry(place: str, row: Row, schema: RowSchema) -> PromptEntry:
    record, line = None, row.line or row.item
    try:
        parsed = record_of(row.content)  # type: ignore[arg-type]
        check_decoded(json_text(parsed))
        record = parsed
        return PromptEntry(place, line, record, schema.read(record))
    except RowError as error:
        return PromptEntry(place, line, record, error)
