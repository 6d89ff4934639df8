"""The keys and values of the rows that are being generated. Each row has a slot, written in place.

A pass takes one token of each running row, and then the whole prompts of the rows that arrive.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from llm.data.batching.layout import SharedPrefix
from llm.inference.engine import TokenIndices
from llm.modeling.attention.segments import softcapped_attention_weights

_GROWTH = 256


class KVCache:
    def __init__(self, count: int, stem: SharedPrefix | None, past: int) -> None:
        """`past` is the length of the stem's keys, which every slot starts with."""
        self.count, self.stem, self.past = count, stem, past
        self.lengths: list[int] = []
        # Each attention module's, as [keys or values, slot, head, position, size].
        self._states: dict[nn.Module, Tensor] = {}

    def begin(self, arriving: TokenIndices) -> None:
        """Plans a pass. `arriving` is where the new rows' tokens lie, after the running rows'."""
        self._running = running = len(self.lengths)
        writes = [np.array([range(running), self.lengths, range(running)], np.int64)]
        for slot, places in enumerate(arriving, running):
            positions = self.past + np.arange(len(places))
            writes.append(np.stack([np.full(len(places), slot), positions, running + places]))
        self._writes = torch.from_numpy(np.concatenate(writes, 1))
        self.lengths = [n + 1 for n in self.lengths] + [self.past + len(p) for p in arriving]
        self._derived: dict[Any, Any] = {}

    def keep(self, slots: Sequence[int]) -> list[int]:
        """Frees all others. The last rows move into the gaps; returns each new slot's old one."""
        movers = (slot for slot in slots if slot >= len(slots))
        order = [slot if slot in slots else next(movers) for slot in range(len(slots))]
        for new, old in enumerate(order):
            span = slice(self.past, self.lengths[old])
            for states in self._states.values() if new != old else ():
                states[:, new, :, span] = states[:, old, :, span]
        self.lengths = [self.lengths[old] for old in order]
        return order

    def attend(
        self,
        module: nn.Module,
        among_arrivals: Callable[[Tensor, Tensor, Tensor], Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        """On [tokens, heads, size]."""
        running, device = self._running, key.device
        keys, values = self._room(module, key)
        if device not in self._derived:
            self._derived[device] = tuple(self._writes.to(device))
        slots, positions, sources = self._derived[device]
        arrive = len(key) > running
        keys[slots, :, positions] = key[sources] if arrive else key
        values[slots, :, positions] = value[sources] if arrive else value

        outputs = []
        if running:
            span, seen = self._seen(device, window)
            k, v = keys[:running, :, span], values[:running, :, span]
            # The heads that share their keys stand where a row's several queries would.
            q = query[:running].unflatten(1, (k.shape[1], -1))
            if softcap is None:
                output = F.scaled_dot_product_attention(q, k, v, seen, scale=scale)
            else:
                output = softcapped_attention_weights(q, k, seen, scale, softcap) @ v
            outputs.append(output.flatten(1, 2))
        if arrive:
            outputs.append(among_arrivals(query[running:], key[running:], value[running:]))
        return torch.cat(outputs) if outputs[1:] else outputs[0]

    def _room(self, module: nn.Module, key: Tensor) -> Tensor:
        old, needed = self._states.get(module), max(self.lengths)
        if old is None or old.shape[3] < needed:
            # Zeros, since a masked place that held NaN would still spoil the sum.
            new = key.new_zeros(2, self.count, key.shape[1], needed + _GROWTH, key.shape[2])
            if old is not None:
                new[:, :, :, : old.shape[3]] = old
            elif self.stem:
                stem = torch.stack(self.stem.states[module])
                new[:, :, :, : self.past] = stem.transpose(1, 2).unsqueeze(1)
            self._states[module] = new
        return self._states[module]

    def _seen(self, device: torch.device, window: int | None) -> tuple[slice, Tensor]:
        """The positions that any running row sees, and which of them each does."""
        if (device, window) not in self._derived:
            ends = torch.tensor(self.lengths[: self._running]).view(-1, 1, 1, 1)
            starts = (ends - window).clamp(min=0) if window else torch.zeros_like(ends)
            span = slice(int(starts.min()), int(ends.max()))
            positions = torch.arange(span.start, span.stop)
            seen = (positions >= starts) & (positions < ends)
            self._derived[device, window] = span, seen.to(device)
        return self._derived[device, window]
