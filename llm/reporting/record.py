"""The format of `run.json`, and what it says about the code that ran."""

import functools
import importlib.metadata
import json
import platform
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from llm import __version__
from llm.arguments.paths import PACKAGE_DIR
from llm.hub.snapshots import cache_fallbacks, pinned_commits
from llm.outputs.row_files import finite
from llm.stored import RUN_FORMAT, RUN_VERSION, read_versioned

NAME = "run.json"
FORMAT, VERSION = RUN_FORMAT, RUN_VERSION

_PACKAGES = (
    "torch",
    "transformers",
    "peft",
    "accelerate",
    "tokenizers",
    "datasets",
    "numpy",
    "bitsandbytes",
)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def record_header(
    command: str, name: str, group: str | None, status: str, started: str
) -> dict[str, Any]:
    """The keys that every command's record starts with."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "command": command,
        "name": name,
        "group": group,
        "status": status,
        "started": started,
        "updated": now(),
        "code": describe_code(),
        "revisions": pinned_commits(),
        "read_from_cache": cache_fallbacks(),
    }


def read_record(folder: Path) -> dict[str, Any]:
    """The folder's run record. It is empty if the folder has none of ours."""
    return read_versioned(folder / NAME, FORMAT, VERSION)


def to_json(content: Any, indent: int | None = 2) -> str:
    """Strict JSON, which any reader takes: a number that is not finite becomes null."""
    return json.dumps(finite(content), indent=indent, ensure_ascii=False, default=str) + "\n"


@functools.cache
def describe_code() -> dict[str, Any]:
    """Cached, because installing a package during a run does not change the code that runs."""
    return {
        "sculler": __version__,
        "commit": _commit(),
        "packages": {name: _version(name) for name in _PACKAGES},
        "python": platform.python_version(),
        "executable": sys.executable,
        "os": platform.platform(),
    }


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _commit() -> str | None:
    """The commit of a clone or of a build, ending in `-dirty` if its files had been edited."""
    if (PACKAGE_DIR / "COMMIT").is_file():
        return (PACKAGE_DIR / "COMMIT").read_text().strip()
    if not (PACKAGE_DIR.parent / ".git").exists():
        return None
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.check_output(
            describe, cwd=PACKAGE_DIR, stderr=subprocess.DEVNULL, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
