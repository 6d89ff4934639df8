"""Reads the versioned JSON files that we save beside an adapter."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from llm.errors import InputError, first_line

Record = TypeVar("Record")


def read_record(
    file: Path, version: int, parse: Callable[[Any], Record], or_else: str = ""
) -> Record:
    """`version` is the newest that we read. `or_else` is another way out for a damaged file."""
    try:
        saved = json.loads(file.read_bytes())
        if saved["version"] <= version:
            return parse(saved)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{file} is damaged: {first_line(error)}. Restore it from a checkpoint of that "
            f"run{or_else}."
        ) from None
    raise InputError(f"{file} was written by a newer Sculler. Upgrade to use it.")
