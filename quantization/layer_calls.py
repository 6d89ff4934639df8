"""Finds out how a model calls its decoder layers, so that they can be run one at a time.

The model runs with stubs in place of its layers. Besides the hidden states, a layer may hand the
next ones other things, such as shared keys and values. Those appear in a call as `Carried`.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantization.errors import QuantizationError

_MAX_OUTPUTS = 4
_PROBE_TOKENS = 8


class StopError(Exception):
    """Ends a forward pass early, once it has given what it was run for."""


@dataclass(frozen=True)
class Carried:
    """Stands for an output of the previous layer by its index, or a shared dict by its keyword."""

    key: int | str


class Call(NamedTuple):
    layer: nn.Module
    hidden: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]


def layer_output(hidden: Tensor, outputs: int) -> Any:
    """What a stub returns: a tuple of so many `outputs`, or with 0 the hidden states alone."""
    return (hidden, *map(Carried, range(1, outputs))) if outputs else hidden


def record_calls(
    model: Any, layers: nn.ModuleList, row: Tensor, outputs: int, to_the_end: bool = False
) -> list[Call]:
    """Runs `row` [tokens] with stubs that each add 1 to the hidden states."""
    calls: list[Call] = []

    def stub(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.pop("hidden_states")
        for key, value in kwargs.items():
            if isinstance(value, MutableMapping) and not value:  # for the layers to fill
                kwargs[key] = Carried(key)
        calls.append(Call(layer, hidden, args[1:], kwargs))
        if len(calls) == len(layers) and not to_the_end:
            raise StopError
        return layer_output(hidden + 1, outputs)

    with replaced_forwards({layer: partial(stub, layer) for layer in layers}), suppress(StopError):
        model(input_ids=row[None], use_cache=False)
    return calls


def count_outputs(model: Any, layers: nn.ModuleList, row: Tensor) -> int:
    """The length of the tuple that the layers return, or 0 if they return a tensor.

    Refuses a model that does anything but feed each layer's output to the next.
    """
    for outputs in range(_MAX_OUTPUTS + 1):
        try:
            calls = record_calls(model, layers, row[:_PROBE_TOKENS], outputs, to_the_end=True)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the model's code expects another kind of output
            continue
        is_chain = all(
            torch.equal(after.hidden, before.hidden + 1)
            for before, after in itertools.pairwise(calls)
        )
        if is_chain and [call.layer for call in calls] == list(layers):
            return outputs
    raise QuantizationError(
        f"This {model.config.model_type} model cannot be run a layer at a time. To round its "
        "weights without running it, choose a weight-only quant_type with do_ptq, and set "
        "max_perplexity_ratio to 0."
    )
