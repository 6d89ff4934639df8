"""Attention over a layout in plain torch. It runs on any device, and in any dtype."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from llm.data.batching.layout import Layout
from llm.modeling.attention.blocks import block_attention

# Fused kernels want head sizes that are multiples of this.
_ALIGNMENT = 8


def portable_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """Attends on [tokens, heads, size]. The keys and values of any prefix come first.

    It runs piece by piece, because one mask for the whole batch would cost the full square.
    `sinks` is [heads]: a score that joins each softmax, and has no value.
    """
    if query.device.type != "cpu" or softcap is not None:
        # Only the CPU's kernel takes grouped heads together with a mask or fp32.
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    size, has_sink = value.shape[-1], sinks is not None
    if sinks is not None:
        query, key, value = _with_sink_token(query, key, value, sinks / scale)
    seen = layout.seen_lengths()
    if window is not None and window >= max(seen):
        window = None
    is_plain = query.device.type == "cpu" and not dropout and window is None and softcap is None
    if is_plain and sum(seen) > len(query):
        output = block_attention(query, key, value, layout, scale)
    else:
        attend = functools.partial(
            _attend, scale=scale, window=window, has_sink=has_sink, dropout=dropout, softcap=softcap
        )
        output = _segment_by_segment(attend, query, key, value, layout)
    return output[..., :size] if has_sink else output


def _segment_by_segment(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, layout: Layout
) -> Tensor:
    """Gives `attend` each segment's queries, and a copy of the keys and values that they see."""

    def joined(q: Tensor, *parts: Tensor) -> Tensor:
        return attend(q, torch.cat(parts[::2]), torch.cat(parts[1::2]))

    # One split, not many slices: each slice's gradient would be a tensor of the full length.
    past, lengths = len(key) - len(query), [segment.length for segment in layout.segments]
    before, *own = zip(key.split([past, *lengths]), value.split([past, *lengths]), strict=True)
    copies_again = torch.is_grad_enabled() and not layout.may_keep_copies()
    outputs = []
    for segment, q, keys_and_values in zip(layout.segments, query.split(lengths), own, strict=True):
        if not (segment.ancestors or past):
            outputs.append(attend(q, *keys_and_values))
            continue
        earlier = [*before, *(x for index in segment.ancestors for x in own[index])]
        if copies_again:
            last = _CopiedGradient.apply(*keys_and_values)
            outputs.append(checkpoint(joined, q, *earlier, *last, use_reentrant=False))
        else:
            outputs.append(joined(q, *earlier, *keys_and_values))
    return torch.cat(outputs)


class _CopiedGradient(torch.autograd.Function):
    """The identity, for a part of a `cat`.

    The part's gradient is a view of the whole one. It waits until all segments have theirs, and
    would keep each segment's copy of its ancestors' gradients alive so long.
    """

    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> tuple[Tensor, ...]:
        return tuple(part.view_as(part) for part in parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return tuple(grad.clone() for grad in grads)


def attention_weights(
    query: Tensor,
    key: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The weights [..., queries, keys], for what SDPA lacks. `sinks` is [..., queries, 1]."""
    scores = query @ key.mT * scale
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is None:
        return scores.softmax(-1, dtype=torch.float32).to(key.dtype)
    total = torch.logaddexp(scores.float().logsumexp(-1, keepdim=True), sinks.float())
    return (scores - total).exp().to(key.dtype)


def _with_sink_token(
    query: Tensor, key: Tensor, value: Tensor, products: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Expresses sinks as a first token, so that SDPA's fused kernels and their gradients apply.

    Each head gets one more dimension, in which a query holds its head's entry of `products`. Only
    the new token's key is not zero there, and its value is zero everywhere.
    """
    column = F.pad(products.to(query.dtype)[:, None], (0, _ALIGNMENT - 1))
    query = torch.cat([query, column.expand(len(query), -1, -1)], -1)
    key, value = (F.pad(x, (0, _ALIGNMENT, 0, 0, 1, 0)) for x in (key, value))
    key[0, :, -_ALIGNMENT] = 1
    return query, key, value


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    has_sink: bool,
    dropout: float,
    softcap: float | None,
) -> Tensor:
    """Causal attention, where the queries are aligned with the last keys."""
    length, past = len(query), len(key) - len(query)
    windowed = window is not None and window < len(key)
    mask = None
    if windowed or softcap is not None or past * 4 > length:
        mask = torch.ones(length, len(key), dtype=torch.bool, device=query.device).tril(past)
        if window is not None:
            mask = mask.triu(past - window + 1)
        if has_sink:
            mask[:, 0] = True
    elif past:
        # Padding the queries to a square allows the causal kernel, which skips half the work.
        query = F.pad(query, (0, 0, 0, 0, past, 0))

    q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (query, key, value))
    if mask is not None and softcap is not None:
        output = F.dropout(attention_weights(q, k, mask, scale, softcap), dropout) @ v
    else:
        output = F.scaled_dot_product_attention(
            q, k, v, mask, dropout, mask is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    output = output.squeeze(0).transpose(0, 1)
    return output if len(output) == length else output[-length:]
