"""Reads a file of prompts, and pairs each of its rows with its replies."""

import dataclasses
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm.arguments.commands.generate import PromptArgument
from llm.data.account import RowAccount
from llm.data.chat.prompts import Prompt, PromptBuilder
from llm.data.formats import read_text, suffix_of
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

logger = logging.getLogger(__name__)

_PROBED_ROWS = 20


@dataclass
class PromptEntry:
    """One row of the file."""

    place: str
    line: int
    record: Any
    # A conversation once it is read, a prompt once that is built, or the reason that it is bad.
    state: Conversation | Prompt | RowError


class PromptFile:
    def __init__(
        self, args: PromptArgument, tuned: Sequence[RowSchema] = (), source: Source | None = None
    ) -> None:
        """`tuned` are the column maps of the model's training data.

        `source` is for rows in memory. Without it, `args` names the file.
        """
        self.args, self.account, self.entries = args, RowAccount(), list[PromptEntry]()
        self.source = source = _with_schema(source or _source(args), args, tuned)
        schema = source.schema
        rows = _lines(source.files[0], args) if _is_lines(source) else source.rows(args.encoding)
        for row in first_rows(rows, args.max_samples) if args.max_samples else rows:
            place = source.place(row.file, row.line, row.item)
            if isinstance(row.content, SkippedLine):
                self.account.count(self.account.remarks, row.content.remark, place)
            else:
                self.entries.append(_entry(place, row, schema))
        if not self.entries:
            raise InputError(f"{source.label} has no rows.")
        self.raise_for_bad_rows()

    def prompts(self, builder: PromptBuilder) -> list[Prompt]:
        """The prompts of the valid rows."""
        valid = [(e, e.state) for e in self.entries if isinstance(e.state, Conversation)]
        for shape, count in Counter(row.shape for _, row in valid).items():
            is_text = any(row.shape == shape and row.text is not None for _, row in valid)
            how = "plain text to continue, with no chat template" if is_text else "prompts"
            logger.info(printable(f"{self.source.label}: {count:,} rows of `{shape}` are {how}."))
        unread = sorted({key for _, row in valid for key in row.unread_keys})
        for (entry, _), built in zip(valid, builder.build([r for _, r in valid]), strict=True):
            entry.state = built
        self.raise_for_bad_rows()
        for entry in self.entries:
            if isinstance(entry.state, RowError):
                self.account.count(self.account.dropped, BAD, entry.place)
        self.account.add(RowAccount(unread_keys=unread))
        self.account.warn(self.source.label)
        return [entry.state for entry in self.entries if isinstance(entry.state, Prompt)]

    def rows(self, replies: Sequence[Reply], samples: int = 1) -> Iterator[dict[str, Any]]:
        """The output's rows. `replies` has `samples` replies for each valid row, in order."""
        waiting = iter(replies)
        for entry in self.entries:
            if isinstance(entry.state, Prompt):
                own = [next(waiting) for _ in range(samples)]
                yield from reply_rows(entry.record, own, entry.state.reference)
            else:
                error = printable(f"{entry.place}: {entry.state}.")
                yield {"input": entry.record, "output": None, "error": error}

    def raise_for_bad_rows(self) -> None:
        bad = [entry for entry in self.entries if isinstance(entry.state, RowError)]
        if bad and (not self.args.skip_bad_rows or len(bad) == len(self.entries)):
            *first, last = (printable(f"{e.place}: {e.state}.") for e in bad[:MAX_ERRORS_SHOWN])
            count = f"\n{len(bad):,} of {len(self.entries):,} rows are bad."
            advice = " skip_bad_rows answers the rest." if len(bad) < len(self.entries) else ""
            raise InputError(*first, last + count + advice)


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
    for number, line in enumerate(read_text(path, args.encoding).split("\n"), 1):
        if line.strip():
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
