"""Writes rows of results in the format that a file's name says. Spreadsheet cells stay text."""

import csv
import io
import json
import math
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llm.errors import InputError

Row = dict[str, Any]

# Formats with a column for each key. `.json` is one list, and any other name gets JSON Lines.
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_MAX_CELL_CHARACTERS, _MAX_SHEET_ROWS, _MAX_EXACT_INTEGER = 32_767, 1_048_575, 10**15
# What XML cannot hold, and text that looks like the escape which Excel uses for that.
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES


def write_rows(path: Path, rows: Sequence[Row]) -> None:
    """In a table, a list or an object becomes JSON text."""
    suffix = path.suffix.lower()
    if suffix in _DELIMITERS:
        path.write_bytes(csv_text(rows, _DELIMITERS[suffix]).encode())
    elif suffix == ".xlsx":
        _write_excel(path, rows)
    elif suffix == ".parquet":
        _write_parquet(path, rows)
    elif suffix == ".json":
        path.write_text("[\n" + ",\n".join(map(json_text, rows)) + "\n]\n", "utf-8")
    else:
        path.write_text(json_lines(rows), "utf-8")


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


def json_lines(rows: Sequence[Row]) -> str:
    return "".join(f"{json_text(row)}\n" for row in rows)


def csv_text(rows: Sequence[Row], delimiter: str = ",") -> str:
    header, cells = _table(rows)
    writer = csv.writer(buffer := io.StringIO(), delimiter=delimiter)
    for line in (header, *cells):
        writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in line)
    return "\ufeff" + buffer.getvalue()  # without the mark, Excel misreads UTF-8


def escape_formula(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run. A signed number is safe."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text[:1] in ("\t", "\r")
    return f"'{text}" if is_formula and not re.fullmatch(r"[-+]\d+(\.\d+)?", text) else text


def _table(rows: Sequence[Row]) -> tuple[list[str], list[list[Any]]]:
    header = list(dict.fromkeys(key for row in rows for key in row))
    return header, [[_cell(row.get(key)) for key in header] for row in rows]


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return json_text(value)
    if isinstance(value, int) and abs(value) >= _MAX_EXACT_INTEGER:
        return str(value)  # Excel would round a long id
    return finite(value) if isinstance(value, str | int | float | None) else str(value)


def _write_excel(path: Path, rows: Sequence[Row]) -> None:
    from openpyxl import Workbook

    header, cells = _table(rows)
    if len(cells) > _MAX_SHEET_ROWS:
        raise InputError(f"An Excel sheet holds {_MAX_SHEET_ROWS:,} rows. Write a .csv file.")
    book = Workbook()
    for number, line in enumerate([header, *cells], 1):
        for column, value in enumerate(line, 1):
            cell = book.worksheets[0].cell(number, column)
            if isinstance(value, str):
                text = _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", value)
                if len(text) > _MAX_CELL_CHARACTERS:
                    raise InputError(
                        f"Row {number - 1:,} has a text of {len(text):,} characters, and an Excel "
                        f"cell holds {_MAX_CELL_CHARACTERS:,}. Write a .csv or .jsonl file."
                    )
                cell.value, cell.data_type = text, "s"  # never a formula
            else:
                cell.value = value
    book.save(path)


def _write_parquet(path: Path, rows: Sequence[Row]) -> None:
    import pyarrow
    from pyarrow import parquet

    header, cells = _table(rows)
    columns = {}
    for name, values in zip(header, zip(*cells, strict=True), strict=True):
        kinds = set(map(type, values)) - {type(None)}
        is_mixed = len(kinds) > 1 and kinds != {int, float}  # a Parquet column has one type
        columns[name] = [str(v) if is_mixed and v is not None else v for v in values]
    parquet.write_table(pyarrow.table(columns), path)
