"""Attention over a flat batch: a token attends to its segment's ancestors, and to its own past.

The layout arrives as a forward argument, so under gradient checkpointing a recomputed layer gets
the same layout as the first time.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from llm.data.batching.layout import Layout
from llm.errors import first_line
from llm.modeling.attention.shifted import Attend, shifted_attention
from llm.modeling.attention.varlen import varlen_attention
from llm.modeling.precision import compute_dtype

NAME = "sculler_segments"


def segment_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    use_varlen: bool = False,
    keep_states: Callable[[nn.Module, tuple[Tensor, Tensor]], object] | None = None,
    slots: Callable[..., Tensor] | None = None,
    shift_group: int = 0,
    recompute: Callable[..., Tensor] | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Implements transformers' attention interface, from [1, heads, tokens, head size].

    Returns [1, tokens, heads, head size]. The keyword arguments up to `recompute` are ours, and
    the model passes them through from its own forward call. The rest are the model's.
    """
    # Under autocast, the rotary embedding may have left queries and keys in fp32.
    dtype = compute_dtype(value)
    query, key, value = (x.squeeze(0).transpose(0, 1).to(dtype) for x in (query, key, value))
    if keep_states is not None:
        keep_states(module, (key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    attend: Attend
    if use_varlen and not dropout and softcap is None:
        attend = functools.partial(varlen_attention, scale=scale, window=sliding_window)
    else:
        attend = functools.partial(
            portable_attention, scale=scale, window=sliding_window, dropout=dropout, softcap=softcap
        )
    if shift_group:
        attend = functools.partial(shifted_attention, attend, shift_group)

    def core(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if layout.shared_prefix:
            stem_key, stem_value = layout.shared_prefix.states[module]
            k, v = torch.cat([stem_key.to(dtype), k]), torch.cat([stem_value.to(dtype), v])
        return attend(q, k, v, layout)

    if slots:
        output = slots(module, core, query, key, value, scale, sliding_window, softcap)
    else:
        output = recompute(core, query, key, value) if recompute else core(query, key, value)
    return output.unsqueeze(0), None


def portable_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    scale: float,
    window: int | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """Attends on [tokens, heads, size]. The keys and values of any prefix come first.

    It runs one segment at a time, because one block-diagonal mask would cost the full square.
    """
    if query.device.type != "cpu" or softcap is not None:
        # Only the CPU's kernel takes grouped heads together with a mask or fp32.
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    # One split, not many slices: each slice's gradient would be a tensor of the full length.
    lengths = [segment.length for segment in layout.segments]
    queries = query.split(lengths)
    stem_key, *keys = key.split([layout.past, *lengths])
    stem_value, *values = value.split([layout.past, *lengths])
    outputs = []
    for index, segment in enumerate(layout.segments):
        q, k, v = queries[index], keys[index], values[index]
        if segment.ancestors or layout.past:
            k = torch.cat([stem_key, *(keys[ancestor] for ancestor in segment.ancestors), k])
            v = torch.cat([stem_value, *(values[ancestor] for ancestor in segment.ancestors), v])
        outputs.append(_attend(q, k, v, scale, window, dropout, softcap))
    return torch.cat(outputs)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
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
    elif past:
        # Padding the queries to a square allows the causal kernel, which skips half the work.
        query = F.pad(query, (0, 0, 0, 0, past, 0))

    q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (query, key, value))
    if mask is not None and softcap is not None:
        output = F.dropout(softcapped_attention_weights(q, k, mask, scale, softcap), dropout) @ v
    else:
        output = F.scaled_dot_product_attention(
            q, k, v, mask, dropout, mask is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    output = output.squeeze(0).transpose(0, 1)
    return output if len(output) == length else output[-length:]


def softcapped_attention_weights(
    query: Tensor, key: Tensor, seen: Tensor, scale: float, cap: float
) -> Tensor:
    """Attention weights under a soft cap, which no fused kernel has."""
    scores = (query @ key.mT * (scale / cap)).tanh() * cap
    return scores.masked_fill(~seen, -torch.inf).softmax(-1, dtype=torch.float32).to(key.dtype)


def why_not_varlen(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Compares the variable-length kernel with the portable path. Returns the problem, if any."""
    if dtype == torch.float32:
        return "it needs bf16 or fp16"
    layout = Layout()
    parent = layout.add(21)
    for length, ancestors in ((9, parent), (40, parent), (17, ())):
        layout.add(length, ancestors)
    generator = torch.Generator().manual_seed(0)
    query, key, value, slope = (
        torch.randn(layout.length, heads, head_size, generator=generator).to(device, dtype)
        for heads in (4, 2, 2, 4)
    )

    def outcome(attend: Any, window: int | None, as_type: torch.dtype) -> Tensor:
        inputs = [x.to(as_type).detach().requires_grad_() for x in (query, key, value)]
        output = attend(*inputs, layout, 0.7 * head_size**-0.5, window)
        gradients = torch.autograd.grad(output, inputs, slope.to(as_type))
        return torch.cat([x.detach().float().flatten() for x in (output, *gradients)])

    for window in (None, 12):
        try:
            with torch.enable_grad():
                fast = outcome(varlen_attention, window, dtype)
                exact = outcome(portable_attention, window, torch.float32)
        except (RuntimeError, TypeError, ValueError, ImportError) as error:
            return f"it fails here with {type(error).__name__}: {first_line(error):.120}"
        if not (fast - exact).norm() < 0.02 * exact.norm():
            return "its result differs from the portable path's"
    return None
