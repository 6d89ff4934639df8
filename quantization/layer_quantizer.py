"""Quantizes one decoder layer in phases. Each phase sees the earlier ones already quantized."""

import copy
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from quantization.algorithms.gptq import corrected, gptq
from quantization.algorithms.observers import PeakObserver, ProductObserver
from quantization.algorithms.scale_search import output_energy
from quantization.calibration import Calibration
from quantization.errors import QuantizationError, require_finite
from quantization.grid import Grid, QuantizedWeight
from quantization.hidden_states import HiddenStates
from quantization.input_sites import InputSite, weight_matrix
from quantization.input_transform import InputTransform, static_scale
from quantization.recipe import Recipe

# Above this alignment, rounding to the nearest level undoes about half of an update, or more.
_ALIGNED = 0.25
# In a Hessian, no token counts as longer than this many times its example's median.
_LONGEST_TOKEN = 4


@dataclass
class Findings:
    """What a run observed, by the layers' names in the file."""

    # Each layer's relative error: of its weight, and where that is known, of its output.
    errors: dict[str, dict[str, float]] = field(default_factory=dict)
    raised_damping: dict[str, float] = field(default_factory=dict)
    # The layers that no calibration token reached.
    unreached: set[str] = field(default_factory=set)
    # Those that were rounded stochastically, to keep an update.
    stochastic: set[str] = field(default_factory=set)


@dataclass
class _Observers:
    gram: ProductObserver = field(default_factory=ProductObserver)
    peaks: PeakObserver = field(default_factory=PeakObserver)
    # The sum of (the float model's input - this input)' x this input, for GPTQ's correction.
    drift: ProductObserver = field(default_factory=ProductObserver)


