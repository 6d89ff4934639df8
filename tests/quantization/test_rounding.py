"""The tensor maths of quantization, against textbook forms and on hostile inputs."""

import pytest
import torch

from quantization import formats
from quantization.algorithms import scale_search
from quantization.algorithms.gptq import corrected, gptq
from quantization.algorithms.observers import (
    CentreObserver,
    MagnitudeObserver,
    PeakObserver,
    ProductObserver,
)
from quantization.formats.scheme import QuantizedLayer, Scheme
from quantization.grid import Grid
from quantization.layer_quantizer import _token_weights
from quantization.recipe import Gptq

GRIDS = [
    Grid(b, size, symmetric) for b in (4, 8) for size in (None, 32) for symmetric in (True, False)
]


def layer(inputs=160, outputs=24, tokens=600):
    """A weight, and correlated inputs of uneven sizes."""
    torch.manual_seed(0)
    x = torch.randn(tokens, inputs) @ (torch.eye(inputs) + 0.2 * torch.randn(inputs, inputs))
    return torch.randn(outputs, inputs), x * torch.randn(inputs).exp()


def error(weight, rounded, x):
    return (x @ (rounded - weight).T).norm().item()


@pytest.mark.parametrize("grid", GRIDS)
def test_rounding_is_within_half_a_step(grid):
    weight, _ = layer()
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), -weight[2].abs()
    rounded = grid.round(weight)
    steps = rounded.scales.abs().repeat_interleave(grid.group_size or 160, 1)
    assert ((rounded.values() - weight).abs() <= 0.5001 * steps).all()
    assert torch.equal(grid.nearest(weight), rounded.values())
    assert (steps[3:] <= weight[3:].abs().amax(1, keepdim=True) / (grid.middle - 1) * 1.0001).all()


@pytest.mark.parametrize("act_order", [True, False])
@pytest.mark.parametrize("symmetric", [True, False])
def test_gptq_gives_the_levels_of_the_papers_algorithm(act_order, symmetric):
    (weight, x), grid = layer(), Grid(4, 32, symmetric)
    gram = x.T @ x
    ours, _ = gptq(weight, gram, grid, Gptq(1, act_order, 0.01), clips=False)

    steps, zeros = (each.double().repeat_interleave(32, 1) for each in grid.fit(weight))
    inverse = (gram.double() + 0.01 * (gram.diag() + gram.diag().mean()).diag() / 2).inverse()
    left, levels = weight.double(), torch.empty_like(ours.levels)
    for j in gram.diag().argsort(descending=True) if act_order else range(160):
        levels[:, j] = ((left[:, j] / steps[:, j]).round() + zeros[:, j]).clamp(0, 15)
        lost = left[:, j] - (levels[:, j] - zeros[:, j]) * steps[:, j]
        left = left - torch.outer(lost / inverse[j, j], inverse[j])
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    assert torch.equal(ours.levels, levels)
    assert error(weight, ours.values(), x) < error(weight, grid.nearest(weight), x)


@pytest.mark.parametrize("symmetric", [True, False])
def test_the_clip_search_lowers_the_error(symmetric):
    (weight, x), grid = layer(), Grid(4, 32, symmetric)
    gram = x.T @ x
    clipped = grid.round(weight, gram).values()
    assert error(weight, clipped, x) < 0.9 * error(weight, grid.nearest(weight), x)
    plain, searched = (gptq(weight, gram, grid, Gptq(1), clips)[0] for clips in (False, True))
    assert error(weight, searched.values(), x) < 0.95 * error(weight, plain.values(), x)


def test_correction_aims_at_the_exact_outputs_as_far_as_the_tokens_allow():
    weight, exact = layer(tokens=8000)
    x = 0.8 * exact
    gram, lag = x.T @ x, weight @ (exact - x).T @ x
    bold, shy = (corrected(weight, gram, lag, tokens, 1e-4) for tokens in (8000, 8))
    errors = [(x @ each.T - exact @ weight.T).norm() for each in (bold, shy, weight)]
    assert 5 * errors[0] < errors[2] and errors[0] < errors[1] < errors[2]


