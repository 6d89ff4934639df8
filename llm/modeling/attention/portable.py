"""Attention over a layout in plain torch. It runs on any device, and in any dtype."""

import torch
from torch import Tensor
from torch.nn import functional as F

from llm.data.batching.layout import Layout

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

    It runs one segment at a time, because one block-diagonal mask would cost the full square.
    `sinks` is [heads]: a score that joins each softmax, and has no value.
    """
    if query.device.type != "cpu" or softcap is not None:
        # Only the CPU's kernel takes grouped heads together with a mask or fp32.
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    size, past, has_sink = value.shape[-1], layout.past, sinks is not None
    if sinks is not None:
        query, key, value = _with_sink_token(query, key, value, sinks / scale)
        past += 1
    # One split, not many slices: each slice's gradient would be a tensor of the full length.
    lengths = [segment.length for segment in layout.segments]
    queries = query.split(lengths)
    past_key, *keys = key.split([past, *lengths])
    past_value, *values = value.split([past, *lengths])
    outputs = []
    for index, segment in enumerate(layout.segments):
        q, k, v = queries[index], keys[index], values[index]
        if segment.ancestors or past:
            k = torch.cat([past_key, *(keys[ancestor] for ancestor in segment.ancestors), k])
            v = torch.cat([past_value, *(values[ancestor] for ancestor in segment.ancestors), v])
        outputs.append(_attend(q, k, v, scale, window, has_sink, dropout, softcap))
    output = torch.cat(outputs)
    return output[..., :size] if has_sink else output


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
