"""The KV cache: a pool of slots, one for each token, that requests and cached prefixes share.

A slot is the same row in every attention layer's tensor. Requests that start alike use the same
slots, and a slot is free once nothing refers to it. The pool grows and shrinks with the slots in
use.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from llm.data.batching.layout import common_prefix_length
from llm.inference.requests import AdapterNames, Request, Slots, TokenIds
from llm.modeling.devices import free_memory

# Shorter prefixes are not worth looking for.
MIN_PREFIX_TOKENS = 8
_GROWTH_FACTOR, _CAPACITY_STEP = 1.5, 256
# The rest of a device's free memory is for activations.
_SHARE_OF_FREE_MEMORY = 0.7


@dataclass(eq=False)
class CachedPrefix:
    """Computed tokens that a later request may start with."""

    adapters: AdapterNames
    tokens: TokenIds
    slots: Slots
    # The states after its last token. They cannot be cut back to an earlier one.
    recurrent_states: Mapping[Hashable, Tensor]


class KVCache:
    def __init__(self, virtual_tokens: int) -> None:
        """The first `virtual_tokens` slots are for prefix tuning, and every request reads them."""
        self.virtual_tokens = virtual_tokens
        # For each attention module: [slots, 2 (key, value), KV heads, head size].
        self._layers: dict[nn.Module, Tensor] = {}
        self._references = np.ones(virtual_tokens, np.int32)
        self._free: list[int] = []
        # The least recently used comes first.
        self.prefixes: list[CachedPrefix] = []

    @property
    def nbytes(self) -> int:
        states = [state for each in self.prefixes for state in each.recurrent_states.values()]
        return sum(tensor.nbytes for tensor in (*self._layers.values(), *states))

    def layer(self, module: nn.Module, like: Tensor) -> Tensor:
        """An attention module's tensor. `like` has its shape but for the number of slots."""
        if module not in self._layers:
            self._layers[module] = like.new_empty(len(self._references), *like.shape[1:])
        return self._layers[module]

    def extend(self, request: Request, length: int) -> bool:
        """Gives the request slots for `length` tokens. False if there is no memory for them."""
        count = length - len(request.slots)
        while len(self._free) < count and not self._grow(count - len(self._free)):
            if not self.prefixes:
                return False
            self._forget(self.prefixes[0])
        new = np.array(self._free[-count:][::-1], np.int64)
        del self._free[-count:]
        self._references[new] = 1
        request.slots = np.concatenate([request.slots, new])
        return True

    def share(self, request: Request, source: Request | CachedPrefix, length: int) -> None:
        """Starts a request with the first `length` tokens of `source`."""
        request.slots, request.recurrent_states = source.slots[:length], source.recurrent_states
        self._references[request.slots] += 1
        if isinstance(source, CachedPrefix):
            self.prefixes.remove(source)
            self.prefixes.append(source)

    def release(self, holder: Request | CachedPrefix) -> None:
        slots = holder.slots
        self._references[slots] -= 1
        self._free += slots[self._references[slots] == 0].tolist()
        holder.slots, holder.recurrent_states = slots[:0], {}

    def keep_prefix(self, request: Request) -> None:
        """Keeps the tokens that the request has computed so far, for later requests."""
        if len(request.slots) < MIN_PREFIX_TOKENS:
            return
        tokens = request.token_range(0, len(request.slots))
        # Copies, because a request's states are views of its whole batch's.
        states = {key: state.clone() for key, state in request.recurrent_states.items()}
        self._references[request.slots] += 1
        for old, common in list(self.matches(request.adapters, tokens)):
            if common == len(old.tokens) and (not states or common == len(tokens)):
                self._forget(old)
        self.prefixes.append(CachedPrefix(request.adapters, tokens, request.slots, states))

    def matches(
        self, adapters: AdapterNames, tokens: TokenIds
    ) -> Iterator[tuple[CachedPrefix, int]]:
        """Each cached prefix of these adapters, and how many of `tokens` it starts with."""
        for prefix in self.prefixes:
            if prefix.adapters == adapters:
                yield prefix, common_prefix_length(prefix.tokens, tokens)

    def forget_prefixes_of(self, request: Request) -> None:
        """Forgets the cached prefixes that share any of its slots."""
        for prefix in [each for each in self.prefixes if each.slots[0] == request.slots[0]]:
            self._forget(prefix)

    def trim(self, running: Iterable[Request], max_prefixes: int, max_prefix_tokens: int) -> None:
        """Forgets the oldest prefixes past these limits, and gives unused memory back.

        The newest prefix stays however long it is, since a chat's next turn continues it.
        """
        while len(self.prefixes) > max_prefixes or (
            len(self.prefixes) > 1 and sum(len(p.tokens) for p in self.prefixes) > max_prefix_tokens
        ):
            self._forget(self.prefixes[0])
        capacity = _capacity_for(len(self._references) - len(self._free))
        if 2 * capacity <= len(self._references):
            self._compact(capacity, [*running, *self.prefixes])
            self._resize(capacity)

    def _forget(self, prefix: CachedPrefix) -> None:
        self.prefixes.remove(prefix)
        self.release(prefix)

    def _grow(self, missing: int) -> bool:
        old = len(self._references)
        capacity = min(_capacity_for(old + missing), old + self._affordable_slots())
        if capacity >= old + missing:
            self._resize(capacity)
        return capacity >= old + missing

    def _affordable_slots(self) -> int:
        slot_bytes: dict[torch.device, int] = {}
        for layer in self._layers.values():
            slot_bytes[layer.device] = slot_bytes.get(layer.device, 0) + layer[0].nbytes
        counts = (
            free_memory(device) * _SHARE_OF_FREE_MEMORY / n for device, n in slot_bytes.items()
        )
        return int(min(counts, default=2**31))

    def _resize(self, capacity: int) -> None:
        """One layer at a time, so that only one is ever held twice."""
        kept = min(capacity, len(self._references))
        for module, old in self._layers.items():
            new = old.new_empty(capacity, *old.shape[1:])
            new[:kept] = old[:kept]
            self._layers[module] = new
        self._references = np.pad(self._references[:kept], (0, capacity - kept))
        self._free = np.flatnonzero(self._references == 0)[::-1].tolist()

    def _compact(self, capacity: int, holders: list[Request | CachedPrefix]) -> None:
        """Moves the slots in use into the first `capacity`."""
        sources = capacity + np.flatnonzero(self._references[capacity:])
        targets = np.flatnonzero(self._references == 0)[: len(sources)]
        for layer in self._layers.values():
            layer[torch.from_numpy(targets)] = layer[torch.from_numpy(sources)]
        moved = np.arange(len(self._references))
        moved[sources] = targets
        for holder in holders:
            holder.slots = moved[holder.slots]
        self._references[targets], self._references[sources] = self._references[sources], 0
        self._free = np.flatnonzero(self._references == 0)[::-1].tolist()


def _capacity_for(slots: int) -> int:
    return (int(slots * _GROWTH_FACTOR) // _CAPACITY_STEP + 1) * _CAPACITY_STEP
