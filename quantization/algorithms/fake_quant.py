"""Fake quantization for QAT: a model computes as its export will, with gradients.

Each quantized layer gets a new `forward`, on the instance. Under LoRA the merged weight is rounded,
since that is what will be saved.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from quantization.algorithms.observers import PeakObserver
from quantization.errors import QuantizationError
from quantization.experts import DOWN, STACKS, can_split, run_experts, split_weights
from quantization.grid import Grid
from quantization.input_sites import weight_matrix
from quantization.input_transform import round_activations, static_scale, straight_through
from quantization.plan import LayerPlan
from quantization.recipe import Recipe


class FakeQuantization:
    """`model` is a transformers model, with any PEFT layers. `plan` is for a copy on `meta`."""

    def __init__(self, model: Any, plan: LayerPlan, recipe: Recipe, grid: Grid) -> None:
        self.plan, self.recipe, self.grid = plan, recipe, grid
        # Static scales, by the layers' names in the file.
        self.scales: dict[str, Tensor] = {}
        self._peaks: dict[str, PeakObserver] | None = None
        left = set(plan.rounded)
        for name, module in model.named_modules():
            stack = name.replace(".base_layer", "")
            if name in plan.rounded and _is_mergeable(module):
                vars(module).update(forward=partial(self._linear, name, module), is_simulated=True)
                left.remove(name)
            elif f"{stack}.0.{DOWN}" in plan.rounded and can_split(module):
                vars(module)["forward"] = partial(self._experts, stack, module)
                left = {each for each in left if not each.startswith(f"{stack}.")}
        if left:
            raise QuantizationError(
                f"do_qat cannot round {min(left)}, which is more than a float layer with plain "
                "LoRA. Merge any adapter first, or name the layer in skip_list_names."
            )

    @contextmanager
    def observing(self) -> Iterator[None]:
        """The inputs that the model sees inside this block set the static activation scales."""
        self._peaks = defaultdict(PeakObserver)
        yield
        peaks = {
            name: each.total(self.recipe.scales_cover_max) for name, each in self._peaks.items()
        }
        known = {name: peak for name, peak in peaks.items() if peak is not None}
        for name in self.plan.rounded:
            # An unused expert takes the largest of the others' in its layer.
            layer, _, kind = name.rsplit(".", 2)
            alike = (p for n, p in known.items() if n.startswith(layer) and n.endswith(kind))
            peak = known[name] if name in known else max(alike, default=max(known.values()))
            self.scales[self.plan.file_name(name)] = static_scale(
                peak, self.recipe.dtype, self.grid
            )
        self._peaks = None

    def _linear(self, name: str, layer: Any, x: Tensor) -> Tensor:
        base = getattr(layer, "base_layer", layer)
        weight = weight_matrix(base).float()
        with torch.autocast(x.device.type, enabled=False):
            for adapter in layer.active_adapters if base is not layer else ():
                down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
                weight = weight + up.float() @ down.float() * layer.scaling[adapter]
        return self._product(name, x, weight, base.bias)

    def _experts(self, name: str, module: Any, hidden: Tensor, *routing: Tensor) -> Tensor:
        # Under LoRA, PEFT replaces the attributes by the merged weights.
        stacks = {key: getattr(module, key, None) for key in STACKS}
        weights = split_weights(module, {k: v for k, v in stacks.items() if v is not None})

        def product(expert: int, kind: int, x: Tensor) -> Tensor:
            weight, bias = (weights.get(f"{expert}.{kind}.{each}") for each in ("weight", "bias"))
            assert weight is not None
            return self._product(f"{name}.{expert}.{kind}", x, weight.float(), bias)

        return run_experts(module, hasattr(module, "gate_up_proj"), product, hidden, *routing)

    def _product(self, name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        dtype = x.dtype
        if self._peaks is not None:
            self._peaks[name].add(x)
        elif self.recipe.activations:
            x = round_activations(x, self.scales.get(self.plan.file_name(name)), self.grid)
        weight = straight_through(weight, self.recipe.grid_of(name).nearest(weight.detach()))
        return F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def _is_mergeable(layer: Any) -> bool:
    """Whether its output is that of one weight: a float one, plus any low-rank update."""
    if hasattr(layer, "base_layer") and not isinstance(getattr(layer, "lora_A", 0), nn.ModuleDict):
        return False  # another kind of adapter than LoRA
    drops = any(isinstance(part, nn.Dropout) for part in layer.modules())
    is_variant = getattr(layer, "lora_variant", None) or any(
        getattr(layer, "lora_bias", {}).values()
    )
    return type(getattr(layer, "base_layer", layer)) in (nn.Linear, Conv1D) and not (
        drops or is_variant
    )
