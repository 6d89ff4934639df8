"""The page's sections on task scores: their tables, and lists of rows that can be filtered."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

from llm.reporting.task_tables import TaskTable

# More would make the page slow to open. The CSV file beside it has every row.
_MAX_ROWS, _MAX_CELL_CHARACTERS = 1000, 2000
# A column with few distinct values gets a menu.
_MENU_COLUMNS, _MAX_MENU_ITEMS = ("change", "reference", "prediction"), 50


def task_section(
    title: str, tables: Iterable[TaskTable], rows_title: str, rows: Sequence[dict[str, Any]]
) -> str:
    parts = [f'<article><h2>{escape(title)}</h2><div class="cards">']
    parts += (line for table in tables for line in _table(table))
    parts.append("</div>")
    if rows:
        parts += _row_list(rows_title, rows)
    return "\n".join([*parts, "</article>"])


def _table(table: TaskTable) -> Iterator[str]:
    def kind(column: int) -> str:
        return ' class="number"' if column >= table.text_columns else ""

    yield f'<div><h3>{escape(table.title)}</h3><div class="scroll"><table><thead><tr>'
    yield "".join(f"<th{kind(n)}>{escape(name)}</th>" for n, name in enumerate(table.header))
    yield "</tr></thead><tbody>"
    for number, row in enumerate(table.rows, 1):
        styles = _shades(row, number) if table.is_matrix else [""] * len(row)
        cells = (f"<td{kind(n)}{styles[n]}>{escape(text)}</td>" for n, text in enumerate(row))
        yield f"<tr>{''.join(cells)}</tr>"
    yield f"</tbody></table></div><p>{escape(table.note)}</p></div>"


def _shades(row: list[str], diagonal: int) -> list[str]:
    """Colours a confusion matrix's row by each cell's share: green if right, and red if wrong."""
    counts = [0, *(int(text.replace(",", "")) for text in row[1:])]
    return [
        f' style="background: hsl({140 if n == diagonal else 0} 60% 50% / '
        f'{0.1 + 0.4 * count / sum(counts):.2f})"'
        if count
        else ""
        for n, count in enumerate(counts)
    ]


def _row_list(title: str, rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    shown = [{key: _cell_text(value) for key, value in row.items()} for row in rows[:_MAX_ROWS]]
    columns = [key for key in shown[0] if any(row[key] for row in shown)]
    yield f'<div class="rows"><h3>{escape(title)}</h3><p class="filters">'
    yield '<label>Search <input type="search"></label>'
    for number, column in enumerate(columns):
        values = sorted({row[column] for row in shown})
        if column in _MENU_COLUMNS and 1 < len(values) <= _MAX_MENU_ITEMS:
            options = "".join(
                f'<option value="{escape(value)}">{escape(value[:40])}</option>' for value in values
            )
            menu = f'<select data-column="{number}"><option>all</option>{options}</select>'
            yield f"<label>{column.title()} {menu}</label>"
    rest = f" ({len(rows):,} in the CSV file)" if len(rows) > len(shown) else ""
    yield f"<span><output>{len(shown)}</output> of {len(shown):,} rows{rest}</span></p>"
    yield '<div class="scroll"><table><thead><tr>'
    yield "".join(f"<th>{column}</th>" for column in columns) + "</tr></thead><tbody>"
    for row in shown:
        yield f"<tr>{''.join(f'<td>{escape(row[column])}</td>' for column in columns)}</tr>"
    yield "</tbody></table></div></div>"


def _cell_text(value: object) -> str:
    text = "" if value is None else str(value)
    return text if len(text) <= _MAX_CELL_CHARACTERS else f"{text[:_MAX_CELL_CHARACTERS]}..."