def test_damping_rises_on_a_singular_hessian():
    weight, x = layer(64, tokens=8)
    x[:, 5], x[:, 6] = 0, x[:, 7]
    grid = Grid(4, 32)
    rounded, damping = gptq(weight, x.T @ x, grid, Gptq(1, damping=1e-12), clips=True)
    assert damping > 1e-12 and rounded.values().isfinite().all()
    assert error(weight, rounded.values(), x) < error(weight, grid.nearest(weight), x)
    silent, _ = gptq(weight, torch.zeros(64, 64), grid, Gptq(1), clips=False)
    assert torch.equal(silent.values(), grid.nearest(weight))


def test_awq_survives_a_silent_channel_and_an_outlier():
    (weight, x), grid = layer(), Grid(4, 32, False)
    x[:, 3], x[:, 9] = 0, 1e4 * x[:, 9].sign()
    found = scale_search.awq(x.abs().mean(0), x.T @ x, [weight], lambda values: values, grid)
    rounded = grid.nearest(weight * found) / found
    assert rounded.isfinite().all()
    assert error(weight, rounded, x) < 0.5 * error(weight, grid.nearest(weight), x)


@pytest.mark.parametrize("form", ["gptq", "awq", "compressed-tensors", "sculler"])
def test_each_format_keeps_every_value_and_a_zero_point_of_0(form):
    weight, _ = layer()
    weight[:, 32:64] = weight[:, 32:64].abs()
    for grid in [grid for grid in GRIDS if form != "awq" or grid.bits == 4]:
        scheme, rounded = Scheme(form, grid), grid.round(weight)
        assert grid.symmetric or not grid.group_size or (rounded.zeros[:, 1] == 0).all()
        tensors = formats.encode("a", QuantizedLayer(rounded), scheme)
        (back,) = formats.take_layers(tensors, scheme).values()
        assert torch.equal(back.weight.values(), rounded.values()) and not tensors


def test_the_statistics():
    _, x = layer(300, tokens=900)
    gram, cross, peaks = ProductObserver(), ProductObserver(), PeakObserver()
    means, middles = CentreObserver(by_mean=True), CentreObserver(by_mean=False)
    last, pooled = MagnitudeObserver(900, False, False), MagnitudeObserver(900, True, False)
    for part in (parts := x.split(300)):
        cross.add(part[:, :7], part)
        for observer in (gram, peaks, means, middles, last, pooled):
            observer.add(part)
        for observer in (means, middles, last, pooled):
            observer.end_batch()
    size = (x.T @ x).abs().max().item()
    torch.testing.assert_close(gram.total(), x.T @ x, atol=1e-5 * size, rtol=0)
    torch.testing.assert_close(cross.total(), x[:, :7].T @ x, atol=1e-5 * size, rtol=0)
    assert peaks.total(True) == x.abs().max()
    assert peaks.total(False).item() == pytest.approx(sum(p.abs().max() for p in parts) / 3)
    weights = torch.tensor([0.98**2, 0.98, 1])
    average = (weights / weights.sum()) @ torch.stack([part.mean(0) for part in parts])
    torch.testing.assert_close(means.centre, average, atol=1e-4, rtol=1e-4)
    a, b, c = ((part.amin(0) + part.amax(0)) / 2 for part in parts)
    torch.testing.assert_close(middles.centre, a / 4 + b / 4 + c / 2, atol=1e-4, rtol=1e-4)
    assert torch.equal(last.sample, parts[-1]) and torch.equal(pooled.sample, x)
    assert torch.equal(last.largest, x.abs().amax(0))


def test_an_attention_sink_counts_as_four_ordinary_tokens_long():
    x = torch.ones(9, 4)
    x[0] *= 1000
    assert (x * _token_weights(x))[:, 0].tolist() == pytest.approx([4] + 8 * [1])
    x[1:] = 0  # nothing to compare it with
    assert torch.equal(x * _token_weights(x), x)
