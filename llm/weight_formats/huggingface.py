"""Reads a Hugging Face model's tensors one at a time, and presents other layouts the same way."""

import functools
import json
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from llm.hub.snapshots import find_file
from llm.weight_formats.older_readers import add_older_config_keys, add_older_tokenizer_keys
from llm.weight_formats.shards import write_shards

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# Opening a file parses its whole header, so the last few stay open. A layer may span several.
_OPEN_FILES = 16


def read_json(source: str, name: str) -> Any:
    """The content of a model's JSON file, or an empty dict if it has none by that name."""
    file = find_file(source, name)
    return json.loads(file.read_bytes()) if file else {}


class TensorFiles:
    def __init__(self, source: str) -> None:
        self._unpickle = functools.lru_cache(1)(_unpickle)
        self._open = functools.lru_cache(_OPEN_FILES)(_open)
        self.files = _find_files(source)
        self.places = {key: file for file in self.files for key in self._keys(file)}

    def read(self, key: str) -> Tensor:
        if (file := self.places[key]).suffix != ".safetensors":
            return self._unpickle(file)[key]
        return self._open(file).get_tensor(key)

    def _keys(self, file: Path) -> Iterable[str]:
        return self._open(file).keys() if file.suffix == ".safetensors" else self._unpickle(file)


def _open(file: Path) -> Any:
    """Not mapped, since the pages of a mapped file stay in the process's memory."""
    return safe_open(file, "pt", backend="pread")


def _unpickle(file: Path) -> dict[str, Tensor]:
    return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))


def _find_files(source: str) -> list[Path]:
    for name in _WEIGHTS:
        if (file := Path(source, name)).is_file():
            return [file]
        if (index := Path(source, f"{name}.index.json")).is_file():
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return [Path(source, shard) for shard in shards]
    raise FileNotFoundError(f"it has no {' or '.join(_WEIGHTS)}")


@dataclass
class LazyModel:
    """A Llama- or Qwen2-shaped model under transformers' names. No weight is read until asked."""

    config: Any
    names: Callable[[], Sequence[str]]
    read: Callable[[str], Tensor]
    tokenizer: Any = None
    generation: Any = None
    # Warnings for the user.
    remarks: list[str] = field(default_factory=list)
    # Its arguments, if it is Megatron's.
    megatron_args: dict[str, Any] = field(default_factory=dict)

    def save_settings(self, folder: Path) -> None:
        for part in filter(lambda part: part is not None, (self.tokenizer, self.generation)):
            part.save_pretrained(folder)
        self.config.save_pretrained(folder)
        add_older_config_keys(folder)
        if self.tokenizer is not None:
            add_older_tokenizer_keys(folder)

    def save_weights(self, folder: Path, limit: int, progress: Callable[..., Any] = iter) -> int:
        """Rows past the vocabulary are padding, and are left out. Returns the number of shards."""

        def trimmed(name: str) -> Tensor:
            tensor = self.read(name)
            return (tensor[: self.config.vocab_size] if name in ENDS else tensor).clone()

        return write_shards(
            ((name, trimmed(name)) for name in progress(self.names())), folder, limit
        )


EMBEDDING, HEAD = ENDS = ("model.embed_tokens.weight", "lm_head.weight")
