"""Which weights an adapter was trained on, and whether a model still has them.

A checksum would change with a cast or with quantization, although the base model is still the same
one. So we record a few values of each weight, sampled while the model loads.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llm.errors import InputError
from llm.hub.snapshots import find_file
from llm.modeling.loading.records import read_record
from llm.modeling.multimodal import text_only_name
from llm.modeling.structure import embedding_and_head_names
from llm.stored import digest

NAME, VERSION = "base_weights.json", 1

Samples = dict[str, list[float]]

# The sampled rows are part of the file format. They stay the same if the vocabulary grows.
_ROWS = (0, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144, 233, 377, 610, 987, 1597, 2584, 4181, 6765)
_COLUMN_STRIDE = 7919
# More than a cast changes: bf16 rounds by up to 2**-7 of a value, and fp16 by at least 2**-24.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 0.01, 1e-7


def read_samples(file: Path | None) -> Samples:
    def parse(saved: Any) -> Samples:
        return {name: list(map(float, values)) for name, values in saved["samples"].items()}

    or_else = ", or remove it to skip the check of the base model"
    return read_record(file, VERSION, parse, or_else) if file else {}


class BaseWeights:
    """Samples a model's weights as they load. After `expect`, it also compares them."""

    def __init__(self) -> None:
        self.samples: Samples = {}
        self.warnings: list[str] = []
        # Whether the embedding is all that can be compared, since one side is quantized.
        self.is_partial = False
        # Of samples of every tensor in the files, if only some of the layers are loaded.
        self.files_digest = ""
        self._expected: Samples = {}
        self._only: str | None = None
        self._mismatch, self._allows_other = "", False

    def expect(self, samples: Samples, adapter: str, base: str, allows_other: bool) -> None:
        self._expected = {text_only_name(name): values for name, values in samples.items()}
        self._allows_other = allows_other
        self._mismatch = f"{adapter} was trained on other weights than those of {base}"
        self.is_partial = len(samples) == 1

    def refuse(self, mismatch: str, allows_other: bool, evidence: str = "") -> None:
        if not allows_other:
            raise InputError(
                f"{mismatch}{evidence}. Set model_name_or_path to the model that it was trained "
                "on, or set allow_other_base if you mean to use it on this one."
            )
        self.warnings.append(f"{mismatch}, which is permitted by allow_other_base.")

    def compare_as_quantized(self, model: Any, source: str | None = None) -> None:
        """Compares only the embedding, because quantization and smoothing change the rest.

        Our own exports also record the float weights that they were made from.
        """
        self._only = f"{embedding_and_head_names(model)[0]}.weight"
        made_from = read_samples(find_file(source, NAME)) if source else {}
        self.is_partial |= bool(self._expected) and not made_from
        for name, values in made_from.items():
            self._add(name, values)

    def observe(self, name: str, weight: Tensor) -> None:
        is_float = weight.is_floating_point() and weight.element_size() > 1
        has_values = weight.ndim and weight.numel() and not weight.is_meta
        if is_float and has_values and self._only in (None, name):
            matrix = weight.detach().reshape(len(weight), -1)
            rows = torch.tensor([row for row in _ROWS if row < len(matrix)], device=matrix.device)
            values = matrix[rows, rows * _COLUMN_STRIDE % matrix.shape[1]].tolist()
            self._add(name, [float(f"{value:.5g}") for value in values])

    def observe_all(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in weights:
            self.observe(name, weight)

    def observe_files(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        sampled = BaseWeights()
        sampled.observe_all(tensors)
        self.files_digest = digest(json.dumps(sampled.samples, sort_keys=True))

    def write(self, folder: Path) -> None:
        if self.samples:
            content = {"version": VERSION, "samples": dict(sorted(self.samples.items()))}
            (folder / NAME).write_text(json.dumps(content) + "\n", "utf-8")

    def _add(self, name: str, values: list[float]) -> None:
        self.samples[name] = values
        pairs = zip(self._expected.get(text_only_name(name), ()), values, strict=False)
        if not self.warnings and any(_differ(*pair) for pair in pairs):
            self.refuse(self._mismatch, self._allows_other, f": {name} differs")


def _differ(old: float, new: float) -> bool:
    return abs(old - new) > _RELATIVE_TOLERANCE * max(abs(old), abs(new)) + _ABSOLUTE_TOLERANCE
