"""Runs a recurrent layer's own forward function, with our segment-aware operations inside it.

transformers' layers call their convolution and their scan by the same global names in every family,
and hand them `seq_idx`, which says where packed sequences start. We replace those functions, and
pass the `ForwardContext` as `seq_idx`, because some families pass no other argument down.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from llm.modeling.forward_context import ForwardContext
from llm.modeling.fusions.kernel import Forwards, forward_with_globals, globals_used_by
from llm.modeling.recurrent.recurrences import (
    CausalConvolution,
    GatedDeltaRule,
    Mamba2Scan,
    Recurrence,
)


def recurrent_forwards(decoder: nn.Module) -> Forwards:
    """A forward function for each of the decoder's recurrent layers."""
    forwards = {}
    for module in decoder.modules():
        if not globals_used_by(module).isdisjoint(_REPLACED):
            operations = _Operations(module)
            replacements = {name: getattr(operations, name) for name in _REPLACED}
            forwards[module] = forward_with_globals(module, replacements)
    return forwards


class _Operations:
    """Each public method stands in for transformers' function of the same name, in one layer."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.stock = module, inspect.unwrap(type(module).forward).__globals__

    def causal_conv1d_fn(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        *,
        seq_idx: ForwardContext,
        **_: Any,
    ) -> Tensor:
        """[1, channels, tokens] to the same."""

        def convolve(inputs: Tensor) -> Tensor:
            return self.stock["causal_conv1d_fn"](inputs, weight, bias, activation=activation)

        recurrence = CausalConvolution((self.module, "convolution"), convolve, weight.shape[-1] - 1)
        return _run(recurrence, [x.mT], seq_idx).mT

    def causal_conv1d_forward(
        self, conv: Any, x: Tensor, cache: None, layer_idx: int, **options: Any
    ) -> Tensor:
        return self.causal_conv1d_fn(x, conv.weight.squeeze(1), conv.bias, **options)

    def torch_chunk_gated_delta_rule(
        self,
        *qkv: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool,
        seq_idx: ForwardContext,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """Every tensor is [1, tokens, heads, ...]."""
        recurrence = GatedDeltaRule(
            (self.module, "delta rule"),
            self.stock["torch_chunk_gated_delta_rule"],
            self.stock["torch_recurrent_gated_delta_rule"],
            use_qk_l2norm_in_kernel,
        )
        return _run(recurrence, [*qkv, g, beta], seq_idx), None

    def mamba2_chunk_scan(
        self,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        *,
        chunk_size: int,
        seq_idx: ForwardContext,
        **options: Any,
    ) -> Tensor:
        """`x` and the result are [1, tokens, heads, head size]."""
        settings = {key: options[key] for key in ("D", "dt_bias", "dt_softplus", "dt_limit")}
        scan = functools.partial(self.stock["mamba2_chunk_scan"], **settings)
        return _run(Mamba2Scan((self.module, "scan"), scan, A, chunk_size), [x, dt, B, C], seq_idx)

    def mamba2_scan_forward(
        self, layer: Any, x: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: None, **options: Any
    ) -> Tensor:
        """`x` and the result are [1, tokens, heads * head size]."""
        return self.mamba2_chunk_scan(
            x.unflatten(-1, (layer.num_heads, -1)),
            dt,
            -layer.A_log.float().exp(),
            B.unflatten(-1, (layer.n_groups, -1)),
            C.unflatten(-1, (layer.n_groups, -1)),
            chunk_size=layer.chunk_size,
            D=layer.D,
            dt_bias=layer.dt_bias,
            dt_softplus=True,
            dt_limit=layer.time_step_limit,
            **options,
        ).flatten(2)

    def mamba2_split_conv1d_scan_combined(self, *_: Any, **__: Any) -> None:
        """This all-in-one kernel takes no starting state. None makes the layer do without it."""


_REPLACED = [name for name in vars(_Operations) if not name.startswith("_")]


def _run(recurrence: Recurrence, inputs: Sequence[Tensor], context: ForwardContext) -> Tensor:
    if context.cache:
        return context.cache.recur(recurrence, inputs)
    outputs, states = recurrence.over_layout(inputs, context.layout)
    if context.keep_states:
        context.keep_states(recurrence.key, (states[0],))
    return outputs
