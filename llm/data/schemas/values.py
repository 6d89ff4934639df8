"""Reads a row's keys and values, whichever way its file spelt them."""

import ast
import datetime
import decimal
import functools
import json
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

from llm.data.formats.json_text import Number, parse_json
from llm.data.formats.rows import RowError, UnsavedFormula, check_depth

_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")


@functools.lru_cache(4096)
def normalize_key(key: str) -> str:
    """A key or a column's name, whatever its case and spacing."""
    key = unicodedata.normalize("NFKC", key).strip(" \t\r\n\ufeff\u200b")
    return re.sub(r"[\s-]+", "_", key.lower())


def with_normalized_keys(record: Mapping[str, Any]) -> dict[str, Any]:
    """The record without its missing values."""
    given = {key: value for key, value in record.items() if value is not None}
    plain = {normalize_key(key): value for key, value in given.items()}
    if len(plain) < len(given):
        ((twice, _),) = Counter(map(normalize_key, given)).most_common(1)
        raise RowError(f"it has two keys that read as {twice!r:.40}. Rename one")
    return plain


def as_text(value: Any, name: str) -> str:
    if isinstance(value, UnsavedFormula):
        raise RowError(
            f"{name} is the formula {value!r:.40}, and has no saved value. Save the workbook in "
            "Excel to compute it, or as CSV if it is text"
        )
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.text
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    shown = "missing" if value is None else f"{json.dumps(value, default=str):.40}"
    raise RowError(f"{name} must be text, and is {shown}. Write it as one string")


def as_structure(value: Any, name: str) -> Any:
    """A list or an object, which a table's cell holds as JSON or as Python prints it."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value.strip())
    except RowError as error:
        # pandas prints an array without commas, and Python would join its strings silently.
        if not re.search(r"'\s*'", _STRING.sub("'", value)):
            try:
                with warnings.catch_warnings(action="ignore"):
                    literal = ast.literal_eval(value.strip())
                check_depth(literal)
                return json.loads(json.dumps(literal))
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                pass
        raise RowError(f"{name} is text, and {str(error).removeprefix('it ')}") from None
