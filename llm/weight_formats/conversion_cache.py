"""Lets every command take a GGUF, Megatron or Qwen-1 model: it is converted once, into a cache."""

import logging
from pathlib import Path
from typing import Any

from llm import atomic
from llm.arguments.paths import cache_home
from llm.hub.snapshots import snapshot_at
from llm.stored import digest
from llm.weight_formats.detection import layout_of, open_model
from llm.weight_formats.gguf_reader import gguf_file_at
from llm.weight_formats.megatron.reader import iteration_of
from llm.weight_formats.shards import SHARD_SIZE

logger = logging.getLogger(__name__)

_VERSION = 1
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")


def convert_if_needed(source: str, weights: bool) -> str:
    """The source itself, unless it needs converting. Without `weights`, only the rest is made."""
    if layout_of(source) == "huggingface":
        return source
    folder = _root() / _key(source)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # A source may be private by its mode, by a folder above it or by a hub's gate.
    if folder.parent.stat().st_mode & 0o077:
        folder.parent.chmod(0o700)
    with atomic.locked(folder):
        has_settings = (folder / "config.json").exists()
        lacks_weights = weights and not any((folder / name).exists() for name in _WEIGHTS)
        if has_settings and not lacks_weights:
            return str(folder)
        model = open_model(source)
        atomic.remove_abandoned(folder)
        with atomic.staging(folder) as staged:
            if not has_settings:
                model.save_settings(staged)
                for remark in model.remarks:
                    logger.warning(remark)
            if lacks_weights:
                logger.info(
                    f"Converting {source} once, into {folder}. `sculler convert` keeps a copy."
                )
                model.save_weights(staged, SHARD_SIZE)
            for name in atomic.files_in(staged):
                (staged / name).chmod(0o600)
            atomic.publish(staged, folder, last=("config.json", *_WEIGHTS))
    return str(folder)


def is_converted(source: str) -> bool:
    return Path(source).parent == _root()


def _root() -> Path:
    return cache_home() / "models"


def _key(source: str) -> str:
    """It changes with any file of a folder, and with a hub repository's commit."""
    facts: list[Any] = [_VERSION]
    if file := gguf_file_at(folder := Path(source)):
        facts += [str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns]
    elif snapshot_at(folder):
        facts.append(str(folder / "config.json"))
    else:
        iteration = iteration_of(folder)
        files = (
            [*iteration.rglob("*"), *iteration.parent.glob("huggingface/*")]
            if iteration
            else folder.iterdir()
        )
        stats = ((file.resolve(), file.stat()) for file in sorted(files) if file.is_file())
        facts += [(str(file), stat.st_size, stat.st_mtime_ns) for file, stat in stats]
    return digest(str(facts), 32)
