"""Reads a `run.json` as a config, so that `sculler finetune out/run.json` repeats that run."""

import logging
from pathlib import Path
from typing import Any

from llm.arguments.base import rules_of
from llm.arguments.compat.translation import Fields
from llm.arguments.hub import UPLOAD_FIELDS
from llm.arguments.paths import resolve_path
from llm.errors import InputError
from llm.stored import RUN_FORMAT, RUN_VERSION, read_versioned

logger = logging.getLogger(__name__)

# These publish, replace or run something, so only the user's own command can ask for them again.
_NOT_REPEATED = (*UPLOAD_FIELDS, "overwrite_output_dir", "trust_remote_code")


def read_run_record(name: str) -> dict[str, Any]:
    """It is empty if the file is not a run record."""
    path = resolve_path(name)
    return read_versioned(path, RUN_FORMAT, RUN_VERSION) if _starts_like_a_record(path) else {}


def recorded_config(name: str, fields: Fields) -> dict[str, Any] | None:
    """The keys that give the recorded run's arguments, or None if the file is not a run record."""
    if not (record := read_run_record(name)):
        return None
    arguments, given = record.get("arguments"), record.get("given", ())
    if not isinstance(arguments, dict) or arguments.keys() - fields.keys():
        raise InputError(
            f"{name} is the record of a `sculler {record.get('command')}` run, and this command "
            "does not have all of its arguments. Give it to that command."
        )
    # A key that was left at its default stays unset, since setting it can change what it implies.
    config = {
        key: value
        for key, value in arguments.items()
        if (key in given or value != fields[key].default) and not rules_of(fields[key]).secret
    }
    if config.get("weight_quantize_algo", "") is None:  # unset would mean the adapter's own
        config["weight_quantize_algo"] = "none"
    dropped = [key for key in _NOT_REPEATED if config.pop(key, None)]
    if dropped:
        logger.warning(f"{', '.join(dropped)}: not repeated from {name}. Add as flags if wanted.")
    for switch in UPLOAD_FIELDS.keys() & dropped:
        config = {key: value for key, value in config.items() if key not in UPLOAD_FIELDS[switch]}
    return config


def _starts_like_a_record(path: Path) -> bool:
    """A record may exceed a config's size limit, but no other file should be read whole."""
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        return RUN_FORMAT.encode() in file.read(256)
