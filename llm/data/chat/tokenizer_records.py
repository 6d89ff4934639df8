"""Reads the records of a tuning that Sculler keeps in a tokenizer's config."""

from typing import Any

from llm.errors import InputError


def saved_record(tokenizer: Any, key: str, version: int) -> dict[str, Any]:
    """The record under `key`, or an empty one. `version` is the newest that this code reads."""
    saved = tokenizer.init_kwargs.get(key) or {}
    if saved and saved["version"] > version:
        raise InputError("The tokenizer was saved by a newer Sculler. Upgrade to use it.")
    return saved
