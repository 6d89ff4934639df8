"""The operations that carry a state from token to token, and how each runs over a layout.

The mathematics stays in transformers' own functions, which call the `causal_conv1d`, `fla` and
`mamba_ssm` packages where they are installed, and plain torch otherwise.
"""

import functools
import importlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from llm.data.batching.layout import Layout
from llm.modeling.devices import send

# The smallest chunk that Mamba's Triton kernel takes.
_MIN_SCAN_CHUNK = 16


@dataclass
class Recurrence:
    """One such operation in one layer.

    Inputs and outputs are [sequences, tokens, ...], and states are [sequences, ...].
    """

    # Identifies its state in a shared prefix and in the generation cache.
    key: Hashable

    def advance(self, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the outputs and the final state. A `state` of None is the start of a text."""
        raise NotImplementedError

    def over_layout(self, inputs: Sequence[Tensor], layout: Layout) -> tuple[Tensor, list[Tensor]]:
        """Runs a flat batch. Returns the outputs, and the state at the end of each segment."""
        outputs: list[Tensor] = []
        states: list[Tensor] = []
        for segment, own in zip(layout.segments, _by_segment(inputs, layout), strict=True):
            start = states[segment.ancestors[-1]] if segment.ancestors else self.start(layout)
            output, state = self.advance(own, start)
            outputs.append(output)
            states.append(state)
        return torch.cat(outputs, 1), states

    def start(self, layout: Layout) -> Tensor | None:
        """The state before a segment that has no parent."""
        return layout.shared_prefix.states[self.key][0] if layout.shared_prefix else None


@dataclass
class CausalConvolution(Recurrence):
    """A depthwise convolution. Its state is its last `history` inputs."""

    # From [sequences, channels, tokens] to the same, with zeros before the first token.
    convolve: Callable[[Tensor], Tensor]
    history: int

    def advance(self, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        extended = self._after(state, inputs[0])
        return self.convolve(extended.mT).mT[:, self.history :], extended[:, inputs[0].shape[1] :]

    def over_layout(self, inputs: Sequence[Tensor], layout: Layout) -> tuple[Tensor, list[Tensor]]:
        """One convolution for all segments, with each segment's history copied in front of it."""
        source = self._after(self.start(layout), inputs[0])
        if (key := ("convolution", self.history, source.device)) not in layout.kernel_cache:
            layout.kernel_cache[key] = [
                send(torch.from_numpy(each), source.device) for each in self._indices(layout)
            ]
        extended, own, last = layout.kernel_cache[key]
        outputs = self.convolve(source.index_select(1, extended).mT).mT
        states = source.index_select(1, last).unflatten(1, (len(layout.segments), self.history))
        return outputs.index_select(1, own), list(states.unbind(1))

    def _after(self, state: Tensor | None, x: Tensor) -> Tensor:
        if state is None:
            return F.pad(x, (0, 0, self.history, 0))
        return torch.cat([state.to(x.dtype), x], 1)

    def _indices(self, layout: Layout) -> list[Any]:
        """Where to find each segment with its history, then its outputs, and its final state."""
        last: list[Any] = []
        extended, own, offset = [], [], 0
        for segment in layout.segments:
            before = last[segment.ancestors[-1]] if segment.ancestors else np.arange(self.history)
            tokens = self.history + np.arange(segment.length)
            extended.append(np.concatenate([before, segment.start + tokens]))
            own.append(offset + tokens)
            last.append(extended[-1][segment.length :])
            offset += self.history + segment.length
        return [np.concatenate(each) for each in (extended, own, last)]


@dataclass
class GatedDeltaRule(Recurrence):
    """Gated DeltaNet's linear attention. Its inputs are the query, key, value, decay and beta."""

    # The same rule in two forms: for many tokens, and for one.
    chunked: Callable[..., tuple[Tensor, Tensor]]
    stepwise: Callable[..., tuple[Tensor, Tensor]]
    normalizes: bool

    def advance(
        self, inputs: Sequence[Tensor], state: Tensor | None, **packing: Tensor
    ) -> tuple[Tensor, Tensor]:
        query, key, value, decay, beta = inputs
        # fla's stepwise kernel has no backward pass.
        is_decoding = query.shape[1] == 1 and not torch.is_grad_enabled()
        return (self.stepwise if is_decoding else self.chunked)(
            *(query, key, value),
            g=decay,
            beta=beta,
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=self.normalizes,
            **packing,
        )

    def over_layout(self, inputs: Sequence[Tensor], layout: Layout) -> tuple[Tensor, list[Tensor]]:
        """With fla, all segments that have equally many ancestors run in one kernel call."""
        if not has_fla(device := inputs[0].device):
            return super().over_layout(inputs, layout)
        segments, parts = layout.segments, _by_segment(inputs, layout)
        depths = [len(segment.ancestors) for segment in segments]
        outputs: dict[int, Tensor] = {}
        states: dict[int, Tensor] = {}
        order = sorted(range(len(segments)), key=depths.__getitem__)
        for depth, group in groupby(order, depths.__getitem__):
            level = list(group)
            lengths = [segments[index].length for index in level]
            start = self.start(layout)
            if depth:
                start = torch.cat([states[segments[index].ancestors[-1]] for index in level])
            elif start is not None:
                start = torch.cat([start] * len(level))
            joined = [torch.cat(each, 1) for each in zip(*(parts[i] for i in level), strict=True)]
            if (key := ("delta rule", depth, device)) not in layout.kernel_cache:
                layout.kernel_cache[key] = send(torch.tensor([0, *accumulate(lengths)]), device)
            output, state = self.advance(joined, start, cu_seqlens=layout.kernel_cache[key])
            outputs.update(zip(level, output.split(lengths, 1), strict=True))
            states.update(zip(level, state.split(1), strict=True))
        in_order = range(len(segments))
        return torch.cat([outputs[i] for i in in_order], 1), [states[i] for i in in_order]


@dataclass
class Mamba2Scan(Recurrence):
    """Mamba-2's state space scan. Its inputs are x, dt, B and C."""

    scan: Callable[..., tuple[Tensor, Tensor]]
    A: Tensor
    chunk_size: int

    def advance(self, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        x, dt, B, C = inputs
        # A segment is padded to whole chunks, so a short one gets a smaller chunk.
        fitting = 1 << (x.shape[1] - 1).bit_length()
        size = min(self.chunk_size, max(fitting, _MIN_SCAN_CHUNK if x.is_cuda else 1))
        return self.scan(
            x, dt, self.A, B, C, chunk_size=size, initial_states=state, return_final_states=True
        )


@functools.cache
def has_fla(device: torch.device) -> bool:
    """Whether transformers' delta rule runs fla's kernel here. Only that takes `cu_seqlens`."""
    if device.type != "cuda":
        return False
    try:
        importlib.import_module("fla.ops.gated_delta_rule")
    except Exception:  # as in transformers, a package that fails to import counts as missing
        return False
    return True


def _by_segment(inputs: Sequence[Tensor], layout: Layout) -> list[tuple[Tensor, ...]]:
    # One split, not many slices: each slice's gradient would be a tensor of the full length.
    lengths = [segment.length for segment in layout.segments]
    return list(zip(*(x.split(lengths, 1) for x in inputs), strict=True))
