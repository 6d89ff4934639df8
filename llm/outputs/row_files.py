"""Writes rows of results in the format that a file's name says. Spreadsheet cells stay text."""

import csv
import io
import json
import math
import re
import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from llm.errors import InputError
from llm.outputs.spool import Spool

Row = dict[str, Any]

# Formats with a column for each key. `.json` is one list, and any other name gets JSON Lines.
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_MAX_CELL_CHARACTERS, _MAX_SHEET_ROWS, _MAX_EXACT_INTEGER = 32_767, 1_048_575, 10**15
_PARQUET_GROUP_ROWS = 4096
# What XML cannot hold, and text that looks like the escape which Excel uses for that.
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Holds only a few rows at a time. In a table, a list or an object becomes JSON text."""
    suffix = path.suffix.lower()
    if suffix in _DELIMITERS:
        with path.open("w", encoding="utf-8", newline="") as file:
            _write_csv(file, rows, _DELIMITERS[suffix])
    elif suffix == ".xlsx":
        _write_excel(path, rows)
    elif suffix == ".parquet":
        _write_parquet(path, rows)
    elif suffix == ".json":
        with path.open("w", encoding="utf-8") as file:
            items = (
                f"{',' if number else ''}\n{json_text(row)}" for number, row in enumerate(rows)
            )
            file.writelines(chain(["["], items, ["\n]\n"]))
    else:
        with path.open("w", encoding="utf-8") as file:
            file.writelines(json_lines([row]) for row in rows)


def column_names(path: Path) -> list[str]:
    """The columns of a table that `write_rows` may have written, or none if it is unreadable."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            from pyarrow import parquet

            return parquet.read_schema(path).names
        if suffix == ".xlsx":
            from openpyxl import load_workbook

            with path.open("rb") as file:
                book = load_workbook(file, read_only=True)
                return list(next(book.worksheets[0].values, ()))
        with path.open(encoding="utf-8-sig", newline="") as text:
            return next(csv.reader(text, delimiter=_DELIMITERS[suffix]), [])
    except (OSError, ValueError, LookupError, SyntaxError, csv.Error, zipfile.BadZipFile):
        return []


def finite(value: Any) -> Any:
    """The value with None for each number that is not finite, since JSON has no such numbers."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_text(value: Any) -> str:
    return json.dumps(finite(value), ensure_ascii=False, default=str)


def json_lines(rows: Iterable[Row]) -> str:
    return "".join(f"{json_text(row)}\n" for row in rows)


def csv_text(rows: Iterable[Row], delimiter: str = ",") -> str:
    _write_csv(buffer := io.StringIO(), rows, delimiter)
    return buffer.getvalue()


def escape_formula(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run. A signed number is safe."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text[:1] in ("\t", "\r")
    return f"'{text}" if is_formula and not re.fullmatch(r"[-+]\d+(\.\d+)?", text) else text


def _table(rows: Iterable[Row]) -> tuple[dict[str, set[type]], Iterator[list[Any]]]:
    """Each column's name with the types of its cells, and the lines of cells."""
    header, spooled = dict[str, set[type]](), Spool[Row]()
    for row in rows:
        spooled.append(cells := {key: _cell(value) for key, value in row.items()})
        for key, cell in cells.items():
            header.setdefault(key, set()).add(type(cell))
    return header, ([cells.get(key) for key in header] for cells in spooled)


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return json_text(value)
    if isinstance(value, int) and abs(value) >= _MAX_EXACT_INTEGER:
        return str(value)  # Excel would round a long id
    return finite(value) if isinstance(value, str | int | float | None) else str(value)


def _write_csv(file: TextIO, rows: Iterable[Row], delimiter: str) -> None:
    header, lines = _table(rows)
    file.write("\ufeff")  # without the mark, Excel misreads UTF-8
    writer = csv.writer(file, delimiter=delimiter)
    for line in chain([list(header)], lines):
        writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in line)


def _write_excel(path: Path, rows: Iterable[Row]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    def cell(value: Any, number: int) -> Any:
        if not isinstance(value, str):
            return value
        text = _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", value)
        if len(text) > _MAX_CELL_CHARACTERS:
            raise InputError(
                f"Row {number:,} has a text of {len(text):,} characters, and an Excel cell holds "
                f"{_MAX_CELL_CHARACTERS:,}. Write a .csv or .jsonl file."
            )
        written = WriteOnlyCell(sheet, text)
        written.data_type = "s"  # never a formula
        return written

    header, lines = _table(rows)
    sheet = (book := Workbook(write_only=True)).create_sheet()
    try:
        for number, line in enumerate(chain([list(header)], lines)):
            if number > _MAX_SHEET_ROWS:
                raise InputError(
                    f"An Excel sheet holds {_MAX_SHEET_ROWS:,} rows. Write a .csv file."
                )
            sheet.append([cell(value, number) for value in line])
    finally:
        sheet.close()
    book.save(path)


def _write_parquet(path: Path, rows: Iterable[Row]) -> None:
    import pyarrow
    from pyarrow import parquet

    def column_type(kinds: set[type]) -> type:
        """A Parquet column has one type, so a mixed one is text."""
        kinds = kinds - {type(None)} or kinds
        return float if kinds == {int, float} else str if len(kinds) > 1 else next(iter(kinds))

    header, lines = _table(rows)
    types = [column_type(kinds) for kinds in header.values()]
    arrow_types = [pyarrow.scalar(kind()).type for kind in types]
    schema = pyarrow.schema(zip(header, arrow_types, strict=True))
    with parquet.ParquetWriter(path, schema) as writer:
        while group := list(islice(lines, _PARQUET_GROUP_ROWS)):
            columns = [
                [None if value is None else kind(value) for value in values]
                for kind, values in zip(types, zip(*group, strict=True), strict=True)
            ]
            writer.write_table(pyarrow.table(columns, schema=schema))
