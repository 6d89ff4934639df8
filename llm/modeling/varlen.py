"""Runs a layout through torch's variable-length flash attention, in one call."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm.data.layout import Layout


@dataclass(frozen=True)
class VarlenPlan:
    query_borders: Tensor
    key_borders: Tensor
    longest_query: int
    longest_key: int
    # Each segment's keys, its ancestors' first. None where no segment has a parent.
    key_places: Tensor | None


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, window: int | None
) -> Tensor:
    """Attends on [tokens, heads, size], with any prefix's and stem's keys and values first.

    Ancestors' keys are copied in front of each child's own, and the kernel aligns its causal mask
    to the last key. Merging two partial attentions would save the copy, but the kernel's backward
    pass ignores the gradient of the log-sum-exp, and that would be silently wrong.
    """
    if query.device not in layout.derived:
        layout.derived[query.device] = _plan(layout, query.device)
    plan = layout.derived[query.device]
    if plan.key_places is not None:
        key, value = key.index_select(0, plan.key_places), value.index_select(0, plan.key_places)
    return flash_attention(query, key, value, plan, scale, window)


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, plan: VarlenPlan, scale: float, window: int | None
) -> Tensor:
    """The operator behind torch's `varlen_attn`.

    That function adds a layer of Python to each call, and in torch 2.11 it does not take grouped
    heads, which the operator does.
    """
    return torch.ops.aten._flash_attention_forward.default(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        plan.query_borders,
        plan.key_borders,
        plan.longest_query,
        plan.longest_key,
        0.0,  # dropout
        window is None,  # is_causal, which a window that ends at the query implies
        False,  # return_debug_mask
        scale=scale,
        window_size_left=-1 if window is None else window - 1,
        window_size_right=0,
    )[0]


def _plan(layout: Layout, device: torch.device) -> VarlenPlan:
    seen = [layout.places((*s.ancestors, index)) for index, s in enumerate(layout.segments)]
    seen = [np.concatenate([np.arange(layout.past), places + layout.past]) for places in seen]
    queries, keys = [s.length for s in layout.segments], [len(places) for places in seen]

    def send(numbers: Any, dtype: torch.dtype) -> Tensor:
        return torch.as_tensor(numbers, dtype=dtype).to(device, non_blocking=True)

    return VarlenPlan(
        query_borders=send([0, *accumulate(queries)], torch.int32),
        key_borders=send([0, *accumulate(keys)], torch.int32),
        longest_query=max(queries),
        longest_key=max(keys),
        key_places=None if keys == queries else send(np.concatenate(seen), torch.int64),
    )