class LayerQuantizer:
    """`float_states` are the same rows in the float model, which GPTQ's correction aims at."""

    def __init__(
        self,
        data: Calibration,
        recipe: Recipe,
        float_states: HiddenStates | None,
        found: Findings,
    ) -> None:
        self.data, self.recipe, self.float_states, self.found = data, recipe, float_states, found
        self.float_layer = copy.deepcopy(data.layer) if float_states else data.layer
        self.float_modules = dict(
            zip(data.layer.modules(), self.float_layer.modules(), strict=True)
        )
        self.gram_rows = data.rows(recipe.gptq.batches if recipe.gptq else recipe.clip_batches)
        self.scale_rows = data.rows(recipe.scale_batches)

    def run(self, phases: Sequence[Sequence[InputSite]]) -> dict[str, QuantizedWeight]:
        """Quantizes the layer in place, and returns each target's weight, by its name in it."""
        rounded: dict[str, QuantizedWeight] = {}
        for phase in phases:
            seen = {site: _Observers() for site in phase}
            for row in max(self.gram_rows, self.scale_rows, key=len):
                self._observe(row, seen)
            if self.recipe.activations:
                self._round_inputs(seen)
            for site in phase:
                rounded |= self._round(site, seen.pop(site))
        if self.float_states:
            self.float_states.advance(self.float_layer)
        return rounded

    def _observe(self, row: int, seen: dict[InputSite, _Observers]) -> None:
        data, sites = self.data, list(seen)
        found = data.states.inputs(data.layer, row, [site.entry for site in sites])
        # In the float model, a router may send the row's tokens to other experts.
        float_entries = [self.float_modules[site.entry] for site in sites if not site.is_routed]
        float_inputs: dict[nn.Module, Tensor] = {}
        if self.float_states and float_entries and row in self.gram_rows:
            float_inputs = self.float_states.inputs(self.float_layer, row, float_entries)
        for site, x in data.transformed(found, sites):
            if row in self.scale_rows:
                seen[site].peaks.add(x)
            if row in self.gram_rows:
                token_weights = _token_weights(x)
                seen[site].gram.add(weighted := x * token_weights)
            if site.block:
                data.states.keep(
                    row, found[site.entry], site.entry, site.block, site.behind, site.is_attention
                )
            if (
                self.float_states
                and (float_entry := self.float_modules[site.entry]) in float_inputs
            ):
                error = (site.transformed(float_inputs[float_entry]) - x).mul_(token_weights)
                if site.has_narrow_output:
                    error = error @ weight_matrix(float_entry).T
                seen[site].drift.add(error, weighted)
                if site.block:
                    block, norm = (
                        self.float_modules[site.block],
                        self.float_modules.get(site.behind),
                    )
                    self.float_states.keep(
                        row, float_inputs[float_entry], float_entry, block, norm, site.is_attention
                    )

    def _round_inputs(self, seen: dict[InputSite, _Observers]) -> None:
        recipe = self.recipe
        peaks = {site: each.peaks.total(recipe.scales_cover_max) for site, each in seen.items()}
        known = [self.data.checked(s, peak) for s, peak in peaks.items() if peak is not None]
        for site, peak in peaks.items():
            for name, target in site.targets.items():
                step, label = InputTransform.of(target), self.data.label(name)
                step.grid = recipe.grid_of(name)
                if recipe.activations == "dynamic":
                    step.dynamic = True
                elif label in recipe.scales:
                    step.scale = recipe.scales[label].to(target.weight.device)
                elif peak is None and not known:
                    raise QuantizationError(
                        f"No token reaches {label}, so it has no static scale. Name it in "
                        "skip_list_names."
                    )
                else:  # an unused expert takes the largest of the others'
                    self.found.unreached |= {label} if peak is None else set()
                    covered = max(known) if peak is None else peak
                    step.scale = static_scale(covered, recipe.dtype, step.grid)

    def _round(self, site: InputSite, seen: _Observers) -> dict[str, QuantizedWeight]:
        """Targets with the same grid are quantized as one matrix, since they share their input."""
        if (gram := seen.gram.total()) is not None:
            self.data.checked(site, gram)
        by_grid: dict[Grid, list[str]] = {}
        for name in site.targets:
            by_grid.setdefault(self.recipe.grid_of(name), []).append(name)
        rounded = {}
        for grid, names in by_grid.items():
            labels = [self.data.label(name) for name in names]
            weights = [weight_matrix(site.targets[name]) for name in names]
            whole = self._round_matrix(torch.cat(weights), grid, site, seen, gram, labels)
            parts = whole.split([len(each) for each in weights])
            for name, label, before, part in zip(names, labels, weights, parts, strict=True):
                after = require_finite(
                    part.values(), f"{label} is too large for 16-bit scales, or is damaged."
                )
                self.found.errors[label] = _errors(before, after, gram)
                before.copy_(after)
                rounded[name] = part.cpu()
        return rounded

    def _round_matrix(
        self,
        weight: Tensor,
        grid: Grid,
        site: InputSite,
        seen: _Observers,
        gram: Tensor | None,
        labels: list[str],
    ) -> QuantizedWeight:
        if self.recipe.keeps_update and grid.alignment(weight) > _ALIGNED:
            self.found.stochastic |= set(labels)
            return grid.round_stochastically(weight, zlib.crc32(labels[0].encode()))
        if gram is None:
            self.found.unreached |= set(labels if self.gram_rows else ())
            return self.recipe.round_uncalibrated(weight, grid)
        if not (how := self.recipe.gptq):
            return grid.round(weight, gram)
        if (drift := seen.drift.total()) is not None:
            drift = self.data.checked(site, drift if site.has_narrow_output else weight @ drift)
            weight = corrected(weight, gram, drift, seen.gram.tokens, how.damping)
        whole, damping = gptq(weight, gram, grid, how, bool(self.recipe.clip_batches))
        if damping > how.damping:
            self.found.raised_damping |= dict.fromkeys(labels, damping)
        return whole


def _token_weights(x: Tensor) -> Tensor:
    """[tokens, 1]. Attention sinks are hundreds of times as long as other tokens, and hide them."""
    lengths = x.norm(dim=1, keepdim=True)
    limit = _LONGEST_TOKEN * lengths.median()
    return torch.where((lengths > limit) & (limit > 0), limit / lengths, 1.0)


def _errors(before: Tensor, after: Tensor, gram: Tensor | None) -> dict[str, float]:
    error = after - before
    shares = {"weight": error.square().sum() / before.square().sum()}
    if gram is not None:
        shares["output"] = output_energy(error, gram) / output_energy(before, gram)
    return {kind: share.nan_to_num().abs().sqrt().item() for kind, share in shares.items()}
