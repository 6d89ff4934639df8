"""CSV and TSV. Every cell is text, and an empty one is missing."""

import csv
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

from llm.data.formats import rows
from llm.data.formats.rows import Row, RowError, RowTooLargeError, SkippedLine
from llm.errors import InputError

HeaderTest = Callable[[Sequence[str]], bool]

_DELIMITERS = ",;\t|"
HEADER_LINES = 50
_MAX_HEADER_CHARACTERS = 2**16


class NoHeaderError(InputError):
    """The file is text, but not a table."""


class _Header(NamedTuple):
    line: int  # 0 where the file has none
    names: list[str]
    delimiter: str
    # Whether a space follows each delimiter, and so is not part of a cell.
    spaced: bool


def table_rows(
    path: Path, text: TextIO, is_header: HeaderTest, usual: str, unnamed: Sequence[str]
) -> Iterator[Row]:
    lines = rows.bounded_lines(text, mark="")  # inside a cell, a mark is text
    top: list[str] = []
    for line in itertools.islice(lines, HEADER_LINES):
        if isinstance(line, RowTooLargeError):
            raise InputError(f"{path}, line {len(top) + 1}: {line}.")
        top.append(line)
    unmarked = [line.removeprefix(rows.BOM) for line in top]
    header = _find_header(path, unmarked, is_header, usual, unnamed)
    for number, line in enumerate(unmarked[: header.line][:-1], 1):
        if line.strip(_DELIMITERS + ' "\r\n') and not line.startswith("sep="):
            yield Row(number, SkippedLine("lines above the header are not read"))

    for number, cells in _records(path, itertools.chain(top[header.line :], lines), header):
        if header.delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
            spanned = "\t".join(cells).split("\n")
            if all(line.count("\t") + 1 == len(header.names) for line in spanned if line):
                raise InputError(
                    f"{path}, line {number}: a quote joins {len(spanned):,} lines that each look "
                    "like a row. Remove it, or save the table as CSV or JSON Lines."
                )
            yield Row(
                number, SkippedLine("a quoted cell has tabs and lines, and may hide other rows")
            )
        names = [cell.strip() for cell in cells]
        if any(names):
            is_repeat = names == header.names and len(names) > 1
            yield Row(
                number, SkippedLine("the header is repeated") if is_repeat else _row(cells, header)
            )


def _find_header(
    path: Path, top: list[str], is_header: HeaderTest, usual: str, unnamed: Sequence[str]
) -> _Header:
    found = []
    for (number, line), delimiter in itertools.product(enumerate(top, 1), usual + _DELIMITERS):
        if len(line) < _MAX_HEADER_CHARACTERS and not line.startswith(
            "|"
        ):  # Markdown pads its cells
            (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            if is_header(names := [cell.strip() for cell in cells]):
                spaced = 0 < line.count(delimiter + " ") == line.count(delimiter)
                found.append(_Header(number, names, delimiter, spaced))
    if unnamed and not found:
        return _Header(0, list(unnamed), usual, spaced=False)
    if not found:
        first = next((line.strip() for line in top if line.strip()), "")
        if not all(map(rows.is_decoded, top)):
            raise InputError(f"{path} does not decode as text. {rows.SET_ENCODING}.")
        splits = (next(csv.reader([first[:2000]], delimiter=each), []) for each in _DELIMITERS)
        names = [name.strip() for name in max(splits, key=len)]
        raise NoHeaderError(
            f"{path} is not JSON, and has no header with known columns, such as "
            f"`prompt,completion` or `text`. It starts with {first!r:.120}. If that is not a "
            f"header, add one. {rows.suggest_columns(names)}."
        )
    # A lone word such as "Messages" may be a title above the real header.
    header = next((h for h in found if sum(map(bool, h.names)) > 1), found[0])
    check_unique_names(path, header.names)
    # In a single column, a comma can only be part of the text.
    return header if header.names[1:] else header._replace(delimiter="\x1f", spaced=False)


def check_unique_names(path: Path, names: list[str]) -> None:
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]!r:.40}. Rename one.")


def _records(
    path: Path, lines: Iterator[str | RowTooLargeError], header: _Header
) -> Iterator[tuple[int, list[str]]]:
    """Each record's cells, with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), rows.MAX_CHARACTERS))
    number, size = header.line + 1, 0
    taken: list[str] = []

    def feed() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (
                isinstance(line, RowTooLargeError)
                or (size := size + len(line)) > rows.MAX_CHARACTERS
            ):
                raise InputError(
                    f"{path}, line {number}: {RowTooLargeError()}, or close its quote."
                )
            taken.append(line if taken else line.removeprefix(rows.BOM))
            yield taken[-1]

    options = {"delimiter": header.delimiter, "skipinitialspace": header.spaced}
    reader = csv.reader(feed(), "excel", strict=True, **options)  # type: ignore[arg-type]
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            # Many TSV files quote nothing, so a cell may just start with a quotation.
            cells = taken[0].rstrip("\r\n").split("\t")
            if header.delimiter != "\t" or len(taken) > 1 or len(cells) != len(header.names):
                raise InputError(
                    f"{path}, line {number}: a cell opens a quote that does not end with the "
                    "cell. Put the whole cell in quotes, and double those inside it. This "
                    "cannot be skipped, since the next row's start is unknown."
                ) from None
        yield number, cells
        number, size = number + len(taken), 0
        taken.clear()


def _row(cells: list[str], header: _Header) -> dict[str, str | None] | RowError:
    if not rows.is_decoded("".join(cells)):
        return RowError(rows.NOT_DECODED)
    named = len(header.names) - next(i for i, name in enumerate(header.names[::-1]) if name)
    if any(cell.strip() for cell in cells[named:]):
        return RowError(
            f"it has {len(cells)} cells, and the header names {named}. Put a cell that holds "
            f"{header.delimiter!r} in quotes"
        )
    names = [name or f"column {number}" for number, name in enumerate(header.names, 1)]
    return {name: cell if cell.strip() else None for name, cell in zip(names, cells, strict=False)}
