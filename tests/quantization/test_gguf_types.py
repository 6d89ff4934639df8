"""GGUF's tensor types, against the `gguf` package's dequantizer."""

import pytest
import torch

from quantization.algorithms.gptq import gptq
from quantization.float_grid import float_grid
from quantization.formats.gguf_blocks import pack_blocks
from quantization.gguf_grids import GGUF_GRIDS
from quantization.grid import Grid
from quantization.recipe import Gptq
from tests.quantization.test_rounding import error, layer

gguf = pytest.importorskip("gguf")


def as_read(weight):
    kind = gguf.GGMLQuantizationType[weight.grid.name]
    return torch.from_numpy(gguf.quants.dequantize(pack_blocks(weight).numpy(), kind))


@pytest.mark.parametrize("name", GGUF_GRIDS)
def test_the_bytes_hold_exactly_the_weights_that_we_scored(name):
    grid, (weight, x) = GGUF_GRIDS[name], layer(512, 12)
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), -weight[2].abs()
    weight[3, :32], weight[4, 40], weight[7] = 0, 300, 0.5
    weight[5] *= 1e-4
    weight[6] *= 1e-9
    for rounded in (
        grid.round(weight),
        grid.round_stochastically(weight, 0),
        gptq(weight, x.T @ x, grid, Gptq(1), clips=True)[0],
    ):
        for part in rounded.split([5, 7]):
            assert torch.equal(as_read(part), part.values())
        assert 8 * pack_blocks(rounded).numel() == grid.stored_bits(weight.shape)
    plain = as_read(grid.round(weight))
    errors = (plain - weight).norm(dim=1) / weight.norm(dim=1)
    assert (errors[[1, 2, 3, 5, 7, 8]] < 2.6 / 2**grid.bits).all() and plain[0].abs().max() < 1e-6


@pytest.mark.parametrize("name", GGUF_GRIDS)
def test_clipping_and_error_compensation_each_lower_the_error(name):
    grid, (weight, x) = GGUF_GRIDS[name], layer(256, tokens=2000)
    gram, how = x.T @ x, Gptq(1, damping=0.01)
    plain, clipped = (grid.round(weight, importance) for importance in (None, gram))
    compensated, both = (gptq(weight, gram, grid, how, clips)[0] for clips in (False, True))
    plain, clipped, compensated, both = (
        error(weight, as_read(each), x) for each in (plain, clipped, compensated, both)
    )
    assert max(clipped, compensated) < 0.95 * plain
    assert both < min(clipped, compensated)


@pytest.mark.parametrize(
    "grid", [Grid(4, 32), GGUF_GRIDS["IQ4_NL"], GGUF_GRIDS["Q4_K"], float_grid("nvfp4")]
)
def test_stochastic_rounding_is_right_on_average_for_uneven_levels_too(grid):
    row = layer(256, 1)[0]
    mean = grid.round_stochastically(row.expand(1600, -1), 0).values().mean(0)
    assert (mean - row).abs().median() < 0.05 * (grid.nearest(row) - row).abs().median()
    assert grid.alignment(row) < 0.25
