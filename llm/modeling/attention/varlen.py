"""Runs a layout through torch's variable-length flash attention, in one call."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm.data.batching.layout import Layout

MAX_HEAD_SIZE = 256


@dataclass(frozen=True)
class VarlenPlan:
    """FlashAttention's description of a layout. It is built once for all layers."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    # Gathers each segment's keys, with its ancestors' first. None if no segment has an ancestor.
    key_indices: Tensor | None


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

    Ancestors' keys are copied in front of each child's own, and the kernel aligns its causal mask
    to the last key. Merging two partial attentions would save the copy, but the kernel's backward
    pass ignores the gradient of the log-sum-exp, and that would be silently wrong.
    """
    if query.device not in layout.kernel_cache:
        layout.kernel_cache[query.device] = _plan(layout, query.device)
    plan = layout.kernel_cache[query.device]
    if plan.key_indices is not None:
        key, value = key.index_select(0, plan.key_indices), value.index_select(0, plan.key_indices)
    if sinks is not None:
        return _FlashWithSinks.apply(query, key, value, sinks, plan, scale, window)
    return flash_attention(query, key, value, plan, scale, window)


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, plan: VarlenPlan, scale: float, window: int | None
) -> Tensor:
    return _flash_forward(query, key, value, plan, scale, window)[0]


def _flash_forward(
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


def _arguments(plan: VarlenPlan, window: int | None) -> tuple[Any, ...]:
    dropout, is_causal = 0.0, window is None  # a window that ends at the query is causal anyway
    lengths = (plan.cu_seqlens_q, plan.cu_seqlens_k, plan.max_seqlen_q, plan.max_seqlen_k)
    return *lengths, dropout, is_causal


def _options(scale: float, window: int | None) -> dict[str, Any]:
    left = -1 if window is None else window - 1
    return {"scale": scale, "window_size_left": left, "window_size_right": 0}


class _FlashWithSinks(torch.autograd.Function):
    """Flash attention with one more score in each head's softmax.

    A sink only adds to the log-sum-exp (LSE), and scales the output down to match. The backward
    kernel rebuilds the attention weights from the LSE and the output that it is given. So with the
    corrected ones it returns the exact gradients, and needs no gradient of the LSE.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        plan: VarlenPlan,
        scale: float,
        window: int | None,
    ) -> Tensor:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        output, lse, rng_state, unused, _ = _flash_forward(query, key, value, plan, scale, window)
        total = torch.logaddexp(lse, sinks.float()[:, None])  # [heads, tokens]
        output = (output * (lse - total).exp().T[..., None]).to(query.dtype).contiguous()
        ctx.save_for_backward(query, key, value, output, total, sinks, rng_state, unused)
        ctx.arguments, ctx.options = _arguments(plan, window), _options(scale, window)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, total, sinks, *rng = ctx.saved_tensors
        grads = torch.ops.aten._flash_attention_backward.default(
            grad.contiguous(), query, key, value, output, total, *ctx.arguments, *rng, **ctx.options
        )
        sink_weights = (sinks.float()[:, None] - total).exp()
        grad_sinks = -(sink_weights * (grad.float() * output).sum(-1).T).sum(1)
        return *grads, grad_sinks.to(sinks.dtype), None, None, None


def _plan(layout: Layout, device: torch.device) -> VarlenPlan:
    seen = [layout.places((*s.ancestors, index)) for index, s in enumerate(layout.segments)]
    seen = [np.concatenate([np.arange(layout.past), places + layout.past]) for places in seen]
    queries, keys = [s.length for s in layout.segments], [len(places) for places in seen]

    def send(numbers: Any, dtype: torch.dtype) -> Tensor:
        return torch.as_tensor(numbers, dtype=dtype).to(device, non_blocking=True)

    return VarlenPlan(
        cu_seqlens_q=send([0, *accumulate(queries)], torch.int32),
        cu_seqlens_k=send([0, *accumulate(keys)], torch.int32),
        max_seqlen_q=max(queries),
        max_seqlen_k=max(keys),
        key_indices=None if keys == queries else send(np.concatenate(seen), torch.int64),
    )
