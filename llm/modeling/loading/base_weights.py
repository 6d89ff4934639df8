"""Which weights an adapter was trained on, and whether a model still has them.

A checksum would change with a cast or a quantization, and those leave a base the same. So the
record is a few values of each weight. They are picked as the model loads, with no second read.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llm.errors import InputError, first_line
from llm.modeling.structure import embedding_and_head_names
from llm.weight_formats.huggingface import find_file

NAME, VERSION = "base_weights.json", 1

Samples = dict[str, list[float]]

# Part of the format. They do not depend on a weight's length, so a padded vocabulary keeps them.
_ROWS = (0, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144, 233, 377, 610, 987, 1597, 2584, 4181, 6765)
_COLUMN_STRIDE = 7919
# Above what a cast to 16 bits does: bf16's step is at most 2**-7 of a value, fp16's least 2**-24.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 0.01, 1e-7


def read_samples(file: Path | None) -> Samples:
    if file is None:
        return {}
    try:
        saved = json.loads(file.read_bytes())
        if saved["version"] <= VERSION:
            return {name: list(map(float, values)) for name, values in saved["samples"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{file} is damaged: {first_line(error)}. Restore it from a checkpoint of that run, or "
            "remove it to go without the check of the base."
        ) from None
    raise InputError(f"{file} was written by a newer Sculler. Upgrade to use it.")


class BaseWeights:
    """Is shown a model's weights as they load. It samples them, and compares them if told to."""

    def __init__(self) -> None:
        self.samples: Samples = {}
        self.warnings: list[str] = []
        # Whether the embedding is all that can be compared, since one side is quantized.
        self.is_partial = False
        self._expected: Samples = {}
        self._only: str | None = None
        self._mismatch, self._allows_other = "", False

    def expect(self, samples: Samples, adapter: str, base: str, allows_other: bool) -> None:
        self._expected, self._allows_other = samples, allows_other
        self._mismatch = f"{adapter} was trained on other weights than those of {base}"
        self.is_partial = len(samples) == 1

    def refuse(self, mismatch: str, allows_other: bool, evidence: str = "") -> None:
        if not allows_other:
            raise InputError(
                f"{mismatch}{evidence}. Set model_name_or_path to the model that it was trained "
                "on, or set allow_other_base if you mean to use it on this one."
            )
        self.warnings.append(f"{mismatch}, and goes onto it by allow_other_base.")

    def compare_as_quantized(self, model: Any, source: str | None = None, **hub: Any) -> None:
        """Rounding and smoothing leave only the embedding as it was.

        Our own exports also record the float weights that they were made from.
        """
        self._only = f"{embedding_and_head_names(model)[0]}.weight"
        made_from = read_samples(find_file(source, NAME, **hub)) if source else {}
        self.is_partial |= bool(self._expected) and not made_from
        for name, values in made_from.items():
            self._add(name, values)

    def see(self, name: str, weight: Tensor) -> None:
        is_float = weight.is_floating_point() and weight.element_size() > 1
        has_values = weight.ndim and weight.numel() and not weight.is_meta
        if is_float and has_values and self._only in (None, name):
            matrix = weight.detach().reshape(len(weight), -1)
            rows = torch.tensor([row for row in _ROWS if row < len(matrix)], device=matrix.device)
            values = matrix[rows, rows * _COLUMN_STRIDE % matrix.shape[1]].tolist()
            self._add(name, [float(f"{value:.5g}") for value in values])

    def observing(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, weight in weights:
            self.see(name, weight)
            yield name, weight

    def observe_all(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in weights:
            self.see(name, weight)

    def write(self, folder: Path) -> None:
        if self.samples:
            content = {"version": VERSION, "samples": dict(sorted(self.samples.items()))}
            (folder / NAME).write_text(json.dumps(content) + "\n", "utf-8")

    def _add(self, name: str, values: list[float]) -> None:
        self.samples[name] = values
        pairs = zip(self._expected.get(name, ()), values, strict=False)
        if not self.warnings and any(_differ(*pair) for pair in pairs):
            self.refuse(self._mismatch, self._allows_other, f": {name} differs")


def _differ(old: float, new: float) -> bool:
    return abs(old - new) > _RELATIVE_TOLERANCE * max(abs(old), abs(new)) + _ABSOLUTE_TOLERANCE
