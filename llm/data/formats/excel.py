"""Excel workbooks. As in a CSV file, every cell is text, and an empty one is missing."""

import datetime
import functools
import itertools
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from llm.data.formats.rows import Row, SkippedLine, UnsavedFormula, suggest_columns
from llm.data.formats.tables import HEADER_LINES, HeaderTest, NoHeaderError, check_unique_names
from llm.errors import InputError, first_line

EXCEL_SUFFIXES = (".xlsx", ".xlsm")
# A workbook's texts are all held in memory while it is read.
MAX_UNPACKED_BYTES = 2**31


def sheet_names(path: Path) -> list[str]:
    with _workbook(path) as book:
        return [sheet.title for sheet in book.worksheets]


def excel_rows(path: Path, is_header: HeaderTest, sheets: Sequence[str] = ()) -> Iterator[Row]:
    """The rows of these sheets, or of all. A row's `item` is its sheet's number, if several."""
    first_cells: list[str] = []
    has_header = False
    with _workbook(path) as book:
        for number, sheet in enumerate(book.worksheets, 1):
            if sheets and sheet.title not in sheets:
                continue
            item, lines = number if book.worksheets[1:] else 0, _filled_lines(path, sheet)
            top = list(itertools.islice(lines, HEADER_LINES))
            headers = [index for index, (_, cells) in enumerate(top) if is_header(_names(cells))]
            if headers:
                # A lone word such as "Messages" may be a title above the real header.
                at = next((i for i in headers if sum(map(bool, top[i][1])) > 1), headers[0])
                has_header, names = True, _names(top[at][1])
                check_unique_names(path, names)
                for line, _ in top[:at]:
                    yield Row(line, SkippedLine("lines above the header are not read"), item)
                for line, cells in itertools.chain(top[at + 1 :], lines):
                    yield Row(line, _record(names, cells), item)
            elif top:
                first_cells = first_cells or max((_names(c) for _, c in top[:5]), key=_width)
                remark = f"the sheet {sheet.title!r} has no known header, and is not read"
                yield Row(top[0][0], SkippedLine(remark), item)
    if first_cells and not has_header:
        raise NoHeaderError(
            f"{path} has no header with known columns, such as `prompt` and `completion`. It has "
            f"{', '.join(filter(None, first_cells)):.200}. {suggest_columns(first_cells)}."
        )


@contextmanager
def _workbook(path: Path, values: bool = True) -> Iterator[Any]:
    try:
        import openpyxl

        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path} unpacks to more than 2 GiB. Save the sheet as CSV.")
        with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
            book = openpyxl.load_workbook(path, read_only=True, data_only=values)
        with closing(book):
            yield book
    except InputError:
        raise
    except ImportError:
        raise InputError(f"Reading {path} needs `pip install openpyxl`.") from None
    except Exception as error:  # zipfile, the XML parser and openpyxl share no base class
        raise InputError(
            f"Cannot read {path} as an Excel workbook: {first_line(error)}. Save it again as .xlsx "
            "without a password, or as CSV."
        ) from None


def _filled_lines(path: Path, sheet: Any) -> Iterator[tuple[int, list[str]]]:
    formulas = functools.cache(lambda: _formulas(path, sheet.title))
    sheet.reset_dimensions()  # some programs record a wrong size, which would hide rows
    for line, row in enumerate(sheet.iter_rows(), 1):
        cells = [_cell_text(cell) for cell in row]
        for index, cell in enumerate(row):
            # Such a cell is in the file, but is either blank or a formula that was never computed.
            if cell.value is None and cell.data_type == "n" and hasattr(cell, "coordinate"):
                cells[index] = formulas().get(cell.coordinate, "")
        if any(cell.strip() for cell in cells):
            yield line, cells


def _formulas(path: Path, title: str) -> dict[str, str]:
    """A sheet's formulas by their cells' names. openpyxl gives either these or their values."""
    with _workbook(path, values=False) as book:
        book[title].reset_dimensions()
        cells = itertools.chain.from_iterable(book[title].iter_rows())
        return {c.coordinate: UnsavedFormula(c.value) for c in cells if c.data_type == "f"}


def _cell_text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or cell.data_type == "e":  # a formula's error, such as #N/A
        return ""
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel's own precision
    if isinstance(value, int) and set(cell.number_format) == {"0"}:  # a code such as 007
        return str(value).zfill(len(cell.number_format))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells]


def _width(names: list[str]) -> int:
    return sum(map(bool, names))


def _record(names: list[str], cells: list[str]) -> dict[str, Any] | SkippedLine:
    if _names(cells) == names and len(names) > 1:
        return SkippedLine("the header is repeated")
    pairs = enumerate(itertools.zip_longest(names, cells, fillvalue=""), 1)
    return {name or f"column {n}": cell if cell.strip() else None for n, (name, cell) in pairs}
