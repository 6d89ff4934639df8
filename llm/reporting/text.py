"""Tables as Markdown and CSV. Users' text is escaped, so it is never markup or a formula."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

from llm.display import pad_cells
from llm.reporting.tables import COLUMNS, Cell, Table

# An underscore inside a word means nothing to Markdown.
_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")


def escaped(text: str) -> str:
    """Text for Markdown: on one line, with no markup and no terminal control characters."""
    return _SPECIAL.sub(r"\\\g<0>", "".join(char if char.isprintable() else " " for char in text))


def grid(header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[bool] = ()) -> str:
    """A Markdown table of cells that are escaped already, aligned to be read as it is."""
    sides = list(right) or [False] * len(header)
    lines = pad_cells([header, ["--:" if is_right else "---" for is_right in sides], *rows], sides)
    lines[1] = [cell.replace(" ", "-") for cell in lines[1]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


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
            _escape_formula(table.group),
            *(_escape_formula(cell.text) if cell.value is None else cell.value for cell in cells),
            *(_escape_formula(text) for cell in ranked for text in (cell.detail, cell.protocol)),
        ]


def _escape_formula(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return (
        f"'{text}"
        if text.lstrip().startswith(("=", "+", "-", "@")) or text[:1] in ("\t", "\r")
        else text
    )


def _markdown_cell(cell: Cell) -> str:
    text = f"**{cell.text}**" if cell.is_best else escaped(cell.text)
    detail = cell.detail if cell.detail.startswith("±") else f"({cell.detail})"
    mark = f" \\[{cell.mark}\\]" if cell.mark else ""
    return f"{text}{mark} {detail}" if cell.detail else f"{text}{mark}"
