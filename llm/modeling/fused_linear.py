"""One product for a LoRA layer, for layers that read one input, and for an MLP's gate and end."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from peft.tuners import adalora, lora
from peft.tuners.lora.variants import DoraLinearVariant
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llm.modeling.packed import PackedLinear
from llm.modeling.product import Gate, Update, product
from quantization.sites import matrix

Forwards = dict[nn.Module, Callable[..., Tensor]]

_GATED = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def fused_lora_forward(layer: Any) -> Callable[..., Tensor] | None:
    """The forward to give this PEFT layer, or None where it is more than LoRA, AdaLoRA or DoRA."""
    return functools.partial(_alone, layer) if _is_plain_lora(layer, or_dora=True) else None


def gated_forward(mlp: Any) -> Callable[..., Tensor] | None:
    """The forward to give a gated MLP, with which it keeps two wide tensors in place of four."""
    if {name for name, _ in mlp.named_children()} != _GATED:
        return None
    last = mlp.down_proj
    is_known = (_is_plain(last) or _is_plain_lora(last)) and not _drops(last)
    is_simple = type(mlp.act_fn).__name__.startswith(("SiLU", "GELUTanh"))
    is_stock = type(mlp).forward.__module__.startswith("transformers.")
    return functools.partial(_gated, mlp) if is_known and is_simple and is_stock else None


def why_not_joined(layers: Sequence[Any]) -> str | None:
    if not all(_is_plain(layer) or _is_plain_lora(layer) for layer in layers):
        return "the layers are more than linear layers with plain LoRA"
    if len({_is_frozen(_base(layer)) for layer in layers}) > 1:
        return "only some of the layers are trained"
    if any(map(_drops, layers)):
        return "under lora_dropout, each layer has an input of its own"
    return None


def joined_forwards(layers: Sequence[Any]) -> Forwards:
    """The first of these layers to be called computes all outputs, and the rest fetch theirs."""
    waiting: dict[nn.Module, tuple[Tensor, Tensor]] = {}
    widths = [_base(layer).out_features for layer in layers]

    def forward(layer: Any, x: Tensor) -> Tensor:
        if not all(map(_is_ready, layers)):
            return type(layer).forward(layer, x)
        if layer not in waiting or waiting[layer][0] is not x:
            outputs = _together(layers, x).split(widths, -1)
            waiting.update((each, (x, y)) for each, y in zip(layers, outputs, strict=True))
        return waiting.pop(layer)[1]

    return {layer: functools.partial(forward, layer) for layer in layers}


def _alone(layer: Any, x: Tensor) -> Tensor:
    if not _is_ready(layer):
        return type(layer).forward(layer, x)
    base, update = layer.base_layer, _update(layer)
    weight = functools.partial(_weight, base)
    if not (update and layer.lora_variant):
        return product(x, weight, base.bias, update)
    (lengths,) = layer.lora_magnitude_vector.values()
    with torch.no_grad():  # DoRA takes no gradient through the rows' norms
        merged = torch.addmm(weight(update.up.dtype), update.up, update.down, alpha=update.scale)
    output = product(x, weight, None, update)
    ratio = lengths.weight / torch.linalg.vector_norm(merged, dim=1, dtype=torch.float32)
    # As a sum, since 16 bits would round a ratio so near to 1.
    output = torch.addcmul(output, output, (ratio - 1).to(output.dtype))
    return output if base.bias is None else output.add_(base.bias)


def _gated(mlp: Any, x: Tensor) -> Tensor:
    last, base = mlp.down_proj, _base(mlp.down_proj)
    if not (torch.is_grad_enabled() and _is_ready(last)) or any(
        map(_has_hooks, (last, mlp.act_fn))
    ):
        return type(mlp).forward(mlp, x)
    gate, weight = Gate(mlp.act_fn.forward, mlp.gate_proj(x)), functools.partial(_weight, base)
    trained = [] if _is_frozen(base) else [base.weight]
    return product(mlp.up_proj(x), weight, base.bias, _update(last), trained, gate)


def _together(layers: Sequence[Any], x: Tensor) -> Tensor:
    bases = [_base(layer) for layer in layers]

    def weight(dtype: torch.dtype) -> Tensor:
        return torch.cat([_weight(base, dtype) for base in bases])

    bias = update = None
    if any(base.bias is not None for base in bases):
        bias = torch.cat([x.new_zeros(b.out_features) if b.bias is None else b.bias for b in bases])
    updates = [_update(layer) for layer in layers]
    if adapted := [each for each in updates if each]:
        ups = [
            each.up * each.scale if each else adapted[0].up.new_zeros(base.out_features, 0)
            for each, base in zip(updates, bases, strict=True)
        ]
        downs = [each.down for each in adapted]
        update = Update(torch.cat(downs), torch.block_diag(*ups), 1.0, adapted[0].dropout)
    trained = [] if all(map(_is_frozen, bases)) else [base.weight for base in bases]
    return product(x, weight, bias, update, trained)


def _base(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def _weight(base: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(base, PackedLinear):
        return base.unpack(dtype)
    return matrix(base).to(dtype)


def _update(layer: Any) -> Update | None:
    if _base(layer) is layer:
        return None
    (name,) = layer.lora_A
    down, up = layer.lora_A[name], layer.lora_B[name]
    if isinstance(layer, adalora.SVDLinear):
        down = down * (layer.lora_E[name] / (layer.ranknum[name] + 1e-5))
    else:
        down, up = down.weight, up.weight
    return Update(down, up, layer.scaling[name], layer.lora_dropout[name])


def _is_plain(layer: Any) -> bool:
    """Reading raw weights is right only where nothing else quantizes, shards or hooks them."""
    is_float = type(layer) in (nn.Linear, Conv1D) and type(layer.weight) is nn.Parameter
    is_hooked = _has_hooks(layer) or "forward" in vars(layer)
    return (is_float or isinstance(layer, PackedLinear)) and not is_hooked


def _has_hooks(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def _is_plain_lora(layer: Any, or_dora: bool = False) -> bool:
    if type(layer) not in (lora.Linear, adalora.SVDLinear) or "forward" in vars(layer):
        return False
    # Under dropout, DoRA needs a second product with the base.
    kinds = [type(variant) for variant in layer.lora_variant.values()]
    is_dora = or_dora and kinds == [DoraLinearVariant] and not _drops(layer)
    if len(layer.lora_A) != 1 or (kinds and not is_dora):
        return False
    factors = [*layer.lora_A.children(), *layer.lora_B.children()]
    are_plain = all(_is_plain(factor) and factor.bias is None for factor in factors)
    return are_plain and _is_plain(layer.base_layer) and _is_frozen(layer.base_layer)


def _drops(layer: Any) -> bool:
    return any(isinstance(part, nn.Dropout) for part in layer.modules())


def _is_frozen(base: Any) -> bool:
    return not any(weight.requires_grad for weight in base.parameters())


def _is_ready(layer: Any) -> bool:
    """An adapter may be switched off, or its base thawed, in the middle of a run."""
    if _base(layer) is layer:
        return True
    is_on = layer.active_adapters == list(layer.lora_A) and not layer.disable_adapters
    return is_on and not layer.merged and _is_frozen(layer.base_layer)
