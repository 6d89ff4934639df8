"""The hidden states of examples as they pass through a model, one decoder layer at a time.

Between layers they are kept in host memory, so the device holds one example at a time.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

# How much of a layer's inner activations is cached, on a CPU. A GPU recomputes them faster.
_KEPT_BYTES = 2**31


class _StopError(Exception):
    """Ends a forward pass early, once it has given what it was run for."""


@dataclass
class HiddenStates:
    model: Any
    layers: nn.ModuleList
    device: torch.device
    # What products are computed in. Weights, and the states between layers, are fp32.
    dtype: torch.dtype
    rows: list[Tensor] = field(default_factory=list)
    states: list[Tensor] = field(default_factory=list)
    # For each row and layer, the layer's other arguments: masks, positions and the like.
    calls: list[list[Any]] = field(default_factory=list)
    depth: int = 0
    _returns_tuple: bool = False
    _kept: dict[int, dict[nn.Module, Callable[..., Any]]] = field(default_factory=dict)
    _kept_bytes: int = 0

    def start(self, rows: Sequence[Tensor]) -> Self:
        """Takes rows of tokens to the first layer. The model's embeddings must be loaded."""
        for row in rows:
            seen: list[Any] = []

            def record(hidden: Tensor, *args: Any, seen: list[Any] = seen, **kwargs: Any) -> Tensor:
                seen.append((hidden, (args, kwargs)))
                if len(seen) == len(self.layers):
                    raise _StopError
                return hidden

            with _forwards(dict.fromkeys(self.layers, record)), suppress(_StopError):
                self.model(input_ids=row[None].to(self.device), use_cache=False)
            self.rows.append(row)
            self.states.append(seen[0][0].cpu())
            self.calls.append(_moved([call for _, call in seen], torch.device("cpu")))
        return self

    def fork(self, count: int) -> "HiddenStates":
        """A copy of the first `count` rows, which advances independently."""
        rows, states, calls = self.rows[:count], self.states[:count], self.calls[:count]
        return HiddenStates(self.model, self.layers, self.device, self.dtype, rows, states, calls)

    def inputs(
        self, layer: nn.Module, row: int, modules: Collection[nn.Module]
    ) -> dict[nn.Module, Tensor]:
        """Runs the layer only until all these modules have been called, and gives their inputs."""
        found: dict[nn.Module, Tensor] = {}

        def catch(module: nn.Module, args: tuple[Tensor, ...]) -> None:
            found[module] = args[0]
            if len(found) == len(modules):
                raise _StopError

        with ExitStack() as hooks, suppress(_StopError):
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(catch, prepend=True))
            self.output(layer, row)
        return found

    def keep(
        self, row: int, x: Tensor, last: nn.Module, block: nn.Module, norm: Any, is_pair: bool
    ) -> None:
        """Caches `x`, the input of a block's last layer, so that later passes skip the rest."""
        if self.device.type != "cpu" or self._kept_bytes + x.nbytes > _KEPT_BYTES:
            return
        self._kept_bytes += x.nbytes
        waiting, done = [x], []

        def forward(*args: Any, **kwargs: Any) -> Any:
            if waiting:
                done.append(last(waiting.pop()))
            return (done[0], None) if is_pair else done[0]

        self._kept.setdefault(row, {})[block] = forward
        self._kept[row] |= {norm: lambda hidden: hidden} if norm else {}

    def output(self, layer: nn.Module, row: int) -> Tensor:
        args, kwargs = _moved(self.calls[row][self.depth], self.device)
        with _forwards(self._kept.get(row, {})), self._autocast():
            output = layer(self.states[row].to(self.device), *args, **kwargs)
        self._returns_tuple = isinstance(output, tuple)
        return (output[0] if self._returns_tuple else output).float()

    def advance(self, layer: nn.Module) -> None:
        """Replaces each row's state [1, tokens, hidden] by this layer's output."""
        for row in range(len(self.states)):
            self.states[row] = self.output(layer, row).cpu()
            self._kept.pop(row, None)
        self.depth, self._kept_bytes = self.depth + 1, 0

    def logits(self) -> Iterator[Tensor]:
        """Each row's logits [tokens, vocabulary]. The final norm and the head must be loaded."""
        for row, state in zip(self.rows, self.states, strict=True):
            state = state.to(self.device)
            skip = partial(_constant, (state, None) if self._returns_tuple else state)
            with _forwards(dict.fromkeys(self.layers, skip)), self._autocast():
                logits = self.model(input_ids=row[None].to(self.device), use_cache=False).logits
            yield logits[0]

    def _autocast(self) -> torch.autocast:
        is_on = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if is_on else None, enabled=is_on)


def _constant(value: Any, /, *args: Any, **kwargs: Any) -> Any:
    return value


@contextmanager
def _forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]


def _moved(tree: Any, device: torch.device) -> Any:
    """Moves the tensors in a nested structure. A tensor that appears twice is copied once."""
    return tree_map_only(Tensor, cache(lambda tensor: tensor.to(device)), tree)
