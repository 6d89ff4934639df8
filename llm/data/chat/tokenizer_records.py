"""Reads the records of a tuning that Sculler keeps in a tokenizer's config."""

import copy
from typing import Any

from llm.errors import InputError


def saved_record(tokenizer: Any, key: str, version: int) -> dict[str, Any]:
    """The record under `key`, or an empty one. `version` is the newest that this code reads."""
    saved = tokenizer.init_kwargs.get(key) or {}
    if saved and saved["version"] > version:
        raise InputError("The tokenizer was saved by a newer Sculler. Upgrade to use it.")
    return saved


def copy_tokenizer(tokenizer: Any, settings_from: Any = None) -> Any:
    """A copy with a chat template and records of its own. The vocabulary is shared, not copied.

    They start as those of `settings_from`, by default the tokenizer itself.
    """
    source = tokenizer if settings_from is None else settings_from
    copied = copy.copy(tokenizer)
    copied.chat_template = copy.copy(source.chat_template)
    copied.init_kwargs = {
        **{key: value for key, value in tokenizer.init_kwargs.items() if not _is_record(key)},
        **{key: value for key, value in source.init_kwargs.items() if _is_record(key)},
    }
    return copied


def _is_record(key: str) -> bool:
    return key.startswith("sculler_")
