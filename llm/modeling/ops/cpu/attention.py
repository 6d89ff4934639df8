"""Attention over a whole layout in one call of the C++ kernel, which copies no ancestor's keys."""

import math
from typing import Any

import torch
from torch import Tensor

from llm.data.batching.layout import Layout
from llm.modeling.ops.cpu.library import Library

# As in attention.h.
_BLOCK = 64
_NO_WINDOW = 2**31 - 1


def tree_attention(
    library: Library,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    scale: float,
    window: int | None,
) -> Tensor:
    """Attends on [tokens, heads, size]. The keys and values of any prefix come first."""
    if (len(query), len(key)) != (layout.length, layout.past + layout.length):
        raise ValueError("The queries and keys do not have the layout's length.")
    if scale <= 0:  # the kernel finds the largest score before it scales them
        raise ValueError("The attention's scale must be positive.")
    if "blocks_of_keys" not in layout.kernel_cache:
        layout.kernel_cache["blocks_of_keys"] = _blocks(layout)
    blocks = layout.kernel_cache["blocks_of_keys"]
    settings = (query.shape[-1], min(window or _NO_WINDOW, _NO_WINDOW), float(scale))
    return _Attention.apply(library, blocks, settings, query, key, value)


def _blocks(layout: Layout) -> Tensor:
    """[blocks, 4]: each one's first key, length, first position, and the block before it or -1."""
    blocks: list[tuple[int, int, int, int]] = []

    def add(start: int, length: int, previous: int) -> int:
        # Of about one size, in whole vectors, since a short block is slow.
        size = 16 * math.ceil(length / math.ceil(length / _BLOCK) / 16) if length else _BLOCK
        for offset in range(0, length, size):
            position = blocks[previous][1] + blocks[previous][2] if previous >= 0 else 0
            blocks.append((start + offset, min(size, length - offset), position, previous))
            previous = len(blocks) - 1
        return previous

    end_of_past = add(0, layout.past, -1)
    ends: list[int] = []
    for segment in layout.segments:
        previous = ends[segment.ancestors[-1]] if segment.ancestors else end_of_past
        ends.append(add(layout.past + segment.start, segment.length, previous))
    return torch.tensor(blocks, device="cpu")


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, library: Library, blocks: Tensor, settings: tuple[Any, ...], *inputs: Tensor
    ) -> Tensor:
        query, key, value = (x.contiguous() for x in inputs)
        output = torch.empty_like(query)
        log_sums = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        matrices = [x.flatten(1) for x in (query, key, value, output, log_sums)]
        library.call("attention", matrices, blocks.data_ptr(), len(blocks), *settings)
        ctx.library, ctx.blocks, ctx.settings = library, blocks, settings
        ctx.save_for_backward(query, key, value, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, blocks = [x.contiguous() for x in ctx.saved_tensors], ctx.blocks
        grads = [torch.empty_like(x) for x in saved[:3]]
        matrices = [x.flatten(1) for x in (*saved, grad.contiguous(), *grads)]
        ctx.library.call(
            "attention_backward", matrices, blocks.data_ptr(), len(blocks), *ctx.settings
        )
        return None, None, None, *grads
