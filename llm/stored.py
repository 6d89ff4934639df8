"""Helpers for the files that Sculler stores for itself: reading them back, and naming them."""

import hashlib
import json
from pathlib import Path
from typing import Any

import psutil

from llm.errors import InputError

# The format of `run.json`, which is written by `llm.reporting` and also read as a config.
RUN_FORMAT, RUN_VERSION = "sculler-run", 1


def read_json_object(file: Path) -> dict[str, Any]:
    """The file's JSON object. It is empty if the file is missing or holds anything else."""
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def read_versioned(file: Path, file_format: str | None, newest: int) -> dict[str, Any]:
    """Like `read_json_object`, for a file that names its format. Refuses a later version of it."""
    content = read_json_object(file)
    if content.get("format") != file_format:
        return {}
    if isinstance(version := content.get("version"), int) and version > newest:
        raise InputError(f"{file} was written by a newer Sculler. Upgrade to use it.")
    return content


def digest(text: str, length: int = 16) -> str:
    """A short hash, for cache keys and fingerprints. Checkpoints hold some, so it cannot change."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:length]


def may_change_unnoticed(file: Path) -> bool:
    """Whether the file is on tmpfs, where a write through a memory map leaves its times alone."""
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    return next((kinds[up] for up in file.resolve().parents if up in kinds), None) == "tmpfs"
