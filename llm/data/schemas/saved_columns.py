"""Saves the training data's column maps with the tokenizer, so that `generate` reads rows alike."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from llm.arguments.paths import resolve_path
from llm.data.chat.tokenizer_records import saved_record
from llm.data.schemas.row_schema import RowSchema
from llm.stored import read_json_object

_SAVED_AS, _VERSION = "sculler_columns", 1


def save_columns(tokenizer: Any, spellings: Sequence[RowSchema]) -> None:
    tokenizer.init_kwargs.pop(_SAVED_AS, None)
    maps = [
        {"columns": dict(each.columns), "tags": dict(each.tags), "is_complete": each.is_complete}
        for each in spellings
        if each.columns or each.tags
    ]
    if maps:
        tokenizer.init_kwargs[_SAVED_AS] = {"version": _VERSION, "maps": maps}


def load_saved_columns(tokenizer: Any, result: str) -> list[RowSchema]:
    """`result` is the model or adapter. Version 0.1 saved the map only in run.json."""
    if saved := saved_record(tokenizer, _SAVED_AS, _VERSION):
        return [RowSchema(**each) for each in saved["maps"]]
    with suppress(ValueError, LookupError, TypeError):
        record = read_json_object(resolve_path(result) / "run.json")
        if record["trained"] and (columns := record["arguments"]["columns"]):
            return [RowSchema(columns)]
    return []
