"""Kernels for linear layers: fused LoRA, the gated MLP, and layers that read one input."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from peft.tuners import adalora, lora
from peft.tuners.lora.variants import DoraLinearVariant
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llm.modeling.fusions.kernel import Forwards, Kernel
from llm.modeling.ops.lora_matmul import Gate, LoraUpdate, Projection, project
from llm.modeling.ops.portable import Activation, TorchOps
from llm.modeling.precision import compute_dtype
from llm.modeling.tuners.qlora import QuantizedLinear
from quantization.experts import is_fused_experts
from quantization.input_sites import weight_matrix

_GATED = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
}


class _Linear:
    """A linear layer with its adapter, if it has one. The submodules are looked up only once.

    On a GPU, Python bounds the speed of a small model, and `nn.Module`'s attribute lookup is slow.
    The weights are still read at each call, because sharding replaces them.
    """

    def __init__(self, layer: Any) -> None:
        self.layer, self.base = layer, _base(layer)
        self.adapter = None
        if self.base is not layer:
            (self.adapter,) = layer.lora_A
            self.down, self.up = layer.lora_A[self.adapter], layer.lora_B[self.adapter]

    def is_ready(self) -> bool:
        """Whether it can still be fused. A run may disable the adapter or unfreeze the base."""
        if self.adapter is None:
            return True
        layer = self.layer
        is_on = layer.active_adapters == [self.adapter] and not layer.disable_adapters
        return is_on and not layer.merged and _is_frozen(self.base)

    def weight(self, dtype: torch.dtype) -> Tensor:
        if isinstance(self.base, QuantizedLinear):
            return self.base.unpack(dtype)
        return weight_matrix(self.base)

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


class OwnMatmul(Kernel):
    """Gives a plain linear layer our own matrix multiplication, where that is the faster one."""

    def handles(self, module: Any) -> bool:
        return self.ops.has_own_matmul and isinstance(module, nn.Linear) and _is_plain(module)

    def build(self, module: Any) -> Forwards:
        return {module: functools.partial(_lora, _Linear(module), self.ops, False)}


class FusedLora(Kernel):
    """A LoRA, AdaLoRA or DoRA layer as one autograd node."""

    switch = "use_quick_lora"
    NOT_PLAIN = "some layers are not plain LoRA"

    def handles(self, module: Any) -> bool:
        return isinstance(module, lora.LoraLayer) and not isinstance(module, lora.ParamWrapper)

    def why_not(self, module: Any) -> str | None:
        if getattr(module, "is_simulated", False):
            return "do_qat rounds the merged weights"
        return None if _is_plain_lora(module, or_dora=True) else self.NOT_PLAIN

    def build(self, module: Any) -> Forwards:
        if module.lora_variant:
            return {module: functools.partial(_dora, _Linear(module), self.ops)}
        return {module: functools.partial(_lora, _Linear(module), self.ops, _has_dropout(module))}


class GatedMlp(Kernel):
    """Fuses the gate into `down_proj`, so that an MLP saves two wide tensors instead of four."""

    def handles(self, module: Any) -> bool:
        return "gated_mlp" in self.spec.fusions and module._modules.keys() == _GATED

    def why_not(self, module: Any) -> str | None:
        if not is_gated_mlp(module):
            return "its forward function or its activation is not the usual one"
        return super().why_not(module) or _why_not_one_node([module.down_proj])

    def build(self, module: Any) -> Forwards:
        down = _Linear(module.down_proj)
        return {module: functools.partial(_gated, module, down, _activation_of(module), self.ops)}


class AutocastExperts(Kernel):
    """Runs an MoE's experts in the compute dtype. Autocast would leave them in fp32."""

    def handles(self, module: Any) -> bool:
        return is_fused_experts(module)

    def build(self, module: Any) -> Forwards:
        return {module: functools.partial(_with_cast_weights, module)}


class _JoinedLinears(Kernel):
    """Linear layers that read one input, as one autograd node.

    They always share the input's cast and LoRA's first matrix multiplication. If the user sets the
    switch, their base weights are concatenated too.
    """

    switch: ClassVar[str]
    names: ClassVar[tuple[str, ...]]
    # The names of layers that a family has built as one matrix already.
    joined_names: ClassVar[tuple[str, ...]]

    def handles(self, module: Any) -> bool:
        return len(self._layers(module)) > 1 or any(hasattr(module, n) for n in self.joined_names)

    def why_not(self, module: Any) -> str | None:
        return _why_not_one_node(self._layers(module))

    def why_unfused(self, reasons: Mapping[Any, str | None]) -> str | None:
        if any(map(self._layers, reasons)) and not getattr(self.args, self.switch):
            return "it was not asked for"
        return super().why_unfused(reasons)

    def build(self, module: Any) -> Forwards:
        """The first layer to be called computes all outputs, and the others fetch theirs."""
        layers, joins_weights = self._layers(module), getattr(self.args, self.switch)
        linears, ops = [_Linear(layer) for layer in layers], self.ops
        if not (joins_weights or any(each.adapter or each.trained() for each in linears)):
            return {}
        compute = _as_one_matrix if joins_weights else _side_by_side
        waiting = self.waiting

        def forward(layer: Any, x: Tensor) -> Tensor:
            if layer not in waiting or waiting[layer][0] is not x:
                if not all(each.is_ready() for each in linears):
                    return type(layer).forward(layer, x)
                outputs = compute(linears, ops, x)
                waiting.update((each, (x, y)) for each, y in zip(layers, outputs, strict=True))
            return waiting.pop(layer)[1]

        return {layer: functools.partial(forward, layer) for layer in layers}

    def _layers(self, module: Any) -> list[Any]:
        return [layer for name in self.names if (layer := module._modules.get(name)) is not None]


