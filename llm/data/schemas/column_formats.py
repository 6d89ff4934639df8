"""Builds a part of a row from several columns, as in `{"prompt": "{subject}\\n{body}"}`.

A field may reach into an object or a list, as `{answers.text.0}` does. Nothing is evaluated, and
the columns' own text is never read as a format.
"""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

from llm.data.formats.rows import RowError
from llm.data.schemas.passages_and_choices import text_or_json
from llm.data.schemas.values import as_structure, normalize_key

# As in Python, a doubled brace is a brace. So is one around a quote, which JSON has.
_FIELD = re.compile(r'\{\{|\}\}|\{([^{}"\n]+)\}')


@functools.lru_cache(256)
def fields_of(column: str) -> tuple[str, ...]:
    """The fields of a format string, or none for a plain column name."""
    return tuple(filter(None, _FIELD.findall(column)))


def source_key(field: str, keys: Collection[str]) -> str | None:
    """The row's key that a field reads, if the row has one."""
    return next(
        (key for key in map(normalize_key, (field, field.split(".")[0])) if key in keys), None
    )


def format_columns(template: str, row: Mapping[str, Any]) -> str | None:
    """The text, or None if every field is empty. `row` includes the keys of its empty cells."""
    values = {field: _field_text(field, row) for field in fields_of(template)}
    if not any(text.strip() for text in values.values()):
        return None
    parts, open_braces = [], 0
    for match in re.finditer(rf"{_FIELD.pattern}|[{{}}]|[^{{}}]+", template):
        text = match[0]
        if match[1]:
            parts.append(values[match[1]])
        elif text == "{{" or (text == "}}" and open_braces < 2):
            parts.append(text[0])
        else:  # in JSON that is written with single braces, `}}` closes two objects
            parts.append(text)
            open_braces += text.count("{") - text.count("}")
    return "".join(parts)


def _field_text(field: str, row: Mapping[str, Any]) -> str:
    if (key := source_key(field, row)) is None:
        raise RowError(
            f"`columns` has the field {{{field:.60}}}, and the row has no such key. It has "
            f"{', '.join(row):.200}. To write a brace as text, double it"
        )
    value = row[key]
    for step in [] if key == normalize_key(field) else field.split(".")[1:]:
        if value is None:
            break
        value = as_structure(value, f"`{key}`")
        try:
            value = value[int(step) if isinstance(value, list) else step]
        except (LookupError, TypeError, ValueError):
            raise RowError(f"`{key}` has no {step!r:.40}, which {{{field:.60}}} asks for") from None
    return "" if value is None else text_or_json(value, f"`{key}`")
