"""Which layers of a model are quantized. It needs only shapes, so faults are found early."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from transformers.pytorch_utils import Conv1D

from quantization.architectures import Phases, joined_with
from quantization.experts import (
    Experts,
    can_split,
    has_biases,
    split_experts,
    split_weights,
    takes_every_token,
)
from quantization.formats.scheme import Coverage
from quantization.input_sites import InputSite, smoothing_sites, weight_matrix
from quantization.naming import FileNames
from quantization.recipe import Recipe

# The names of MoE routers. Routers are tiny, and quantized ones pick other experts.
ROUTERS = {"gate", "router", "shared_expert_gate"}


# The dimensions of a weight matrix.
OUTPUTS, INPUTS = 0, 1


class Dimension(NamedTuple):
    """The size of one dimension of a named layer's weight."""

    name: str
    width: int


def is_plain_linear(module: Any) -> bool:
    """Whether it multiplies by its weight. Some subclasses of `nn.Linear` do something else."""
    if not isinstance(module, nn.Linear) or "weight" not in module._parameters:
        return isinstance(module, nn.Linear | Conv1D)
    # A quantized layer, such as bitsandbytes', has a weight of its own class and cannot be tried.
    if type(module).forward is nn.Linear.forward or type(module.weight) is not nn.Parameter:
        return True
    weights = {name: torch.empty_like(w, device="meta") for name, w in module.named_parameters()}
    x = weights["weight"].new_empty(1, 1, module.in_features)
    with suppress(RuntimeError, TypeError):
        output = functional_call(module, weights, x)
        return isinstance(output, Tensor) and output.shape == (1, 1, module.out_features)
    return False


