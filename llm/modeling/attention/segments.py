"""Attention over a flat batch: a token attends to its segment's ancestors, and to its own past."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from llm.errors import ScullerError
from llm.modeling.attention.portable import portable_attention
from llm.modeling.attention.shifted import Attend, shifted_attention
from llm.modeling.attention.varlen import MAX_HEAD_SIZE, varlen_attention
from llm.modeling.forward_context import ForwardContext
from llm.modeling.precision import compute_dtype

NAME = "sculler_segments"

# Arguments that models pass on to their attention function, and that do not change its result.
_HARMLESS = {
    *("position_ids", "position_embeddings", "cache_position", "use_cache", "logits_to_keep"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    *("seq_idx", "cache", "past_key_values"),
}


def segment_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    forward_context: ForwardContext | None = None,
    recompute: Callable[..., Tensor] | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Implements transformers' attention interface, from [1, heads, tokens, head size].

    Returns [1, tokens, heads, value size]. `forward_context` and `recompute` are ours, and the
    model passes them through from its own forward call. `s_aux` holds the attention sinks.
    """
    if forward_context is None:
        raise ScullerError("The model does not pass our arguments on to its attention function.")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    _refuse_unknown(attention_mask, is_causal, s_aux is not None and softcap is not None, others)
    context, layout = forward_context, forward_context.layout
    context.windows.append(sliding_window)
    # Under autocast, the rotary embedding may have left queries and keys in fp32.
    dtype = compute_dtype(value)
    query, key, value = (x.squeeze(0).transpose(0, 1).to(dtype) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # Fused kernels need one head size, but in MLA the values may be narrower than the keys.
    value_size, size = value.shape[-1], max(key.shape[-1], value.shape[-1])
    if key.shape[-1] != value_size:
        query, key, value = (F.pad(x, (0, size - x.shape[-1])) for x in (query, key, value))

    attend: Attend
    is_plain = not dropout and softcap is None
    if is_plain and context.use_varlen and size <= MAX_HEAD_SIZE:
        attend = functools.partial(varlen_attention, scale=scale, window=sliding_window)
    elif is_plain and s_aux is None and (kernel := context.kernels.attention_for(query)):
        attend = functools.partial(_without_sinks, kernel, scale, sliding_window)
    else:
        attend = functools.partial(
            portable_attention, scale=scale, window=sliding_window, dropout=dropout, softcap=softcap
        )
    if context.shift_group:
        attend = functools.partial(shifted_attention, attend, context.shift_group)

    def after_prefix(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if not layout.shared_prefix:
            return k, v
        past_key, past_value = layout.shared_prefix.states[module]
        return torch.cat([past_key.to(dtype), k]), torch.cat([past_value.to(dtype), v])

    def core(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, *after_prefix(k, v), layout, sinks=s_aux)

    if context.keep_states:
        end = layout.past + layout.segments[0].length
        context.keep_states(module, tuple(x[:end] for x in after_prefix(key, value)))
    if context.cache:
        output = context.cache.attend(
            module, query, key, value, scale, sliding_window, softcap, s_aux
        )
    else:
        output = recompute(core, query, key, value) if recompute else core(query, key, value)
    return (output if size == value_size else output[..., :value_size]).unsqueeze(0), None


def _without_sinks(
    kernel: Callable[..., Tensor], scale: float, window: int | None, *inputs: Any, sinks: None
) -> Tensor:
    return kernel(*inputs, scale, window)


def _refuse_unknown(
    mask: Tensor | None, is_causal: bool | None, has_capped_sinks: bool, others: dict[str, Any]
) -> None:
    """Ignoring any of these would silently compute something else than the model does."""
    unknown = [name for name in others.keys() - _HARMLESS if others[name] is not None]
    if mask is not None:
        unknown.append("a mask of its own")
    if is_causal is False:
        unknown.append("is_causal=False")
    if has_capped_sinks:
        unknown.append("both sinks and a soft cap")
    if unknown:
        raise ScullerError(
            f"The model's attention takes {', '.join(sorted(unknown))}, which flat batches do not "
            "support. Set fast_path to false."
        )
