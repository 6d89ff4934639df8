"""The last layer's MLP, on only the tokens whose logits are needed.

No later layer attends to the other tokens, so only their keys and values matter in this one.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from llm.modeling.eligibility import has_dropout
from llm.modeling.fusions.kernel import Forwards, Kernel
from llm.modeling.fusions.linear import is_gated_mlp, is_plain_linear_or_lora

# Above this share of the tokens, selecting them saves too little.
_MAX_READ_SHARE = 0.8


class LastLayerOnReadTokens(Kernel):
    def handles(self, module: Any) -> bool:
        layers = module._modules.get("layers")
        is_decoder = isinstance(layers, nn.ModuleList) and "embed_tokens" in module._modules
        return is_decoder and bool(self.spec.mixers) and "gated_mlp" in self.spec.fusions

    def why_not(self, module: Any) -> str | None:
        mlp = module.layers[-1]._modules.get("mlp") if len(module.layers) else None
        if mlp is None or not is_gated_mlp(mlp):
            return "the last layer has no dense gated MLP"
        # Other kinds of layer may look across tokens, as an activation's quantizer does.
        if not all(map(is_plain_linear_or_lora, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))):
            return "its layers are not plain linear layers, with or without plain LoRA"
        if has_dropout(mlp):  # or a checkpoint of an earlier release would not resume exactly
            return "its dropout would draw other random numbers"
        return super().why_not(module.layers[-1])

    def build(self, module: Any) -> Forwards:
        return {module.layers[-1]: functools.partial(_forward, module, module.layers[-1])}


def _forward(decoder: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Only the layer is given the context, so it hands the tokens to its MLP for this one call."""
    context: Any = kwargs.get("forward_context")
    # In generation, each token may have an adapter of its own, which is found by its index.
    reads_all = context is None or context.cache or context.read_tokens is None
    # A hook may read the hidden states of every token.
    later = (layer.mlp, layer, decoder._modules.get("norm", decoder), decoder)
    if reads_all or any(module._forward_hooks for module in later):
        return type(layer).forward(layer, *args, **kwargs)
    mlp = layer.mlp
    installed = vars(mlp).get("forward")
    vars(mlp)["forward"] = functools.partial(_on_tokens, mlp.forward, context.read_tokens)
    try:
        return type(layer).forward(layer, *args, **kwargs)
    finally:
        del vars(mlp)["forward"]
        if installed:
            vars(mlp)["forward"] = installed


def _on_tokens(forward: Callable[[Tensor], Tensor], read: Tensor, x: Tensor) -> Tensor:
    """`x` is [1, tokens, width]. A token that is not read gets the result of some other token."""
    if x.ndim != 3 or not 0 < len(read) <= _MAX_READ_SHARE * x.shape[1]:
        return forward(x)
    read = read.to(x.device)
    # Examples that share a token each read it. One of those copies stands for it, so that its
    # gradient is counted once. Making them unique instead would wait for the device.
    # The indices are floats, because MPS cannot reduce integers.
    sources, copies = (
        torch.arange(count, device=x.device, dtype=torch.float32)
        for count in (x.shape[1], len(read))
    )
    sources = (sources % len(read)).scatter_reduce_(0, read, copies, "amax", include_self=False)
    output = forward(x.squeeze(0).index_select(0, read).unsqueeze(0))
    return output.squeeze(0).index_select(0, sources.long()).unsqueeze(0)
