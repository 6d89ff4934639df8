"""One forward pass over the KV cache: what its attention and recurrent layers compute.

The pass is one flat run of tokens: first the requests that decode one token each, longest first,
and then the chunks of prompts. A layer writes all its new keys and values before it reads any, so a
request can use a prefix that another one computes in the same pass.
"""

import functools
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from llm.data.batching.batches import Batch
from llm.data.batching.layout import Layout
from llm.inference.kv_cache import KVCache
from llm.inference.requests import Chunk, Slots
from llm.modeling.attention import varlen
from llm.modeling.attention.portable import attention_weights, portable_attention
from llm.modeling.devices import send
from llm.modeling.ops.portable import TorchOps
from llm.modeling.recurrent.recurrences import Recurrence

# CUDA's kernel copies a mask whose rows are not a multiple of this.
_ALIGNMENT = 16
# The padding that one more attention call must save, in tokens, on a CPU and on an accelerator.
_CPU_CALL_COST, _DEVICE_CALL_COST = 256, 16384
# The most keys that one call gathers, unless a single request has more.
_MAX_GATHERED = 2**16


class _DecodingGroup(NamedTuple):
    """Decoding requests of similar lengths, padded to the longest."""

    rows: slice
    # [requests * width]
    slots: Tensor
    # [requests, 1, 1, width]: 0, or -inf for padding.
    mask: Tensor


