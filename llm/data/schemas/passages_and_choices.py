"""Reads what a row holds of its question besides the prompt: passages and choices."""

import itertools
import json
import math
import string
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from llm.data.formats.json_text import Number
from llm.data.formats.rows import RowError
from llm.data.schemas.values import as_structure, as_text

PASSAGE_KEYS = (
    *("passage", "passages", "contexts", "paragraph", "article", "document", "documents"),
    *("background", "table", "schema", "premise", "hypothesis"),
)
# A row may have two of these, such as a general `instruction` and its own `question`.
QUESTION_KEYS = ("instruction", "question", "query")
CHOICES_KEYS = ("choices", "options", "answer_choices", "endings")
_LETTERS = string.ascii_uppercase
_BEFORE_A_CHOICE = ("\n", ".", ". ", ")", ") ", ": ", "- ")


def text_or_json(value: Any, name: str) -> str:
    return _as_json(value) if isinstance(value, list | dict) else as_text(value, name)


def passage_text(value: Any, name: str) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    return text_or_json(value, name)


def choice_columns(row: Mapping[str, Any]) -> dict[str, str]:
    """The keys of choices that have a column each, such as `A` or `option_a`, by their letters."""
    for prefix in ("", "option_", "choice_"):
        if f"{prefix}a" in row and f"{prefix}b" in row:
            keys = {letter: prefix + letter.lower() for letter in _LETTERS}
            return dict(itertools.takewhile(lambda pair: pair[1] in row, keys.items()))
    return {}


def is_settings(value: Any) -> bool:
    """`options` may also be such as `{"temperature": 0.7}`."""
    return isinstance(value, dict) and any(
        len(str(key)) > 2 and not isinstance(item, str | list) for key, item in value.items()
    )


def choices_text(value: Any, name: str, prompt: str, reply: str) -> str:
    """A line for each choice, or nothing if the prompt lists them already."""
    if isinstance(value, str) and value.startswith(("[", "{")):  # a table's cell
        with suppress(RowError):
            value = as_structure(value, name)
    if not isinstance(value, list | dict):
        return "" if (text := as_text(value, name)) in prompt else text
    choices = _labelled(value, name)
    if all(any(mark + text in prompt for mark in _BEFORE_A_CHOICE) for text in choices.values()):
        return ""
    if reply.isdecimal() and reply not in (*choices, *choices.values()):
        raise RowError(
            f"its answer is {reply:.20}, and {name} may count from 0 or from 1. Write the answer "
            "as the choice's letter or text"
        )
    return "\n".join(f"{label}. {text}" for label, text in choices.items())


def _labelled(value: list[Any] | dict[str, Any], name: str) -> dict[str, str]:
    if isinstance(value, dict) and value.keys() == {"label", "text"}:  # as in ARC
        labels, texts = value["label"], value["text"]
        if not (isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts)):
            raise RowError(f"{name} must have a list of labels, and a text for each")
    elif isinstance(value, dict):
        labels, texts = list(value), list(value.values())
    elif all(isinstance(item, dict) and {"label", "text"} <= item.keys() for item in value):
        labels, texts = [item["label"] for item in value], [item["text"] for item in value]
    elif any(isinstance(item, dict) for item in value):
        raise RowError(
            f"{name} must be a list of texts. If it is not part of the question, set columns to "
            '{"choices": null}'
        )
    else:
        labels = list(_LETTERS if len(value) <= len(_LETTERS) else range(1, len(value) + 1))
        texts = value
    choices = {}
    for label, text in zip(labels, texts, strict=False):
        label, text = as_text(label, name), text_or_json(text, name)
        for own_label in (f"{label}. ", f"{label})", f"({label})"):
            text = text.removeprefix(own_label).lstrip(" ")
        choices[label] = text
    return choices


def _as_json(value: Any) -> str:
    """As `json.dumps` writes it, but a number keeps its spelling."""
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if isinstance(value, dict):
        pairs = (f"{_as_json(str(key))}: {_as_json(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, float) and math.isinf(value):
        raise RowError("it has an infinite number, which JSON cannot hold. Write it as text")
    if isinstance(value, Number):
        return value.text
    return json.dumps(value, ensure_ascii=False, default=str)
