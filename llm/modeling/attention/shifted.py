"""LongLoRA's shifted sparse attention: attention within groups, shifted for half the heads."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from llm.data.batching.layout import Layout

# (query, key, value, layout, sinks=...) to the output.
Attend = Callable[..., Tensor]


def shifted_attention(
    attend: Attend,
    group: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    sinks: Tensor | None,
) -> Tensor:
    """Attends on [tokens, heads, size]. Each segment must be one whole example."""
    if key.shape[1] % 2:  # the two halves of the query heads would share a key head
        copies = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    halves = [x.split([x.shape[1] // 2, -(-x.shape[1] // 2)], 1) for x in (query, key, value)]
    sink_halves = [None, None] if sinks is None else sinks.tensor_split([len(sinks) // 2])
    outputs = [
        attend(q, k, v, _grouped(layout, group, first), sinks=own_sinks)
        for q, k, v, own_sinks, first in zip(*halves, sink_halves, (group, group // 2), strict=True)
        if q.shape[1]
    ]
    return torch.cat(outputs, 1)


def _grouped(layout: Layout, group: int, first: int) -> Layout:
    """Cuts each example into groups. Wrapping around would let a token attend to its future."""
    if (key := ("groups", group, first)) not in layout.kernel_cache:
        layout.kernel_cache[key] = groups = Layout()
        for segment in layout.segments:
            for start, end in pairwise([0, *range(first, segment.length, group), segment.length]):
                groups.add(end - start)
    return layout.kernel_cache[key]
