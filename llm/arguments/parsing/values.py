"""Reads a value, as JSON, YAML or a command line gives it, into a field's type."""

import codecs
import contextlib
import enum
import math
import os
import re
import types
import typing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm.arguments import limits
from llm.arguments.limits import LimitError, load_json
from llm.arguments.parsing.credentials import TOKEN_KEY
from llm.display import sanitized

if TYPE_CHECKING:
    JsonObject = dict[str, Any]
else:
    # HfArgumentParser calls a field's type on the flag's text. This one returns the text as it is.
    JsonObject = typing.NewType("JsonObject", dict[str, Any])

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    dict: "a JSON object",
}


def alternatives(annotation: Any) -> list[Any]:
    """The types in a union, without None. Any other type is its own only alternative."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    kinds = typing.get_args(annotation) if is_union else (annotation,)
    return [getattr(kind, "__supertype__", kind) for kind in kinds if kind is not type(None)]


def without_none(annotation: Any) -> Any:
    """The type of an optional field. For a wider union it is Any."""
    kind, *others = alternatives(annotation)
    return Any if others else kind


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
    return " or ".join(map(_describe_one, alternatives(annotation)))


def _describe_one(kind: Any) -> str:
    origin = typing.get_origin(kind) or kind
    if origin in (list, tuple):
        return f"a list, each item {describe(_item_type(kind))}"
    if choices := _choices(kind):
        return f"one of {', '.join(choices)}"
    return _NAMES.get(origin, "a value")


def convert(value: Any, annotation: Any) -> Any:
    """Returns `value` as the annotated type. Raises ValueError where that would take a guess.

    A union's types are tried in order. A type that text cannot spell takes the value as it is.
    """
    *first, last = alternatives(annotation)
    for kind in first:
        with contextlib.suppress(ValueError):
            return _convert_one(value, kind)
    return _convert_one(value, last)


def _convert_one(value: Any, kind: Any) -> Any:
    origin = typing.get_origin(kind) or kind
    if origin in (list, tuple):
        return origin(convert(item, _item_type(kind)) for item in _items(value))
    if origin is dict:
        value = load_json(value) if isinstance(value, str) else value
        if isinstance(value, dict):
            return {key: _guess(item) for key, item in value.items()}
    elif origin is bool:
        if (word := str(value).strip().lower()) in _BOOLEANS:
            return _BOOLEANS[word]
    elif origin in (str, Path):
        if isinstance(value, str | os.PathLike) or type(value) in (int, float):
            return origin(_text(str(value)))
    elif origin in (int, float):
        if not isinstance(value, bool):
            return _number(value, origin)
    elif choices := _choices(kind):
        if (word := str(getattr(value, "value", value))) in choices:
            return choices[word]
    else:
        return _guess(value)
    raise ValueError(value)


def _item_type(kind: Any) -> Any:
    return next(iter(typing.get_args(kind)), Any)


def _choices(kind: Any) -> dict[str, Any]:
    """The values of a Literal or an Enum, by the text that spells each."""
    if isinstance(kind, enum.EnumType):
        return {str(member.value): member for member in kind}  # type: ignore[var-annotated]
    is_literal = typing.get_origin(kind) is typing.Literal
    return {str(choice): choice for choice in typing.get_args(kind)} if is_literal else {}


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