class CachedPass:
    """It is the `GenerationCache` of the pass's `ForwardContext`."""

    def __init__(
        self, cache: KVCache, chunks: Sequence[Chunk], use_varlen: bool, kernels: TorchOps
    ) -> None:
        self._cache, self._use_varlen, self._kernels = cache, use_varlen, kernels
        self.chunks = sorted(chunks, key=lambda chunk: (chunk.length > 1, -chunk.end))
        # Where each chunk starts in the pass, and where the last one ends.
        self.offsets = [0, *accumulate(chunk.length for chunk in self.chunks)]
        self._num_decoding = sum(chunk.length == 1 for chunk in chunks)
        self._virtual_slots = np.arange(cache.virtual_tokens)
        # Each chunk's recurrent states after the pass.
        self.recurrent_states: list[dict[Hashable, Tensor]] = [{} for _ in chunks]
        # Index tensors, which the first layer that needs them builds for all.
        self._plans: dict[Hashable, Any] = {}

    def batch(self, logit_indices: Sequence[int]) -> Batch:
        tokens = [request.token_range(start, end) for request, start, end in self.chunks]
        positions = [np.arange(start, end) for _, start, end in self.chunks]
        batch, _ = Batch.from_rows(
            [np.concatenate(tokens)],
            flat=True,
            virtual_tokens=self._cache.virtual_tokens,
            positions=[np.concatenate(positions)],
        )
        batch.logit_indices = torch.tensor(logit_indices, dtype=torch.long)
        return batch

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Writes one layer's keys and values to the cache, and returns its attention output.

        `query` and the result are [tokens, heads, head size]. `key` and `value` are [tokens, KV
        heads, head size], after those of any virtual tokens.
        """
        new, device = torch.stack([key, value], 1), key.device
        layer = self._cache.layer(module, new)
        if device not in self._plans:
            written = [request.slots[start:end] for request, start, end in self.chunks]
            self._plans[device] = _joined([self._virtual_slots, *written], device)
        layer.index_copy_(0, self._plans[device], new)

        outputs = []
        if self._num_decoding:
            outputs += self._decode(query, layer, scale, window, softcap, sinks)
        if self._num_decoding < len(self.chunks):
            outputs += self._prefill(query, layer, scale, window, softcap, sinks)
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def recur(self, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        """Advances one recurrent state of every request. Inputs and result are [1, tokens, ...]."""
        key, outputs, finals = recurrence.key, [], list[Tensor]()
        states: list[Any] = [chunk.request.recurrent_states.get(key) for chunk in self.chunks]
        # A prompt of one token has no state yet. It is the shortest, and so comes after the rest.
        together = sum(state is not None for state in states[: self._num_decoding])
        if together:
            rows = [x[0, :together, None] for x in inputs]
            output, final = recurrence.advance(rows, torch.cat(states[:together]))
            outputs.append(output.transpose(0, 1))
            finals += final.split(1)
        for index in range(together, len(self.chunks)):
            own = [x[:, self.offsets[index] : self.offsets[index + 1]] for x in inputs]
            output, final = recurrence.advance(own, states[index])
            outputs.append(output)
            finals.append(final.clone())  # a view would keep all of the chunk's inputs
        for own_states, final in zip(self.recurrent_states, finals, strict=True):
            own_states[key] = final
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]

    def _visible_slots(self, chunk: Chunk, window: int | None) -> Slots:
        slots = np.concatenate([self._virtual_slots, chunk.request.slots[: chunk.end]])
        return slots[-(window + chunk.length - 1) :] if window else slots

    def _decode(
        self,
        query: Tensor,
        layer: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> list[Tensor]:
        device, is_plain = layer.device, softcap is None and sinks is None
        if is_plain and (kernel := self._kernels.decoding_attention_for(query)):
            if (name := ("in place", device, window)) not in self._plans:
                visible = [
                    self._visible_slots(c, window) for c in self.chunks[: self._num_decoding]
                ]
                starts = torch.tensor([0, *accumulate(map(len, visible))])
                self._plans[name] = _joined(visible, device), starts
            return [kernel(query[: self._num_decoding], layer, *self._plans[name], scale)]
        if (name := ("padded", device, window)) not in self._plans:
            self._plans[name] = list(self._decoding_groups(window, device, layer.dtype))
        return [
            _padded_attention(query[group.rows], layer, group, scale, softcap, sinks)
            for group in self._plans[name]
        ]

    def _decoding_groups(
        self, window: int | None, device: torch.device, dtype: torch.dtype
    ) -> Iterator[_DecodingGroup]:
        visible = [self._visible_slots(each, window) for each in self.chunks[: self._num_decoding]]
        call_cost, first = _CPU_CALL_COST if device.type == "cpu" else _DEVICE_CALL_COST, 0
        for end in range(1, len(visible) + 1):
            width = len(visible[first]) + -len(visible[first]) % _ALIGNMENT
            if end < len(visible):
                saved = (len(visible[first]) - len(visible[end])) * (len(visible) - end)
                if saved < call_cost and (end - first + 1) * width <= _MAX_GATHERED:
                    continue
            slots = np.empty((end - first, width), np.int64)
            mask = np.zeros((end - first, 1, 1, width), np.float32)
            for row, own in enumerate(visible[first:end]):
                # Padding repeats its own slot: another's NaN would spoil the sum even if masked.
                slots[row, : len(own)], slots[row, len(own) :] = own, own[0]
                mask[row, ..., len(own) :] = -np.inf
            bias = send(torch.from_numpy(mask).to(dtype), device)
            yield _DecodingGroup(slice(first, end), _joined([slots.ravel()], device), bias)
            first = end

    def _prefill(
        self,
        query: Tensor,
        layer: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> list[Tensor]:
        chunks, device = self.chunks[self._num_decoding :], layer.device
        lengths, query = [chunk.length for chunk in chunks], query[self._num_decoding :]
        if (name := ("prefill", device, window)) not in self._plans:
            visible = [self._visible_slots(chunk, window) for chunk in chunks]
            counts = [len(each) for each in visible]
            borders = (
                torch.tensor([0, *accumulate(n)], dtype=torch.int32) for n in (lengths, counts)
            )
            cu_seqlens_q, cu_seqlens_k = (send(each, device) for each in borders)
            plan = varlen.VarlenPlan(
                slice(None), cu_seqlens_q, cu_seqlens_k, max(lengths), max(counts), None
            )
            self._plans[name] = _joined(visible, device), counts, plan
        slots, counts, plan = self._plans[name]
        is_plain = softcap is None and sinks is None
        if is_plain and self._use_varlen and query.shape[-1] <= varlen.MAX_HEAD_SIZE:
            keys, values = layer.index_select(0, slots).unbind(1)
            return [varlen.flash_forward(query, keys, values, plan, scale, window)[0]]
        attend = self._kernels.attention_for(query) if is_plain else None
        attend = attend or functools.partial(portable_attention, sinks=sinks, softcap=softcap)
        outputs = []
        for own_query, own_slots in zip(query.split(lengths), slots.split(counts), strict=True):
            keys, values = layer.index_select(0, own_slots).unbind(1)
            layout = Layout(prefix=len(keys) - len(own_query))
            layout.add(len(own_query))
            outputs.append(attend(own_query, keys, values, layout, scale, window))
        return outputs


def _padded_attention(
    query: Tensor,
    layer: Tensor,
    group: _DecodingGroup,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attends from one token of each request: [requests, heads, head size] to the same."""
    gathered = layer.index_select(0, group.slots).view(len(query), -1, *layer.shape[1:])
    keys, values = gathered.permute(2, 0, 3, 1, 4)  # each [requests, KV heads, width, head size]
    # Grouped-query attention: the heads of a group take the place of query positions.
    query = query.unflatten(1, (keys.shape[1], -1))
    if softcap is None and sinks is None:
        output = F.scaled_dot_product_attention(query, keys, values, group.mask, scale=scale)
    else:
        by_head = None if sinks is None else sinks.view(keys.shape[1], -1, 1)
        output = attention_weights(query, keys, group.mask == 0, scale, softcap, by_head) @ values
    return output.flatten(1, 2)


def _joined(parts: Sequence[Slots], device: torch.device) -> Tensor:
    return send(torch.from_numpy(np.concatenate(parts)), device)
