"""Reads a value, as JSON, YAML or a command line gives it, into a field's type."""

import codecs
import math
import os
import re
import types
import typing
from typing import Any

from llm.arguments import limits
from llm.arguments.limits import LimitError, load_json
from llm.arguments.parsing.credentials import TOKEN_KEY
from llm.display import sanitized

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


def broken_rule(error: ValueError, annotation: Any) -> str:
    """What `convert` found wrong, as a clause."""
    return str(error) if isinstance(error, LimitError) else f"must be {describe(annotation)}"


def check_size(number: float) -> None:
    """The limits that every number has, beside those of its own field."""
    if isinstance(number, int):
        if abs(number) > limits.MAX_INTEGER:
            raise LimitError(f"must be at most {limits.MAX_INTEGER:.0e} in size")
    elif number and not limits.MIN_FLOAT <= abs(number) <= limits.MAX_FLOAT:
        raise LimitError(f"must be between {limits.MIN_FLOAT} and {limits.MAX_FLOAT} in size")


def check_count_or_fraction(number: float) -> None:
    if number > 1 and number != int(number):
        raise LimitError("must be a whole number, or a fraction below 1")


def check_text_encoding(name: str) -> None:
    try:
        "".encode(codecs.lookup(name).name)
    except (LookupError, ValueError):
        raise LimitError("must be a text encoding, such as gbk, big5 or cp1252") from None


def check_device_name(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|(gpu|cuda|npu|xpu)(:\d{1,4})?", name):
        raise LimitError("must be auto, cpu, gpu, cuda[:N], mps, npu or xpu")


def quoted(key: str, value: Any) -> str:
    """The start of an error about a key. It leaves out a value that may hold an access token."""
    try:
        shown = sanitized(repr(value))
    except (ValueError, RecursionError):  # too many digits, or too deep
        return key
    # `--push_to_hub TOKEN` is an easy mistake, and AI Studio's tokens look like any other word.
    is_private = re.search("hub|aistudio", key) or TOKEN_KEY.search(shown)
    return key if is_private else f"{key} = {shown:.80}"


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
        value = load_json(value) if isinstance(value, str) else value
        if isinstance(value, dict):
            return {key: _guess(item) for key, item in value.items()}
    elif origin is bool:
        if (word := str(value).strip().lower()) in _BOOLEANS:
            return _BOOLEANS[word]
    elif origin is str:
        if isinstance(value, str | os.PathLike) or type(value) in (int, float):
            return _text(str(value))
    elif not isinstance(value, bool):
        return _number(value, origin)
    raise ValueError(value)


def is_array(text: str) -> bool:
    """Whether it is a JSON list, and not a token such as [PAD]."""
    return bool(re.match(r'\[\s*["\d\]-]', text))


def _text(text: str) -> str:
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):  # the rest stand for a path's bytes
        raise LimitError("must not hold a null character, or half of a character")
    return text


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
        return load_json(value)
    return [item.strip() for item in value.split(",") if item.strip()]


def _guess(value: Any) -> Any:
    """An object's items have no declared type, and YAML hands them over as text."""
    try:
        return load_json(value) if isinstance(value, str) else value
    except LimitError:
        raise
    except ValueError:
        return value
