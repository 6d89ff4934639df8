"""Reads a model's weights a layer at a time, so that the whole float model never has to fit."""

import io
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import redirect_stderr
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from llm.errors import InputError
from llm.weight_formats.huggingface import TensorFiles

_LAYER = re.compile(r".*?\.\d+\.")


class WeightReader:
    """Uses transformers' own loader, which knows each family's names and layouts on disk."""

    def __init__(self, source: str, **hub: Any) -> None:
        self.source = source
        self._tensor_files = TensorFiles(source, **hub)
        self.files = self._tensor_files.files
        self.layers: dict[str, list[str]] = defaultdict(list)
        for key in self._tensor_files.places:
            layer = _LAYER.match(key)
            self.layers[layer[0] if layer else key.rpartition(".")[0]].append(key)

    def fill(self, model: Any, only: Collection[str] | None = None) -> Iterator[list[str]]:
        """Puts each layer into a model on `meta`, in the model's dtypes, and yields its names.

        `only` limits it to these keys of `layers`.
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
                    "Check that the folder holds the files of one model."
                )
            filled = present - report.missing_keys
            yield [name for name in names if name in filled]

    def _tensors(self, model: Any, layer: str) -> dict[str, Tensor]:
        return {key: self._tensor_files.read(key) for key in self.layers[layer]}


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
