"""Runs a layout through torch's variable-length flash attention, usually in one call."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm.data.batching.layout import Layout

MAX_HEAD_SIZE = 256
# One call gathers this many keys at most, or as many as the batch has.
_GATHERED_KEYS = 2**16


@dataclass(frozen=True)
class VarlenPlan:
    """FlashAttention's description of a run of segments. It is built once for all layers."""

    queries: slice
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    # Gathers each segment's keys, with its ancestors' first. None if no segment has an ancestor.
    key_indices: Tensor | None

    def gather(self, x: Tensor) -> Tensor:
        return x.contiguous() if self.key_indices is None else x.index_select(0, self.key_indices)


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends on [tokens, heads, size], with the keys and values of any prefix first.

    Ancestors' keys are gathered in front of each child's own, and the kernel aligns its causal mask
    to the last key. Where that would make many copies, they last only for one call.
    """
    if query.device not in layout.kernel_cache:
        layout.kernel_cache[query.device] = (_plans(layout, query.device), layout.may_keep_copies())
    plans, may_keep_copies = layout.kernel_cache[query.device]
    if sinks is None and may_keep_copies:
        (plan,) = plans
        return flash_forward(query, plan.gather(key), plan.gather(value), plan, scale, window)[0]
    return _GatheringFlash.apply(query, key, value, sinks, plans, scale, window)


def flash_forward(
    query: Tensor, key: Tensor, value: Tensor, plan: VarlenPlan, scale: float, window: int | None
) -> tuple[Tensor, ...]:
    """The operator behind torch's `varlen_attn`. Its first two results are the output and the LSE.

    That function adds a layer of Python to each call, and in torch 2.11 it does not take grouped
    heads, which the operator does.
    """
    return torch.ops.aten._flash_attention_forward.default(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        *_arguments(plan, window),
        False,  # return_debug_mask
        **_options(scale, window),
    )


def _flash_backward(
    grad: Tensor,
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    plan: VarlenPlan,
    scale: float,
    window: int | None,
) -> tuple[Tensor, ...]:
    """The gradients of `inputs`, which are the query, key and value of a `flash_forward`."""
    output, lse, *rng = results
    return torch.ops.aten._flash_attention_backward.default(
        grad, *inputs, output, lse, *_arguments(plan, window), *rng, **_options(scale, window)
    )


def _arguments(plan: VarlenPlan, window: int | None) -> tuple[Any, ...]:
    dropout, is_causal = 0.0, window is None  # a window that ends at the query is causal anyway
    lengths = (plan.cu_seqlens_q, plan.cu_seqlens_k, plan.max_seqlen_q, plan.max_seqlen_k)
    return *lengths, dropout, is_causal


def _options(scale: float, window: int | None) -> dict[str, Any]:
    left = -1 if window is None else window - 1
    return {"scale": scale, "window_size_left": left, "window_size_right": 0}


class _GatheringFlash(torch.autograd.Function):
    """Flash attention that gathers its keys again in the backward pass, and that can have sinks.

    A sink is one more score in each head's softmax. It only adds to the log-sum-exp (LSE), and
    scales the output down to match. The backward kernel rebuilds the attention weights from the LSE
    and the output that it is given, so with the corrected ones it returns the exact gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        plans: list[VarlenPlan],
        scale: float,
        window: int | None,
    ) -> Tensor:
        query, outputs, sums = query.contiguous(), [], []
        for plan in plans:
            output, lse, *rng, _ = flash_forward(
                query[plan.queries], plan.gather(key), plan.gather(value), plan, scale, window
            )
            if sinks is not None:
                lse, without = torch.logaddexp(lse, sinks.float()[:, None]), lse  # [heads, tokens]
                output = (output * (without - lse).exp().T[..., None]).to(query.dtype).contiguous()
            outputs.append(output)
            sums.append(lse)
        output = _joined(outputs)
        ctx.save_for_backward(query, key, value, sinks, output, *sums)
        ctx.plans, ctx.scale, ctx.window, ctx.rng = plans, scale, window, rng
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, *sums = ctx.saved_tensors
        grad, grad_queries = grad.contiguous(), []
        # An ancestor's gradient is a sum over many segments, which 16 bits would round away.
        totals = [x.new_zeros(x.shape, dtype=torch.float32) for x in (key, value)]
        for plan, lse in zip(ctx.plans, sums, strict=True):
            rows = plan.queries
            inputs = (query[rows], plan.gather(key), plan.gather(value))
            grad_query, *parts = _flash_backward(
                grad[rows], inputs, (output[rows], lse, *ctx.rng), plan, ctx.scale, ctx.window
            )
            grad_queries.append(grad_query)
            for total, part in zip(totals, parts, strict=True):
                if plan.key_indices is None:
                    total += part
                else:
                    total.index_add_(0, plan.key_indices, part.float())
        grad_sinks = None
        if sinks is not None:
            weights = (sinks.float()[:, None] - _joined(sums, 1)).exp()
            grad_sinks = -(weights * (grad.float() * output).sum(-1).T).sum(1).to(sinks.dtype)
        grad_key, grad_value = (total.to(key.dtype) for total in totals)
        return _joined(grad_queries), grad_key, grad_value, grad_sinks, None, None, None


def _joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _plans(layout: Layout, device: torch.device) -> list[VarlenPlan]:
    """Cuts the segments into as few calls as keep the gathered keys within bounds."""
    lengths = layout.seen_lengths()
    if layout.may_keep_copies():
        return [_plan(layout, range(len(lengths)), device)]
    limit = max(_GATHERED_KEYS, layout.past + layout.length)
    cuts, gathered = [0], 0
    for index, length in enumerate(lengths):
        if gathered + length > limit:
            cuts.append(index)
            gathered = 0
        gathered += length
    return [_plan(layout, range(*ends), device) for ends in pairwise([*cuts, len(lengths)])]


def _plan(layout: Layout, indices: range, device: torch.device) -> VarlenPlan:
    segments = [layout.segments[index] for index in indices]
    seen = [layout.places((*layout.segments[index].ancestors, index)) for index in indices]
    seen = [np.concatenate([np.arange(layout.past), places + layout.past]) for places in seen]
    queries, keys = [s.length for s in segments], [len(places) for places in seen]
    is_whole_and_flat = keys == queries and len(segments) == len(layout.segments)

    def send(numbers: Any, dtype: torch.dtype) -> Tensor:
        return torch.as_tensor(numbers, dtype=dtype).to(device, non_blocking=True)

    return VarlenPlan(
        queries=slice(segments[0].start, segments[0].start + sum(queries)),
        cu_seqlens_q=send([0, *accumulate(queries)], torch.int32),
        cu_seqlens_k=send([0, *accumulate(keys)], torch.int32),
        max_seqlen_q=max(queries),
        max_seqlen_k=max(keys),
        key_indices=None if is_whole_and_flat else send(np.concatenate(seen), torch.int64),
    )
