"""Shift, SmoothQuant and AWQ: they make a layer easier to quantize, and keep what it computes."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from quantization.algorithms import scale_search
from quantization.algorithms.folding import InputFolding
from quantization.algorithms.observers import CentreObserver, MagnitudeObserver
from quantization.calibration import Calibration
from quantization.errors import QuantizationError
from quantization.input_sites import InputSite, weight_matrix
from quantization.plan import LayerPlan
from quantization.recipe import Recipe, Smooth

# The tokens that the piecewise search tries each candidate on.
_SAMPLE = 256


def shift_and_smooth(
    data: Calibration,
    shifted: Sequence[InputSite],
    smoothed: Sequence[InputSite],
    recipe: Recipe,
    plan: LayerPlan,
) -> Iterator[InputSite]:
    """Changes the layer's weights in place. Yields the sites that no token reached."""
    if not (shifted or smoothed):
        return
    before = data.states.output(data.layer, 0)
    if shifted and (shift := recipe.shift):
        centres = {site: CentreObserver(shift.by_mean) for site in shifted}
        data.observe(centres, shift.batches)
        for site, seen in centres.items():
            if seen.centre is None:
                yield site
            else:
                InputFolding(site, plan, recipe.vector_dtype).shift(data.checked(site, seen.centre))
    if smoothed and (how := recipe.smooth):
        size = _SAMPLE if how.method == "piecewise" else 0
        # Last site first: its scales change the weights that an earlier site's search looks at.
        sizes = {
            site: MagnitudeObserver(size, how.pools_batches, how.method == "awq")
            for site in smoothed[::-1]
        }
        data.observe(sizes, how.batches)
        for site, magnitudes in sizes.items():
            if not magnitudes.tokens:
                yield site
                continue
            data.checked(site, magnitudes.mean)
            folding = InputFolding(site, plan, recipe.vector_dtype)
            folding.scale(_scales(site, magnitudes, folding.tie, how, recipe))
    _check_unchanged(data, before)


def _scales(
    site: InputSite, seen: MagnitudeObserver, tie: scale_search.Tie, how: Smooth, recipe: Recipe
) -> Tensor:
    weights = [weight_matrix(target) for target in site.targets.values()]
    grid = recipe.grids.get(site.name, recipe.grid)
    if grid and (gram := seen.gram.total()) is not None:
        return scale_search.awq(seen.mean, gram, weights, tie, grid)
    if grid and how.method == "piecewise":
        return scale_search.piecewise(
            seen.largest, seen.sample, weights, tie, how.alpha, how.pieces, grid, recipe.activations
        )
    return scale_search.smoothing(seen.largest, weights, tie, how.alpha)


def _check_unchanged(data: Calibration, before: Tensor) -> None:
    """A family's mapping may be wrong for an unusual config, so the result is checked."""
    changes = (data.states.output(data.layer, 0) - before).norm(dim=-1) / before.norm(dim=-1)
    # The median, since rounding can send a token to another expert.
    if changes.nanmedian() > (1e-3 if data.states.dtype == torch.float32 else 5e-2):
        raise QuantizationError(
            f"Shifting or scaling changed what {data.label('').rstrip('.')} computes. Set "
            "shift, smooth and do_awq to false; or, under bf16 or fp16, try without that."
        )