class LayerPlan:
    """Splits fused MoE experts in place. A layer's experts are all quantized, or all skipped."""

    def __init__(
        self,
        model: Any,
        layers: nn.ModuleList,
        mappings: Phases,
        norm_offset: float,
        skip: Sequence[str] = (),
    ) -> None:
        """`mappings` describes a decoder layer, whose norms scale by `norm_offset + weight`."""
        self.mappings, self.norm_offset = mappings, norm_offset
        self.model, self.layers, self.config = model, layers, model.config
        # The name of the list of decoder layers, such as `model.layers`.
        self.stack = next(name for name, module in model.named_modules() if module is layers)
        self._names, self._skip = FileNames(model), skip
        self.skips_experts = False
        self._tied = set(model.all_tied_weights_keys)
        # For each decoder layer, the names inside it of the linear layers to quantize.
        self.targets: list[list[str]] = []
        self.rounded: dict[str, Any] = {}
        # transformers loads experts one by one only where it saves them so, and for Llama 4.
        self.quantize_experts(
            lambda name, fused: name not in self._names.always_stacked or takes_every_token(fused)
        )
        known = [*self._names, *self._names.values(), *self.unquantized]
        self.unmatched = [part for part in skip if not any(part in name for name in known)]

    def file_name(self, name: str) -> str:
        return self._names.get(name, name)

    @property
    def unquantized(self) -> list[str]:
        """The names of the matrices that stay float."""
        weights = self.model.named_parameters()
        matrices = (
            name.removesuffix(".weight")
            for name, each in weights
            if each.ndim > 1 and name not in self._tied
        )
        return [name for name in matrices if name not in self.rounded]

    def quantize_experts(self, wanted: Callable[[str, Any], bool]) -> None:
        """Adds the fused experts that `wanted` takes, by name and module, unless skipped."""
        self.targets = []
        for number, layer in enumerate(self.layers):
            prefix = f"{self.stack}.{number}."
            fused = {name: each for name, each in layer.named_modules() if can_split(each)}
            taken = {
                name
                for name, each in fused.items()
                if wanted(prefix + name, each) and not self._skips_experts(prefix + name)
            }
            split_experts(layer, taken.__contains__)
            linears = (name for name, each in layer.named_modules() if is_plain_linear(each))
            inner = (name for name in linears if ROUTERS.isdisjoint(name.split(".")))
            self.targets.append([name for name in inner if not self.skips(prefix + name)])
        self.rounded = {
            f"{self.stack}.{number}.{name}": self.layers[number].get_submodule(name)
            for number, names in enumerate(self.targets)
            for name in names
        }

    def follow(self, other: "LayerPlan") -> None:
        """Quantizes the same layers as the plan of another copy of the model."""
        self.quantize_experts(lambda name, _: isinstance(other.model.get_submodule(name), Experts))
        self.leave_float(self.rounded.keys() - other.rounded.keys())

    def leave_float(self, names: Iterable[str]) -> None:
        """Takes these layers out of the plan, with those that a reader would join to them."""
        left = {each for name in names for each in joined_with(name)}
        self.rounded = {name: layer for name, layer in self.rounded.items() if name not in left}
        self.targets = [
            [name for name in targets if f"{self.stack}.{number}.{name}" in self.rounded]
            for number, targets in enumerate(self.targets)
        ]

    def as_quantized(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """A tensor of the stock model, named and laid out as quantizing sees it."""
        path, _, field = name.rpartition(".")
        if isinstance(module := self.model.get_submodule(path), Experts):
            parts = split_weights(module.fused, {field: tensor})
            yield from ((f"{path}.{key}", part) for key, part in parts.items())
        else:
            is_turned = isinstance(module, Conv1D) and field == "weight" and path in self.rounded
            yield name, tensor.T if is_turned else tensor

    def use_names_of(self, model: Any) -> None:
        """Takes the names in files from a copy of the model whose experts are not split."""
        self._names = FileNames(model)
        self.model._weight_conversions = model._weight_conversions

    @property
    def has_experts(self) -> bool:
        return any(isinstance(module, Experts) for module in self.layers.modules())

    @property
    def has_routed_experts(self) -> bool:
        """Whether it quantizes experts that transformers would stack again as it loads them."""
        experts = (each for each in self.layers.modules() if isinstance(each, Experts))
        return any(not takes_every_token(each.fused) for each in experts)

    def layers_with_float_experts(self) -> list[int]:
        inner = (
            name.removeprefix(f"{self.stack}.")
            for name in self.unquantized
            if name.startswith(f"{self.stack}.")
        )
        return sorted({int(name.partition(".")[0]) for name in inner if ".experts." in name})

    @property
    def has_biased_experts(self) -> bool:
        """Whether some float experts have biases, as those of gpt-oss do."""
        return any(can_split(each) and has_biases(each) for each in self.layers.modules())

    @property
    def can_split_more(self) -> bool:
        """Whether `quantize_experts` could add experts, which only vLLM would then load."""
        fused = (each for each in self.layers.modules() if can_split(each))
        return not self.skips_experts and any(not has_biases(each) for each in fused)

    @property
    def skips_dense_experts(self) -> bool:
        return any(map(takes_every_token, self.layers.modules()))

    @property
    def has_conv1d(self) -> bool:
        return any(isinstance(layer, Conv1D) for layer in self.rounded.values())

    def coverage(self, float_matrices: Sequence[str] = ()) -> Coverage:
        """Lists each layer under its name in the model and in the file, as readers use either.

        `float_matrices` are further layers of the file, which are not linear layers of the model.
        """
        linears = [
            name for name, m in self.model.named_modules() if isinstance(m, nn.Linear | Conv1D)
        ]
        unrounded = [name for name in linears if name not in self.rounded]
        inner = [name for name in self._names if name.startswith(f"{self.stack}.")]
        skipped = [name for name in inner if name not in self.rounded]
        outside = [
            name
            for name in unrounded
            if name not in self._names or not name.startswith(f"{self.stack}.")
        ]
        both = (
            list(dict.fromkeys([*names, *map(self.file_name, names)]))
            for names in (list(self.rounded), skipped, outside)
        )
        rounded, skipped, outside = both
        listed = {*skipped, *outside}
        outside += [name for name in float_matrices if name not in listed]
        return Coverage(self.stack, rounded, skipped, outside, self.layers_with_float_experts())

    def find_indivisible(
        self, size: int, dimensions: Sequence[int] = (INPUTS,)
    ) -> Dimension | None:
        """The first quantized layer with one of these dimensions not a multiple of `size`."""
        shapes = ((name, weight_matrix(layer).shape) for name, layer in self.rounded.items())
        found = (Dimension(self.file_name(n), shape[d]) for n, shape in shapes for d in dimensions)
        return next((each for each in found if each.width % size), None)

    def group_sizes(self) -> list[int]:
        """Every group size that divides the inputs of all quantized layers, largest first."""
        common = math.gcd(*(weight_matrix(layer).shape[1] for layer in self.rounded.values()))
        return [size for size in range(common, 1, -1) if not common % size]

    def partly_skipped(self) -> str | None:
        """The name of a quantized layer that a reader would join with a float one, if any."""
        floats = set(self.unquantized)
        names = (name for name in self.rounded if floats.intersection(joined_with(name)))
        return next(map(self.file_name, names), None)

    def shifted(self, number: int, recipe: Recipe) -> list[InputSite]:
        """The input sites of a decoder layer that the recipe shifts."""
        how = recipe.shift
        return [s for s in self._sites(number) if how and (how.all_linears or _after_norm(s))]

    def smoothed(self, number: int, recipe: Recipe) -> list[InputSite]:
        """The input sites of a decoder layer that the recipe smooths."""
        if not (how := recipe.smooth):
            return []
        usual = (
            InputSite.folds_scales if how.wherever_foldable or how.method == "awq" else _after_norm
        )
        return [site for site in self._sites(number) if how.all_linears or usual(site)]

    def unfoldable(self, recipe: Recipe) -> Iterator[tuple[str, str]]:
        """Each shift or smoothing that cannot be folded into a weight, as (method, layer name)."""
        for number in range(len(self.layers)):
            shifts = (("shift", s) for s in self.shifted(number, recipe) if not s.folds_shift())
            scales = (("smooth", s) for s in self.smoothed(number, recipe) if not s.folds_scales())
            for step, site in (*shifts, *scales):
                yield step, self.file_name(f"{self.stack}.{number}.{site.name}")

    def _sites(self, number: int) -> list[InputSite]:
        return smoothing_sites(self.layers[number], self.mappings, self.targets[number])

    def _skips_experts(self, name: str) -> bool:
        matrices = (each for expert in self._names.experts[name] for each in expert.values())
        is_skipped = any(map(self.skips, matrices))
        self.skips_experts |= is_skipped
        return is_skipped

    def skips(self, name: str) -> bool:
        """Whether `skip` names this layer."""
        return any(part in name or part in self.file_name(name) for part in self._skip)


def _after_norm(site: InputSite) -> bool:
    return site.mapping.link == "norm" and site.source is not None
