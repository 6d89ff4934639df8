"""Saves the training data's column maps with the tokenizer, so that `generate` reads rows alike."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from llm.arguments.paths import locate
from llm.data.shapes import Spelling
from llm.data.tokenizer_records import saved_record

_SAVED_AS, _VERSION = "sculler_columns", 1


def save_columns(tokenizer: Any, spellings: Sequence[Spelling]) -> None:
    tokenizer.init_kwargs.pop(_SAVED_AS, None)
    maps = [
        {"columns": dict(each.columns), "tags": dict(each.tags), "is_complete": each.is_complete}
        for each in spellings
        if each.columns or each.tags
    ]
    if maps:
        tokenizer.init_kwargs[_SAVED_AS] = {"version": _VERSION, "maps": maps}


def tuned_columns(tokenizer: Any, result: str) -> list[Spelling]:
    """`result` is the model or adapter. One of version 0.1 has its map only in its run record."""
    if saved := saved_record(tokenizer, _SAVED_AS, _VERSION):
        return [Spelling(**each) for each in saved["maps"]]
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads((locate(result) / "run.json").read_bytes())
        if record["trained"] and (columns := record["arguments"]["columns"]):
            return [Spelling(columns)]
    return []
