"""Attention over deep trees: its result, and the memory that it keeps."""

import pytest
import torch
from torch.nn import functional as F

from llm.data.batching.layout import Layout
from llm.modeling.attention import varlen
from llm.modeling.attention.portable import portable_attention
from tests.modeling.test_kernels import replace_flash
from tests.support.memory import Allocations

SCALE = 0.3


def conversation(turns, past=0, history_first=False):
    """Each turn adds to the history, and has a reply that no later turn sees."""
    layout, histories = Layout(prefix=past), [()]
    for _ in range(turns):
        histories.append(layout.add(7, histories[-1]))
        if not history_first:
            layout.add(5, histories[-1])
    if history_first:
        for history in reversed(histories):
            layout.add(5, history)
    return layout


def inputs_for(layout):
    torch.manual_seed(0)
    keys = layout.past + layout.length
    shapes = ((layout.length, 4, 8), (keys, 2, 8), (keys, 2, 8))
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def masked_attention(query, key, value, layout, scale, window):
    mask = torch.zeros(layout.length, len(key), dtype=torch.bool)
    for index, segment in enumerate(layout.segments):
        seen = [*range(layout.past), *(layout.past + layout.places((*segment.ancestors, index)))]
        for back in range(segment.length):
            mask[seen[-1 - back] - layout.past, seen[: len(seen) - back][-(window or 999) :]] = True
    by_head = (x.transpose(0, 1) for x in (query, key, value))
    output = F.scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=True)
    return output.transpose(0, 1)


@pytest.fixture(params=[portable_attention, varlen.varlen_attention])
def attend(request, monkeypatch):
    replace_flash(monkeypatch)
    monkeypatch.setattr(varlen, "_GATHERED_KEYS", 1)
    return request.param


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize(("past", "history_first"), [(0, False), (0, True), (6, True)])
def test_a_deep_tree_gives_the_masked_result(attend, window, past, history_first):
    inputs = inputs_for(layout := conversation(8, past, history_first))
    outputs = (each(*inputs, layout, SCALE, window) for each in (attend, masked_attention))
    results = ((x, *torch.autograd.grad(x.square().sum(), inputs)) for x in outputs)
    for ours, expected in zip(*results, strict=True):
        torch.testing.assert_close(ours, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("window", [None, 100])
def test_the_memory_that_is_kept_grows_with_the_tree(attend, window):
    def kept_bytes(turns):
        storages = {}

        def keep(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        inputs = inputs_for(layout := conversation(turns))
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            output = attend(*inputs, layout, SCALE, window)
        assert output.requires_grad
        return sum(storages.values())

    assert kept_bytes(40) <= 4.1 * kept_bytes(10)


@pytest.mark.parametrize("history_first", [False, True])
def test_the_peak_of_the_backward_pass_grows_with_the_tree(history_first):
    def peak(turns):
        inputs = inputs_for(layout := conversation(turns, history_first=history_first))
        with Allocations() as allocations:
            portable_attention(*inputs, layout, SCALE, window=9).sum().backward()
        return allocations.peak

    assert peak(24) <= 4.1 * peak(6)
