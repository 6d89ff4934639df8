"""Tables and charts as one HTML page, which needs no other file and no network."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from llm.reporting.charts import COLORS, charts_of
from llm.reporting.tables import Cell, Table

_INSTRUCTIONS = (
    "<p>Click a heading to sort. Point at a row to find it in the charts, and click its name to "
    "hide it there. The best values are bold.</p>"
)


def html(tables: Sequence[Table], sections: Sequence[str] = ()) -> str:
    """`sections` are HTML already, and follow the tables of runs."""
    style, script = (Path(__file__).with_suffix(end).read_text("utf-8") for end in (".css", ".js"))
    # Should escaping ever fail, the browser still runs nothing but this script.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            f"<title>Sculler report</title><style>{style}</style>",
            "<h1>Sculler report</h1>",
            _INSTRUCTIONS if tables else "",
            *(line for table in tables for line in _section(table)),
            *sections,
            f"<script>{script}</script></html>\n",
        ]
    )


def _section(table: Table) -> Iterator[str]:
    yield f"<section><h2>{escape(table.title)}</h2>"
    # A column that is the same in every row moves above the table, to leave room for the results.
    columns = dict(zip(table.columns, zip(*table.rows, strict=True), strict=True))
    constant = {
        column: cells[0].text
        for column, cells in list(columns.items())[1:]
        if not column.better and len(set(cells)) == 1 and len(cells) > 1
    }
    if facts := [f"{column.title}: {escape(text)}" for column, text in constant.items() if text]:
        yield f"<p>{' &middot; '.join(facts)}</p>"
    columns = {column: cells for column, cells in columns.items() if column not in constant}
    yield '<div class="scroll"><table><thead><tr>'
    for column in columns:
        kind = f' class="number" data-better="{column.better}"' if column.number_format else ""
        yield f"<th{kind}><button>{column.title}</button></th>"
    yield "</tr></thead><tbody>"
    for number, (name, *cells) in enumerate(zip(*columns.values(), strict=True)):
        first = (
            f'<th scope="row"><button class="c{number % COLORS}">{escape(name.text)}</button></th>'
        )
        yield f'<tr data-run="{number}">{first}{"".join(map(_cell, cells))}</tr>'
    yield "</tbody></table></div>"
    yield f"<ul>{''.join(f'<li>{escape(note)}</li>' for note in table.notes)}</ul>"
    charts = list(charts_of(table))
    if qualities := list(dict.fromkeys(quality for quality, _ in charts if quality)):
        options = "".join(f"<option>{quality}</option>" for quality in qualities)
        yield f"<label>Quality <select>{options}</select></label>"
    yield '<div class="charts">'
    for quality, chart in charts:
        hidden = "" if quality in ("", *qualities[:1]) else " hidden"
        yield f'<figure data-quality="{quality}"{hidden}>{chart}</figure>'
    yield "</div></section>"


def _cell(cell: Cell) -> str:
    if cell.value is None:
        return f"<td>{escape(cell.text)}</td>"
    text = f"<b>{cell.text}</b>" if cell.is_best else cell.text
    text += f"<sup>{cell.mark}</sup>" if cell.mark else ""
    text += f"<small>{escape(cell.detail)}</small>" if cell.detail else ""
    facts = f'data-value="{cell.value}" data-mark="{cell.mark}" title="{escape(cell.protocol)}"'
    return f'<td class="number" {facts}>{text}</td>'
