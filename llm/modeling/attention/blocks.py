"""Attention over a tree of segments on a CPU, without masks and without copies of any keys.

The tree's mask is a union of rectangles and triangles. Each is one call of the flash kernel on
slices, and the results are merged by their log-sum-exps (LSE). The backward kernel rebuilds its
attention weights from the LSE and the output that it is given. So with the merged ones, each call
returns its exact share of the gradients.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from llm.data.batching.layout import Layout


class Block(NamedTuple):
    queries: slice
    keys: slice
    # A causal block is a run of tokens that attends to itself. In any other, all see all.
    is_causal: bool


def block_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float
) -> Tensor:
    """Attends on [tokens, heads, size]. The keys and values of any prefix come first."""
    past = len(key) - len(query)
    if (name := ("blocks", past)) not in layout.kernel_cache:
        layout.kernel_cache[name] = _blocks(layout, past)
    return _BlockAttention.apply(query, key, value, layout.kernel_cache[name], scale)


def _blocks(layout: Layout, past: int) -> list[Block]:
    """The causal blocks come first, and cover each query once, in order."""
    segments = layout.segments
    # A segment that directly follows its parent extends the parent's causal block.
    firsts = [i for i, segment in enumerate(segments) if segment.ancestors[-1:] != (i - 1,)]
    ends = [*(segments[index].start for index in firsts[1:]), layout.length]
    causal: list[Block] = []
    # For each run of keys, the runs of later queries that see all of it.
    readers = {(0, past): [(0, layout.length)]} if past else {}
    for first, end in zip(firsts, ends, strict=True):
        start = segments[first].start
        causal.append(Block(slice(start, end), slice(past + start, past + end), True))
        seen: list[tuple[int, int]] = []
        for ancestor in map(segments.__getitem__, segments[first].ancestors):
            _add_run(seen, past + ancestor.start, past + ancestor.start + ancestor.length)
        for keys in seen:
            _add_run(readers.setdefault(keys, []), start, end)
    full = [Block(slice(*q), slice(*k), False) for k, runs in readers.items() for q in runs]
    return causal + full


def _add_run(runs: list[tuple[int, int]], start: int, end: int) -> None:
    if runs and runs[-1][1] == start:
        start = runs.pop()[0]
    runs.append((start, end))


def _heads_first(x: Tensor, span: slice) -> Tensor:
    return x[span].transpose(0, 1).unsqueeze(0)


def _tokens_first(x: Tensor) -> Tensor:
    return x.squeeze(0).transpose(0, 1)


class _BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float
    ) -> Tensor:
        query, key, value = (
            x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value)
        )
        wide = torch.promote_types(query.dtype, torch.float32)
        output = query.new_empty(query.shape, dtype=wide)
        lse = query.new_empty(query.shape[:2], dtype=wide)
        for rows, keys, is_causal in blocks:
            results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
                _heads_first(query, rows),
                _heads_first(key, keys),
                _heads_first(value, keys),
                is_causal=is_causal,
                scale=scale,
            )
            part, part_lse = map(_tokens_first, results)
            if is_causal:
                output[rows], lse[rows] = part, part_lse
            else:
                output[rows].lerp_(part.to(wide), (part_lse - lse[rows]).sigmoid().unsqueeze(-1))
                lse[rows] = torch.logaddexp(lse[rows], part_lse)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        totals = [x.new_zeros(x.shape, dtype=lse.dtype) for x in (query, key, value)]
        for rows, keys, is_causal in ctx.blocks:
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
                _heads_first(grad, rows),
                _heads_first(query, rows),
                _heads_first(key, keys),
                _heads_first(value, keys),
                _heads_first(output, rows),
                _heads_first(lse, rows),
                0.0,  # dropout
                is_causal,
                scale=ctx.scale,
            )
            for total, span, part in zip(totals, (rows, keys, keys), parts, strict=True):
                total[span].add_(_tokens_first(part))
        return *(total.to(query.dtype) for total in totals), None, None
