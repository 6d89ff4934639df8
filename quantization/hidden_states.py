"""The hidden states of examples as they pass through a model, one decoder layer at a time.

Between layers they are kept in host memory, so the device holds one example at a time.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from quantization.layer_calls import (
    Carried,
    StopError,
    count_outputs,
    layer_output,
    record_calls,
    replaced_forwards,
)

# How much of a layer's inner activations is cached, on a CPU. A GPU recomputes them faster.
_KEPT_BYTES = 2**31
_CPU = torch.device("cpu")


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
    # For each row, what the layers so far hand on besides the hidden states. See `Carried`.
    carried: list[dict[int | str, Any]] = field(default_factory=list)
    # The length of the tuple that a layer returns, or 0 for a tensor.
    outputs: int = 0
    depth: int = 0
    _kept: dict[int, dict[nn.Module, Callable[..., Any]]] = field(default_factory=dict)
    _kept_bytes: int = 0

    def start(self, rows: Sequence[Tensor]) -> Self:
        """Takes rows of tokens to the first layer. The model's embeddings must be loaded."""
        if rows:
            self.outputs = count_outputs(self.model, self.layers, rows[0].to(self.device))
        for row in rows:
            calls = record_calls(self.model, self.layers, row.to(self.device), self.outputs)
            self.rows.append(row)
            self.states.append(calls[0].hidden.cpu())
            self.calls.append(_moved([(call.args, call.kwargs) for call in calls], _CPU))
            self.carried.append({})
        return self

    def fork(self, count: int) -> "HiddenStates":
        """A copy of the first `count` rows, which advances independently."""
        return HiddenStates(
            self.model,
            self.layers,
            self.device,
            self.dtype,
            self.rows[:count],
            self.states[:count],
            self.calls[:count],
            self.carried[:count],
            self.outputs,
            self.depth,
        )

    def inputs(
        self, layer: nn.Module, row: int, modules: Collection[nn.Module]
    ) -> dict[nn.Module, Tensor]:
        """Runs the layer only until all these modules have been called, and gives their inputs."""
        found: dict[nn.Module, Tensor] = {}

        def catch(module: nn.Module, args: tuple[Tensor, ...]) -> None:
            found[module] = args[0]
            if len(found) == len(modules):
                raise StopError

        with ExitStack() as hooks, suppress(StopError):
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(catch, prepend=True))
            self.output(layer, row)
        return found

    def keep(
        self, row: int, x: Tensor, last: nn.Module, block: nn.Module, norm: Any, is_pair: bool
    ) -> None:
        """Caches `x`, the input of a block's last layer, so that later passes skip the rest."""
        args, kwargs = self.calls[row][self.depth]
        if any(isinstance(each, Carried) for each in (*args, *kwargs.values())):
            return  # the skipped part of the block may be what hands something on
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
        return self.run(layer, row)[0]

    def advance(self, layer: nn.Module) -> None:
        """Replaces each row's state [1, tokens, hidden] by this layer's output."""
        for row in range(len(self.states)):
            self.states[row], self.carried[row] = _moved(self.run(layer, row), _CPU)
            self._kept.pop(row, None)
        self.depth, self._kept_bytes = self.depth + 1, 0

    def logits(self, row: int) -> Tensor:
        """[tokens, vocabulary]. The final norm and the head must be loaded."""
        skip = partial(_constant, layer_output(self.states[row].to(self.device), self.outputs))
        tokens = self.rows[row][None].to(self.device)
        with replaced_forwards(dict.fromkeys(self.layers, skip)), self._autocast():
            return self.model(input_ids=tokens, use_cache=False).logits[0]

    def run(self, layer: nn.Module, row: int) -> tuple[Tensor, dict[int | str, Any]]:
        """The layer's hidden states, and what it hands on. The row's own state is not changed."""
        call, carried = _moved((self.calls[row][self.depth], self.carried[row]), self.device)
        args, kwargs = tree_map_only(Carried, lambda each: carried.setdefault(each.key, {}), call)
        with replaced_forwards(self._kept.get(row, {})), self._autocast():
            output = layer(self.states[row].to(self.device), *args, **kwargs)
        hidden, *others = output if isinstance(output, tuple | list) else [output]
        return hidden.float(), carried | dict(enumerate(others, 1))

    def _autocast(self) -> torch.autocast:
        is_on = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if is_on else None, enabled=is_on)


def _constant(value: Any, /, *args: Any, **kwargs: Any) -> Any:
    return value


def _moved(tree: Any, device: torch.device) -> Any:
    """Moves the tensors in a nested structure. A tensor that appears twice is copied once."""
    return tree_map_only(Tensor, cache(lambda tensor: tensor.to(device)), tree)
