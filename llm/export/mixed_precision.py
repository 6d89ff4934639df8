"""`target_bits` and `target_size_mb`: chooses each layer's type from its measured sensitivity."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from llm.errors import InputError
from llm.export.exporter import Exporter
from quantization.allocation import Option, allocate
from quantization.driver import LayerwiseDriver
from quantization.input_sites import weight_matrix
from quantization.recipe import Recipe
from quantization.sensitivity import Sensitivity


class MixedPrecision:
    """Building one needs only shapes, and refuses a target that is out of reach."""

    def __init__(self, exporter: Exporter) -> None:
        self.exporter, source = exporter, exporter.source
        self.choices = exporter.mix_choices()
        modules = {name: source.plan.model.get_submodule(name) for name in self.choices}
        self.shapes = {name: weight_matrix(module).shape for name, module in modules.items()}
        # A tied head takes no room, and has the embedding's type.
        head, embedding = (key.removesuffix(".weight") for key in (source.head, source.embedding))
        self.stored = [name for name in self.choices if name != head or not source.is_tied]
        # The matrices that must have one type.
        shared: dict[str, list[str]] = {}
        for name in self.choices:
            key = exporter.shares_type_with(name) if name in self.stored else embedding
            shared.setdefault(key, []).append(name)
        self.sets = list(shared.values())
        self.budget = self._budget()

    def choose(self, driver: LayerwiseDriver, rows: Sequence[Tensor]) -> Recipe:
        """The driver's recipe, with a grid for each matrix."""
        errors = Sensitivity(driver, self.choices).measure(rows)
        chosen = allocate([self._options(names, errors) for names in self.sets], self.budget)
        pairs = zip(self.sets, chosen, strict=True)
        grids = {name: self.choices[name][index] for names, index in pairs for name in names}
        return replace(driver.recipe, grids=grids)

    def _options(self, names: list[str], errors: Mapping[str, list[float]]) -> list[Option]:
        return [
            Option(bits, sum(errors[name][index] for name in names))
            for index, bits in enumerate(self._bits(names))
        ]

    def _bits(self, names: list[str]) -> list[int]:
        """What these matrices take together, on each of their grids."""
        shapes = [self.shapes[name] for name in names if name in self.stored]
        return [sum(map(grid.stored_bits, shapes)) for grid in self.choices[names[0]]]

    def _budget(self) -> float:
        """The bits that the quantized matrices may take."""
        args = self.exporter.args
        if args.target_size_mb:
            key, unit, rest = (
                "target_size_mb",
                8 * 10**6,
                8 * self.exporter.other_bytes(self.stored),
            )
        else:
            key, unit, rest = "target_bits", sum(self.shapes[n].numel() for n in self.stored), 0
        target, least = getattr(args, key), sum(min(self._bits(names)) for names in self.sets)
        if target * unit - rest < least:
            enough = math.ceil(100 * (least + rest) / unit) / 100
            raise InputError(
                f"{key} = {target:g} is out of reach: the smallest {self.exporter.name} export of "
                f"this model needs {enough:g}. Raise it."
            )
        return target * unit - rest
