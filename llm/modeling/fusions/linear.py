"""One autograd node for a LoRA layer, for layers that read one input, and for an MLP's end."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from peft.tuners import adalora, lora
from peft.tuners.lora.variants import DoraLinearVariant
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llm.modeling.ops.lora_matmul import Gate, LoraUpdate, Projection, project
from llm.modeling.ops.portable import Activation, TorchOps
from llm.modeling.precision import compute_dtype
from llm.modeling.tuners.qlora import QuantizedLinear
from quantization.input_sites import weight_matrix

Forwards = dict[nn.Module, Callable[..., Tensor]]

_GATED = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
}


class _Linear:
    """A linear layer with any adapter, and its parts looked up once.

    On a GPU, a small model's step lasts as long as its Python does, and `nn.Module`'s attributes
    are slow. Weights are still read at each call, since sharding swaps them.
    """

    def __init__(self, layer: Any) -> None:
        self.layer, self.base = layer, _base(layer)
        self.adapter = None
        if self.base is not layer:
            (self.adapter,) = layer.lora_A
            self.down, self.up = layer.lora_A[self.adapter], layer.lora_B[self.adapter]

    def is_ready(self) -> bool:
        """An adapter may be switched off, or its base thawed, in the middle of a run."""
        if self.adapter is None:
            return True
        layer = self.layer
        is_on = layer.active_adapters == [self.adapter] and not layer.disable_adapters
        return is_on and not layer.merged and _is_frozen(self.base)

    def weight(self, dtype: torch.dtype) -> Tensor:
        if isinstance(self.base, QuantizedLinear):
            return self.base.unpack(dtype)
        return weight_matrix(self.base).to(dtype)

    def update(self) -> LoraUpdate | None:
        if self.adapter is None:
            return None
        layer, name = self.layer, self.adapter
        if isinstance(layer, adalora.SVDLinear):
            down = layer.lora_A[name] * (layer.lora_E[name] / (layer.ranknum[name] + 1e-5))
            return LoraUpdate(down, layer.lora_B[name], layer.scaling[name])
        return LoraUpdate(self.down.weight, self.up.weight, layer.scaling[name])

    def trained(self) -> list[Tensor]:
        """The weight, if it needs a gradient."""
        if self.adapter or isinstance(self.base, QuantizedLinear):
            return []
        weight = self.base.weight
        return [weight] if weight.requires_grad else []

    def projection(self) -> Projection:
        return Projection(self.weight, self.base.bias, self.update(), self.trained())


def fused_lora_forward(layer: Any, kernels: TorchOps) -> Callable[..., Tensor] | None:
    """The forward to give this PEFT layer, or None where it is more than LoRA, AdaLoRA or DoRA."""
    if not _is_plain_lora(layer, or_dora=True):
        return None
    if layer.lora_variant:
        return functools.partial(_dora, _Linear(layer), kernels)
    return functools.partial(_lora, _Linear(layer), kernels, _drops(layer))


def gated_forward(mlp: Any, kernels: TorchOps) -> Callable[..., Tensor] | None:
    """The forward to give a gated MLP, with which it keeps two wide tensors in place of four."""
    if {name for name, _ in mlp.named_children()} != _GATED:
        return None
    last = mlp.down_proj
    is_known = (_is_plain(last) or _is_plain_lora(last)) and not _drops(last)
    activation = _ACTIVATIONS.get(type(mlp.act_fn).__name__)
    is_stock = type(mlp).forward.__module__.startswith("transformers.")
    if not (is_known and activation and is_stock):
        return None
    return functools.partial(_gated, mlp, _Linear(last), activation, kernels)


def why_not_joined(layers: Sequence[Any]) -> str | None:
    """Why layers that read one input cannot be one autograd node, if they cannot."""
    if not all(_is_plain(layer) or _is_plain_lora(layer) for layer in layers):
        return "the layers are more than linear layers with plain LoRA"
    if len({_is_frozen(_base(layer)) for layer in layers}) > 1:
        return "only some of the layers are trained"
    if any(map(_drops, layers)):
        return "under lora_dropout, each layer has an input of its own"
    return None


def joined_forwards(layers: Sequence[Any], kernels: TorchOps, joins_weights: bool) -> Forwards:
    """The first of these layers to be called computes all outputs, and the rest fetch theirs.

    They share the input's cast and LoRA's first product, and with `joins_weights` the base's too.
    """
    linears = [_Linear(layer) for layer in layers]
    if not (joins_weights or any(each.adapter or each.trained() for each in linears)):
        return {}
    compute = _as_one_matrix if joins_weights else _side_by_side
    waiting: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def forward(layer: Any, x: Tensor) -> Tensor:
        if layer not in waiting or waiting[layer][0] is not x:
            if not all(each.is_ready() for each in linears):
                return type(layer).forward(layer, x)
            outputs = compute(linears, kernels, x)
            waiting.update((each, (x, y)) for each, y in zip(layers, outputs, strict=True))
        return waiting.pop(layer)[1]

    return {layer: functools.partial(forward, layer) for layer in layers}


def _lora(linear: _Linear, kernels: TorchOps, drops: bool, x: Tensor) -> Tensor:
    layer, dropped = linear.layer, None
    if not linear.is_ready():
        return type(layer).forward(layer, x)
    if drops and layer.training:
        x = x.to(compute_dtype(x))
        dropped = layer.lora_dropout[linear.adapter](x)
    return project(x, [linear.projection()], kernels, dropped=dropped)[0]


def _dora(linear: _Linear, kernels: TorchOps, x: Tensor) -> Tensor:
    layer, update, bias = linear.layer, linear.update(), linear.base.bias
    if not (update and linear.is_ready()):
        return type(layer).forward(layer, x)
    (lengths,) = layer.lora_magnitude_vector.values()
    with torch.no_grad():  # DoRA takes no gradient through the rows' norms
        weight = linear.weight(update.up.dtype)
        merged = torch.addmm(weight, update.up, update.down, alpha=update.scale)
    (output,) = project(x, [Projection(linear.weight, None, update)], kernels)
    ratio = lengths.weight / torch.linalg.vector_norm(merged, dim=1, dtype=torch.float32)
    # As a sum, since 16 bits would round a ratio so near to 1.
    output = torch.addcmul(output, output, (ratio - 1).to(output.dtype))
    return output if bias is None else output.add_(bias)


def _gated(mlp: Any, last: _Linear, activation: Activation, kernels: TorchOps, x: Tensor) -> Tensor:
    is_hooked = _has_hooks(last.layer) or _has_hooks(mlp.act_fn)
    if is_hooked or not (torch.is_grad_enabled() and last.is_ready()):
        return type(mlp).forward(mlp, x)
    gate = Gate(activation, mlp.gate_proj(x))
    return project(mlp.up_proj(x), [last.projection()], kernels, gate)[0]


def _side_by_side(linears: Sequence[_Linear], kernels: TorchOps, x: Tensor) -> Sequence[Tensor]:
    projections = [each.projection() for each in linears]
    if len({each.update.scale for each in projections if each.update}) > 1:
        return [project(x, [each], kernels)[0] for each in projections]
    return project(x, projections, kernels)


def _as_one_matrix(linears: Sequence[_Linear], kernels: TorchOps, x: Tensor) -> Sequence[Tensor]:
    bases = [each.base for each in linears]

    def weight(dtype: torch.dtype) -> Tensor:
        return torch.cat([each.weight(dtype) for each in linears])

    bias = update = None
    if any(base.bias is not None for base in bases):
        bias = torch.cat([x.new_zeros(b.out_features) if b.bias is None else b.bias for b in bases])
    updates = [each.update() for each in linears]
    if adapted := [each for each in updates if each]:
        ups = [
            each.up * each.scale if each else adapted[0].up.new_zeros(base.out_features, 0)
            for each, base in zip(updates, bases, strict=True)
        ]
        update = LoraUpdate(torch.cat([each.down for each in adapted]), torch.block_diag(*ups), 1.0)
    trained = [base.weight for base in bases] if any(each.trained() for each in linears) else []
    (output,) = project(x, [Projection(weight, bias, update, trained)], kernels)
    return output.split([base.out_features for base in bases], -1)


def _base(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def _is_plain(layer: Any) -> bool:
    """Reading raw weights is right only where nothing else quantizes, shards or hooks them."""
    is_float = type(layer) in (nn.Linear, Conv1D) and type(layer.weight) is nn.Parameter
    is_hooked = _has_hooks(layer) or "forward" in vars(layer)
    return (is_float or isinstance(layer, QuantizedLinear)) and not is_hooked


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
    return not any(w is not None and w.requires_grad for w in base._parameters.values())
