"""Reads a model's weights a layer at a time, so that the whole float model never has to fit."""

import io
import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import cached_file

from llm.errors import InputError

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_LAYER = re.compile(r".*?\.\d+\.")


def find_file(source: str, name: str, **hub: Any) -> Path | None:
    """A file of a folder or of a hub repository, or None if it has none by that name."""
    path = cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub)
    return Path(path) if path else None


class WeightReader:
    """Uses transformers' own loader, which knows each family's names and layouts on disk."""

    def __init__(self, source: str, **hub: Any) -> None:
        self.source = source
        self.layers: dict[str, list[tuple[Path, str]]] = defaultdict(list)
        self._pickled: tuple[Path, dict[str, Tensor]] | None = None
        self.files = self._find_files(hub)
        for file in self.files:
            for key in self._keys(file):
                layer = _LAYER.match(key)
                self.layers[layer[0] if layer else key.rpartition(".")[0]].append((file, key))

    def fill(self, model: Any, only: Collection[str] | None = None) -> Iterator[list[str]]:
        """Puts each layer into a model on `meta`, in the model's dtypes, and yields its names.

        `only` are keys of `layers`.
        """
        names, mapping = list(model.state_dict()), get_model_conversion_mapping(model)
        settings = LoadStateDictConfig(
            weight_mapping=mapping, dtype=model.dtype, dtype_plan=model._get_dtype_plan(model.dtype)
        )
        for layer in sorted(self.layers if only is None else only, key=lambda n: (len(n), n)):
            tensors = self._tensors(model, layer)
            present = model.state_dict().keys()
            with redirect_stderr(io.StringIO()):  # it would draw a progress bar for each layer
                report, _ = convert_and_load_state_dict_in_model(model, tensors, settings)
            del tensors
            if unfit := [name for name, *_ in report.mismatched_keys] + [*report.conversion_errors]:
                raise InputError(
                    f"{self.source}: {unfit[0]} does not have the shape that config.json gives it. "
                    "Check that the folder holds one whole model."
                )
            filled = present - report.missing_keys
            yield [name for name in names if name in filled]

    def _tensors(self, model: Any, layer: str) -> dict[str, Tensor]:
        return {key: self._read(file, key) for file, key in self.layers[layer]}

    def _find_files(self, hub: dict[str, Any]) -> list[Path]:
        for name in _WEIGHTS:
            if file := find_file(self.source, name, **hub):
                return [file]
            if index := find_file(self.source, f"{name}.index.json", **hub):
                shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                return [Path(cached_file(self.source, shard, **hub)) for shard in shards]
        raise FileNotFoundError(f"it has no {' or '.join(_WEIGHTS)}")

    def _keys(self, file: Path) -> list[str]:
        if file.suffix != ".safetensors":
            return list(self._unpickle(file))
        with safe_open(file, "pt") as tensors:
            return list(tensors.keys())

    def _read(self, file: Path, key: str) -> Tensor:
        if file.suffix != ".safetensors":
            return self._unpickle(file)[key]
        # Opened for each tensor, since the pages of an open file stay in the process's memory.
        with safe_open(file, "pt") as tensors:
            return tensors.get_tensor(key)

    def _unpickle(self, file: Path) -> dict[str, Tensor]:
        if self._pickled is None or self._pickled[0] != file:
            tensors = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
            self._pickled = file, tensors
        return self._pickled[1]


def take(model: Any, name: str) -> Tensor:
    """Takes a tensor that was just read out of the model. A weight goes back to `meta`."""
    path, _, field = name.rpartition(".")
    tensor = getattr(module := model.get_submodule(path), field)
    if isinstance(tensor, nn.Parameter):
        setattr(module, field, nn.Parameter(tensor.to("meta"), requires_grad=False))
    return tensor.detach()


def check_complete(source: str, missing: list[str]) -> None:
    if missing:
        raise InputError(
            f"{source} lacks {len(missing)} of the model's weights, such as {missing[0]}, which "
            "would start at random. Use a complete causal language model."
        )
