"""Tables as Markdown and CSV. Users' text is escaped, so it is never markup or a formula."""

import csv
import io
from collections.abc import Iterator, Sequence

from llm.outputs.row_files import escape_formula
from llm.reporting.markdown import escaped, grid
from llm.reporting.tables import COLUMNS, Cell, Table


def markdown(tables: Sequence[Table]) -> str:
    blocks = []
    for table in tables:
        header = [column.title for column in table.columns]
        rows = [list(map(_markdown_cell, row)) for row in table.rows]
        blocks += [
            f"## {escaped(table.title)}",
            grid(header, rows, [bool(c.number_format) for c in table.columns]),
            "\n".join(f"- {escaped(note)}" for note in table.notes),
        ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def csv_files(tables: Sequence[Table]) -> dict[str, str]:
    """A file for each kind of table, with unrounded numbers and their protocols."""
    files = {}
    for kind, columns in COLUMNS.items():
        writer = csv.writer(buffer := io.StringIO())
        ranked = [column for column in columns if column.better]
        more = (f"{column.title}: {part}" for column in ranked for part in ("detail", "protocol"))
        writer.writerow(["Group", *(column.title for column in columns), *more])
        for table in (table for table in tables if table.kind == kind):
            writer.writerows(_csv_rows(table))
        files[f"{kind.lower()}.csv"] = "\ufeff" + buffer.getvalue()  # or Excel misreads UTF-8
    return files


def _csv_rows(table: Table) -> Iterator[list[object]]:
    columns = COLUMNS[table.kind]
    for row in table.rows:
        found = {column.key: cell for column, cell in zip(table.columns, row, strict=True)}
        cells = [found.get(column.key, Cell()) for column in columns]
        ranked = [cell for column, cell in zip(columns, cells, strict=True) if column.better]
        yield [
            escape_formula(table.group),
            *(escape_formula(cell.text) if cell.value is None else cell.value for cell in cells),
            *(escape_formula(text) for cell in ranked for text in (cell.detail, cell.protocol)),
        ]


def _markdown_cell(cell: Cell) -> str:
    text = f"**{cell.text}**" if cell.is_best else escaped(cell.text)
    detail = cell.detail if cell.detail.startswith("±") else f"({cell.detail})"
    mark = f" \\[{cell.mark}\\]" if cell.mark else ""
    return f"{text}{mark} {detail}" if cell.detail else f"{text}{mark}"
