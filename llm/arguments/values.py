"""Reads a value, as JSON, YAML or a command line gives it, into a field's type."""

import json
import math
import os
import re
import types
import typing
from typing import Any

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a JSON object",
}


def without_none(annotation: Any) -> Any:
    if isinstance(annotation, types.UnionType):
        return next(kind for kind in typing.get_args(annotation) if kind is not type(None))
    return annotation


def describe(annotation: Any) -> str:
    kind = without_none(annotation)
    if typing.get_origin(kind) is list:
        return f"a list, each item {describe(typing.get_args(kind)[0])}"
    return _NAMES[typing.get_origin(kind) or kind]


def convert(value: Any, annotation: Any) -> Any:
    """Returns `value` as the annotated type. Raises ValueError where that would take a guess."""
    kind = without_none(annotation)
    origin = typing.get_origin(kind) or kind
    if origin is list:
        return [convert(item, typing.get_args(kind)[0]) for item in _items(value)]
    if origin is dict:
        value = json.loads(value) if isinstance(value, str) else value
        if isinstance(value, dict):
            return {key: _guess(item) for key, item in value.items()}
    elif origin is bool:
        if (word := str(value).strip().lower()) in _BOOLEANS:
            return _BOOLEANS[word]
    elif origin is str:
        if isinstance(value, str | os.PathLike) or type(value) in (int, float):
            return str(value)
    elif not isinstance(value, bool):
        return _number(value, origin)
    raise ValueError(value)


def is_array(text: str) -> bool:
    """Whether it is a JSON list, and not a token such as [PAD]."""
    return bool(re.match(r'\[\s*["\d\]-]', text))


def _number(value: Any, kind: type) -> float:
    if kind is int and isinstance(value, int):
        return value
    try:
        number = float(value)
    except (TypeError, OverflowError):
        raise ValueError(value) from None
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError(value)
    return kind(number)


def _items(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, str):
        return [value]
    if is_array(value):
        return json.loads(value)
    return [item.strip() for item in value.split(",") if item.strip()]


def _guess(value: Any) -> Any:
    """An object's items have no declared type, and YAML hands them over as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value