class JoinedQkv(_JoinedLinears):
    switch, names = "fuse_attention_qkv", ("q_proj", "k_proj", "v_proj")
    joined_names = ("qkv_proj", "c_attn", "query_key_value")


class JoinedGateUp(_JoinedLinears):
    switch, names = "fuse_attention_ffn", ("gate_proj", "up_proj")
    joined_names = ("gate_up_proj",)


def is_gated_mlp(module: Any) -> bool:
    """Whether it is transformers' own `down_proj(act_fn(gate_proj(x)) * up_proj(x))`."""
    is_stock = type(module).forward.__module__.startswith("transformers.")
    return is_stock and module._modules.keys() == _GATED and bool(_activation_of(module))


def is_plain_linear_or_lora(layer: Any) -> bool:
    return _is_plain(layer) or _is_plain_lora(layer)


def _why_not_one_node(layers: Sequence[Any]) -> str | None:
    if not all(map(is_plain_linear_or_lora, layers)):
        return "the layers are not plain linear layers, with or without plain LoRA"
    if len({_is_frozen(_base(layer)) for layer in layers}) > 1:
        return "only some of the layers are trained"
    if any(map(_has_dropout, layers)):
        return "under lora_dropout, each layer has an input of its own"
    return None


def _activation_of(mlp: Any) -> Any:
    return _ACTIVATIONS.get(type(mlp.act_fn).__name__)


def _with_cast_weights(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    weights = module.named_parameters(recurse=False)
    # Only in training, because generation would copy all experts for each token.
    cast = {name: weight.to(compute_dtype(weight)) for name, weight in weights if module.training}
    vars(module).update(cast)
    try:
        return type(module).forward(module, *args, **kwargs)
    finally:
        for name in cast:
            del vars(module)[name]


def _lora(linear: _Linear, ops: TorchOps, drops: bool, x: Tensor) -> Tensor:
    layer, dropped = linear.layer, None
    if not linear.is_ready():
        return type(layer).forward(layer, x)
    if drops and layer.training:
        x = x.to(compute_dtype(x))
        dropped = layer.lora_dropout[linear.adapter](x)
    return project(x, [linear.projection()], ops, dropped=dropped)[0]


def _dora(linear: _Linear, ops: TorchOps, x: Tensor) -> Tensor:
    layer, update, bias = linear.layer, linear.update(), linear.base.bias
    if not (update and linear.is_ready()):
        return type(layer).forward(layer, x)
    (lengths,) = layer.lora_magnitude_vector.values()
    with torch.no_grad():  # DoRA takes no gradient through the rows' norms
        weight = linear.weight(update.up.dtype).to(update.up.dtype)
        merged = torch.addmm(weight, update.up, update.down, alpha=update.scale)
    (output,) = project(x, [Projection(linear.weight, None, update)], ops)
    ratio = lengths.weight / torch.linalg.vector_norm(merged, dim=1, dtype=torch.float32)
    # Written as a sum, because 16 bits would round away a ratio so close to 1.
    output = torch.addcmul(output, output, (ratio - 1).to(output.dtype))
    return output if bias is None else output.add_(bias)


def _gated(mlp: Any, last: _Linear, activation: Activation, ops: TorchOps, x: Tensor) -> Tensor:
    is_hooked = _has_hooks(last.layer) or _has_hooks(mlp.act_fn)
    if is_hooked or not (torch.is_grad_enabled() and last.is_ready()):
        return type(mlp).forward(mlp, x)
    gate = Gate(activation, mlp.gate_proj(x))
    return project(mlp.up_proj(x), [last.projection()], ops, gate)[0]


def _side_by_side(linears: Sequence[_Linear], ops: TorchOps, x: Tensor) -> Sequence[Tensor]:
    projections = [each.projection() for each in linears]
    if len({each.update.scale for each in projections if each.update}) > 1:
        return [project(x, [each], ops)[0] for each in projections]
    return project(x, projections, ops)


def _as_one_matrix(linears: Sequence[_Linear], ops: TorchOps, x: Tensor) -> Sequence[Tensor]:
    bases = [each.base for each in linears]

    def weight(dtype: torch.dtype) -> Tensor:
        return torch.cat([each.weight(dtype).to(dtype) for each in linears])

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
    (output,) = project(x, [Projection(weight, bias, update, trained)], ops)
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
    # With dropout, DoRA needs a second multiplication by the base weight.
    kinds = [type(variant) for variant in layer.lora_variant.values()]
    is_dora = or_dora and kinds == [DoraLinearVariant] and not _has_dropout(layer)
    if len(layer.lora_A) != 1 or (kinds and not is_dora):
        return False
    factors = [*layer.lora_A.children(), *layer.lora_B.children()]
    are_plain = all(_is_plain(factor) and factor.bias is None for factor in factors)
    return are_plain and _is_plain(layer.base_layer) and _is_frozen(layer.base_layer)


def _has_dropout(layer: Any) -> bool:
    return any(isinstance(part, nn.Dropout) for part in layer.modules())


def _is_frozen(base: Any) -> bool:
    return not any(w is not None and w.requires_grad for w in base._parameters.values())
