"""The KV cache for continuous batching. Each running request has a slot, written in place.

A forward pass is one flat run of tokens: first one token of each request that is decoding, and
then the whole prompts of the requests that are being prefilled.

A recurrent layer has no keys and values. Its slot holds its state, which has a fixed size.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from llm.data.batching.layout import Layout, SharedPrefix
from llm.inference.engine import TokenIndices
from llm.modeling.attention.portable import attention_weights
from llm.modeling.recurrent.recurrences import Recurrence

_GROWTH_TOKENS = 256


class KVCache:
    def __init__(
        self, num_slots: int, shared_prefix: SharedPrefix | None, prefix_length: int
    ) -> None:
        """Every slot starts with `prefix_length` positions: the learned and the shared prefix."""
        self.num_slots, self.prefix_length = num_slots, prefix_length
        self.shared_prefix = shared_prefix
        # The cached positions of each slot in use. Those slots are always the first ones.
        self.lengths: list[int] = []
        # For each attention module: [2 (keys, values), slots, KV heads, positions, head size].
        self._states: dict[nn.Module, Tensor] = {}
        # For each convolution or scan of a recurrent layer: [slots, ...].
        self._recurrent_states: dict[Hashable, Tensor] = {}

    def plan_step(self, prefill_indices: TokenIndices) -> None:
        """Gives each new prompt a slot, and works out where the next pass writes its keys.

        `prefill_indices` has, for each new prompt, the indices of its tokens in the prefill part
        of the pass. Prompts that start alike share indices.
        """
        self._num_decoding = decoding = len(self.lengths)
        writes = [np.array([range(decoding), self.lengths, range(decoding)], np.int64)]
        for slot, indices in enumerate(prefill_indices, decoding):
            positions = self.prefix_length + np.arange(len(indices))
            writes.append(np.stack([np.full(len(indices), slot), positions, decoding + indices]))
        self._writes = torch.from_numpy(np.concatenate(writes, 1))
        self.lengths = [n + 1 for n in self.lengths] + [
            self.prefix_length + len(p) for p in prefill_indices
        ]
        self._prompt_ends = [int(indices[-1]) + 1 for indices in prefill_indices]
        self._step_cache: dict[Any, Any] = {}

    def keep(self, slots: Sequence[int]) -> list[int]:
        """Keeps these slots and frees the others. The last requests move into the gaps.

        Returns the old slot of each request, in the new order.
        """
        movers = (slot for slot in slots if slot >= len(slots))
        order = [slot if slot in slots else next(movers) for slot in range(len(slots))]
        for new, old in enumerate(order):
            span = slice(self.prefix_length, self.lengths[old])
            if new != old:
                for states in self._states.values():
                    states[:, new, :, span] = states[:, old, :, span]
                for states in self._recurrent_states.values():
                    states[new] = states[old]
        self.lengths = [self.lengths[old] for old in order]
        return order

    def attend(
        self,
        module: nn.Module,
        prefill_attention: Callable[[Tensor, Tensor, Tensor], Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Writes one layer's keys and values to the cache, and returns its attention output.

        `query` and the result are [tokens, heads, head size]; `key` and `value` are [tokens, KV
        heads, head size]. `prefill_attention` attends among the new prompts' tokens.
        """
        decoding, device = self._num_decoding, key.device
        keys, values = self._allocate(module, key)
        if device not in self._step_cache:
            self._step_cache[device] = tuple(self._writes.to(device))
        slots, positions, sources = self._step_cache[device]
        has_prefill = len(key) > decoding
        keys[slots, :, positions] = key[sources] if has_prefill else key
        values[slots, :, positions] = value[sources] if has_prefill else value

        outputs = []
        if decoding:
            span, mask = self._decode_mask(device, window)
            k, v = keys[:decoding, :, span], values[:decoding, :, span]
            # Grouped-query attention: the heads of a group take the place of query positions.
            q = query[:decoding].unflatten(1, (k.shape[1], -1))
            if softcap is None and sinks is None:
                output = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
            else:
                by_head = None if sinks is None else sinks.view(k.shape[1], -1, 1)
                output = attention_weights(q, k, mask, scale, softcap, by_head) @ v
            outputs.append(output.flatten(1, 2))
        if has_prefill:
            outputs.append(prefill_attention(query[decoding:], key[decoding:], value[decoding:]))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def recur(self, recurrence: Recurrence, inputs: Sequence[Tensor], layout: Layout) -> Tensor:
        """Advances one recurrent state of every request, and returns the outputs.

        The inputs and the result are [1, tokens, ...]. `layout` is that of the new prompts.
        """
        decoding, outputs = self._num_decoding, []
        if decoding:
            slots = self._recurrent_states[recurrence.key][:decoding]
            output, states = recurrence.advance([x[0, :decoding, None] for x in inputs], slots)
            slots.copy_(states)
            outputs.append(output.transpose(0, 1))
        if self._prompt_ends:
            output, finals = recurrence.over_layout([x[:, decoding:] for x in inputs], layout)
            by_end = {s.start + s.length: x for s, x in zip(layout.segments, finals, strict=True)}
            states = torch.cat([by_end[end] for end in self._prompt_ends])
            if recurrence.key not in self._recurrent_states:
                shape = (self.num_slots, *states.shape[1:])
                self._recurrent_states[recurrence.key] = states.new_empty(shape)
            self._recurrent_states[recurrence.key][decoding : decoding + len(states)] = states
            outputs.append(output)
        return torch.cat(outputs, 1)

    def _allocate(self, module: nn.Module, key: Tensor) -> Tensor:
        old, needed = self._states.get(module), max(self.lengths)
        if old is None or old.shape[3] < needed:
            # Zeros, because a NaN at a masked position would still spoil the sum.
            new = key.new_zeros(
                2, self.num_slots, key.shape[1], needed + _GROWTH_TOKENS, key.shape[2]
            )
            if old is not None:
                new[:, :, :, : old.shape[3]] = old
            elif self.shared_prefix:
                shared_prefix = torch.stack(self.shared_prefix.states[module])
                new[:, :, :, : self.prefix_length] = shared_prefix.transpose(1, 2).unsqueeze(1)
            self._states[module] = new
        return self._states[module]

    def _decode_mask(self, device: torch.device, window: int | None) -> tuple[slice, Tensor]:
        """The positions that any decoding request sees, and a mask of [requests, 1, 1, those]."""
        if (device, window) not in self._step_cache:
            ends = torch.tensor(self.lengths[: self._num_decoding]).view(-1, 1, 1, 1)
            starts = (ends - window).clamp(min=0) if window else torch.zeros_like(ends)
            span = slice(int(starts.min()), int(ends.max()))
            positions = torch.arange(span.start, span.stop)
            mask = (positions >= starts) & (positions < ends)
            self._step_cache[device, window] = span, mask.to(device)
        return self._step_cache[device, window]
