"""Reads a file of running text as documents, each of which is a row with one key."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from llm.data.formats import read_lines, suffix_of
from llm.data.formats.rows import NOT_DECODED, Row, RowError, is_decoded
from llm.data.formats.tables import HeaderTest

MARKUP_SUFFIXES = (".md", ".markdown", ".mdx", ".rst", ".tex")
PLAIN_SUFFIXES = (".txt", ".text", ".raw", ".tokens")
# A longer document is ended at its next line, so that no file is ever held whole.
MAX_DOCUMENT_CHARACTERS = 2**20
_SECTION_CHARACTERS = 2**14
_PROBED_LINES = 20


def is_prose(path: Path, encoding: str | None, is_header: HeaderTest) -> bool:
    """Whether it is a file of running text. A `.txt` file may also hold JSON, or a table."""
    if suffix_of(path) not in PLAIN_SUFFIXES:
        return suffix_of(path) in MARKUP_SUFFIXES
    filled = (line.strip() for line in read_lines(path, encoding) if line.strip())
    if not (lines := list(itertools.islice(filled, _PROBED_LINES))):
        return True
    if re.match(r'\{\s*("|$)|\[\s*(\{|\[\s*\{|$)', lines[0]):
        return False
    for delimiter in "\t,;|":
        if is_header([name.strip('" ') for name in lines[0].split(delimiter)]):
            return False
        # Under a title or an unknown header, a table shows by its regular columns.
        counts = [line.count(delimiter) for line in lines]
        regular = counts[-8:] if len(counts) > 10 else counts
        is_enough = len(regular) >= 8 or (delimiter == "\t" and len(regular) > 1)
        if is_enough and len(set(regular)) == 1 and regular[0]:
            return False
    return True


def document_rows(path: Path, key: str, encoding: str | None, unit: str) -> Iterator[Row]:
    """`unit` is what a document is: a `line`, a `paragraph`, a `section` or the `file`.

    A section is as many paragraphs as make a few thousand tokens.
    """
    lines: list[str] = []
    first = size = 0
    limit = 2 * _SECTION_CHARACTERS if unit == "section" else MAX_DOCUMENT_CHARACTERS
    for number, line in enumerate(read_lines(path, encoding), 1):
        is_long_enough = unit == "paragraph" or (unit == "section" and size > _SECTION_CHARACTERS)
        is_end = unit == "line" or (is_long_enough and not line.strip())
        if line.strip() or (lines and not is_end):
            first = first if lines else number
            lines.append(line)
            size += len(line)
        if lines and (is_end or size > limit):
            yield _document(first, key, lines)
            lines, size = [], 0
    if lines:
        yield _document(first, key, lines)


def _document(line: int, key: str, lines: list[str]) -> Row:
    text = "".join(lines).removesuffix("\n")
    return Row(line, {key: text} if is_decoded(text) else RowError(NOT_DECODED))
