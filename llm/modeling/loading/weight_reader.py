"""Reads a model's weights a layer at a time, so that the whole float model never has to fit."""

import io
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
)
from transformers.modeling_utils import LoadStateDictConfig

from llm.errors import InputError
from llm.weight_formats.huggingface import TensorFiles

_LAYER = re.compile(r".*?\.\d+\.")
# Constants that older versions of transformers saved, and that every reader now computes.
_OBSOLETE = re.compile(r"\.(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$")

# The loader's settings, and for each layer of the files the path of its module in the model.
_Plan = tuple[LoadStateDictConfig, dict[str, str]]


class WeightReader:
    """Uses transformers' own loader, which knows each family's names and layouts on disk."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._tensor_files = TensorFiles(source)
        self.files = self._tensor_files.files
        self.layers = self._by_layer(self._tensor_files.places)
        self._plans: WeakKeyDictionary[Any, _Plan] = WeakKeyDictionary()

    def fill(self, model: Any, only: Collection[str] | None = None) -> Iterator[list[str]]:
        """Puts each layer into a model on `meta`, in the model's dtypes, and yields its names.

        `only` limits it to these keys of `layers`.
        """
        if model not in self._plans:
            self._plans[model] = self._plan(model)
        settings, paths = self._plans[model]
        for layer in sorted(self.layers if only is None else only, key=lambda n: (len(n), n)):
            names = list(_state_of(model, paths[layer]))
            tensors = self._tensors(model, self.layers[layer])
            # stderr would get a progress bar for each layer.
            with _showing_only(model, paths[layer]) as present, redirect_stderr(io.StringIO()):
                report, _ = convert_and_load_state_dict_in_model(model, tensors, settings)
            del tensors
            if unfit := [name for name, *_ in report.mismatched_keys] + [*report.conversion_errors]:
                raise InputError(
                    f"{self.source}: {unfit[0]} does not have the shape that config.json gives it. "
                    "Check that the folder holds the files of one model."
                )
            filled = present - report.missing_keys
            yield [name for name in names if name in filled]

    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Every tensor as the files have it. A value is read from disk only when it is used."""
        return ((key, self._tensor_files.read(key)) for key in self._tensor_files.places)

    def model_names(self, model: Any) -> dict[str, str | None]:
        """For each tensor in the files, the model's tensor that it is loaded into, or None."""
        return self._match(model)[0]

    def unused_keys(self, model: Any) -> list[str]:
        """The tensors in the files that the model has no place for."""
        names = self.model_names(model)
        return [key for key, name in names.items() if name is None and not _OBSOLETE.search(key)]

    def read_unused(self, keys: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        for layer in self._by_layer(keys).values():
            yield from self._tensors(None, layer).items()

    def restore_names_on_saving(self, model: Any, split_experts: bool = False) -> None:
        """Makes a model that was built empty save its tensors under these files' names.

        With `split_experts`, an MoE's experts are saved one by one even if the files fuse them.
        """
        model._weight_conversions = [
            conversion
            for conversion in self._match(model)[1]
            if conversion.was_used() or (split_experts and isinstance(conversion, WeightConverter))
        ]

    def _plan(self, model: Any) -> _Plan:
        """Where a layer's tensors do not all go into one numbered module, its path is the root."""
        names, paths = self.model_names(model), {}
        for layer, keys in self.layers.items():
            found = (_LAYER.match(names[key] or "") for key in keys if not _OBSOLETE.search(key))
            prefixes = {each[0] if each else "" for each in found}
            paths[layer] = prefixes.pop().removesuffix(".") if len(prefixes) == 1 else ""
        settings = LoadStateDictConfig(
            weight_mapping=get_model_conversion_mapping(model),
            dtype=model.dtype,
            dtype_plan=model._get_dtype_plan(model.dtype),
        )
        return settings, paths

    def _match(self, model: Any) -> tuple[dict[str, str | None], list[Any]]:
        """Renames each key as transformers' loader does. Also returns the conversions it tried."""
        state, conversions = model.state_dict(), get_model_conversion_mapping(model)
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        names = {}
        for key in self._tensor_files.places:
            plain = self._float_key(key)
            name, _ = rename_source_key(
                plain, renamings, converters, model.base_model_prefix, state
            )
            names[key] = next((each for each in (name, plain) if each in state), None)
        return names, conversions

    def _float_key(self, key: str) -> str:
        """The name of the float tensor that this one is, or is a part of."""
        return key

    def _tensors(self, model: Any, keys: Iterable[str]) -> dict[str, Tensor]:
        """`model` is None for tensors that it has no place for."""
        return {key: self._tensor_files.read(key) for key in keys}

    def _by_layer(self, keys: Iterable[str]) -> dict[str, list[str]]:
        layers = defaultdict(list)
        for key in keys:
            layer = _LAYER.match(key)
            layers[layer[0] if layer else self._float_key(key).rpartition(".")[0]].append(key)
        return layers


def _state_of(model: Any, path: str) -> dict[str, Tensor]:
    return model.get_submodule(path).state_dict(prefix=f"{path}." if path else "")


@contextmanager
def _showing_only(model: Any, path: str) -> Iterator[set[str]]:
    """transformers' loader lists the whole model on each call, which would take quadratic time.

    Inside this block, the model lists only one module's tensors. Their names are yielded.
    """
    state, buffers = _state_of(model, path), list(model.get_submodule(path).named_buffers(path))
    with patch.multiple(model, state_dict=lambda: state, named_buffers=lambda: buffers):
        yield set(state)


def find_module(model: Any, path: str) -> nn.Module | None:
    """None if there is no model, or it has no such module."""
    try:
        return model.get_submodule(path) if model else None
    except AttributeError:
        return None


def take_tensor(model: Any, name: str) -> Tensor:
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
            "would be left random. Use a complete causal language model."
        )
