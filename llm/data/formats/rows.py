"""What every reader yields, and the limits on a row."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TextIO

from llm.arguments.limits import MAX_DEPTH, is_too_deep

MAX_CHARACTERS = 16_000_000
# Files that were joined keep their byte-order marks.
BOM = "\ufeff"

TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep. Flatten it"
SET_ENCODING = "Set `encoding` to the file's own, such as gbk or cp1252, or save it as UTF-8"

NOT_DECODED = f"its bytes do not decode as text. {SET_ENCODING}"
_METADATA = re.compile(
    r"(.*[_ ])?(id|idx|index|uuid|no|url|date|time|source|split)|", re.IGNORECASE
)


class RowError(ValueError):
    """What is wrong with one row. Whoever catches it knows the file and the line."""


class RowTooLargeError(RowError):
    def __str__(self) -> str:
        return f"it has more than {MAX_CHARACTERS:,} characters. Split it into several rows"


class UnsavedFormula(str):
    """A workbook's formula that has no saved value. A row is bad only if this cell is read."""


class SkippedLine(NamedTuple):
    """A line that is not a row, such as a repeated header. The user is told about it."""

    remark: str


class Row(NamedTuple):
    line: int  # 0 in a format without lines
    # JSON text is left for a worker to parse.
    content: str | dict[str, Any] | RowError | SkippedLine
    item: int = 0  # its number in an array or a table, counting from 1
    file: int = 0
    number: int = 0  # among all the rows of its source


def bounded_lines(text: TextIO, mark: str = BOM) -> Iterator[str | RowTooLargeError]:
    """The file's lines, without a leading `mark`. One past the limit is never held whole."""
    while line := text.readline(MAX_CHARACTERS + 1):
        if len(line) <= MAX_CHARACTERS:
            yield line.removeprefix(mark)
            continue
        yield RowTooLargeError()
        while line and not line.endswith("\n"):
            line = text.readline(MAX_CHARACTERS)


def is_decoded(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def check_decoded(text: str) -> None:
    if not is_decoded(text):
        raise RowError(NOT_DECODED)


def check_whole_characters(text: str) -> None:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    if not (text.isascii() or is_decoded(text)):
        raise RowError(r"it has half of a character, such as \ud83d. Remove that")


def check_depth(value: Any) -> None:
    if is_too_deep(value):
        raise RowError(TOO_DEEP)


def suggest_columns(names: Sequence[str]) -> str:
    """A `columns` flag to copy, which takes the first column as prompt and the last as reply."""
    names = [name[:60] for name in names if not _METADATA.fullmatch(name)] or ["NAME", "NAME"]
    columns = {"prompt": names[0], "response": names[-1]} if names[1:] else {"text": names[0]}
    flag = shlex.quote(json.dumps(columns, ensure_ascii=False))
    return f"Name the columns to learn from, for example: --columns {flag}"


def in_chunks(
    rows: Iterable[Row], max_rows: int, max_characters: int, skips_bad: bool
) -> Iterator[list[Row]]:
    """Groups rows, so that a chunk's work is about the same whatever their size."""
    chunk: list[Row] = []
    size = 0
    for row in rows:
        chunk.append(row)
        if isinstance(row.content, RowTooLargeError) and not skips_bad:
            break  # the rest of it may be endless
        parts = row.content.values() if isinstance(row.content, dict) else [row.content]
        size += sum(len(str(part)) for part in parts)
        if len(chunk) == max_rows or size > max_characters:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
