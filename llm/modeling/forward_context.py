"""What the layers that mix tokens need to know about a flat batch.

It travels as an argument of the model's forward call, never as module state. So under gradient
checkpointing, a recomputed layer gets the same context as the first time.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from llm.data.batching.layout import Layout
from llm.modeling.ops.portable import TORCH_OPS, TorchOps

# What a layer carries from earlier tokens to later ones. For attention, that is the keys and the
# values, each [tokens, KV heads, head size]. For a recurrent layer, it is one tensor of [1, ...].
LayerState = tuple[Tensor, ...]


class GenerationCache(Protocol):
    """Holds each running request's layer states. `llm.inference.cached_pass` has the details."""

    def attend(self, *args: Any) -> Tensor: ...

    def recur(self, recurrence: Any, inputs: Sequence[Tensor]) -> Tensor: ...


@dataclass(eq=False)
class ForwardContext:
    layout: Layout
    # Whether attention may use the variable-length flash kernel.
    use_varlen: bool = False
    # The group size of LongLoRA's shifted attention, or 0.
    shift_group: int = 0
    # They may have an attention kernel of their own.
    kernels: TorchOps = TORCH_OPS
    # The only tokens whose final hidden states the caller reads, if it does not read them all.
    read_tokens: Tensor | None = None
    # Is given each layer's key, and its state at the end of the layout's first segment.
    keep_states: Callable[[Hashable, LayerState], object] | None = None
    # In generation, it decides what each token attends to, and the layout does not.
    cache: GenerationCache | None = None
    # Each attention call appends its sliding window, for the start-up check.
    windows: list[int | None] = field(default_factory=list)
