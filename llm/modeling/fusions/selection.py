"""Chooses the fused form of each module that has one, and says why where a switch cannot."""

import functools
from collections.abc import Callable
from typing import Any

from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn

from llm.arguments import ModelArgument
from llm.families.spec import ModelSpec
from llm.modeling.fusions.linear import (
    fused_lora_forward,
    gated_forward,
    joined_forwards,
    why_not_joined,
)
from llm.modeling.fusions.rms_norm import fused_norm_forward
from llm.modeling.fusions.rope import fused_rope_forward
from llm.modeling.ops.portable import TorchOps
from llm.modeling.precision import autocasting
from llm.modeling.structure import attention_of, decoder_layers, unwrap_peft
from quantization.experts import is_fused_experts

# Each switch's layers, and the names of those that a family has built as one already.
_JOINS = {
    "fuse_attention_qkv": (
        ("q_proj", "k_proj", "v_proj"),
        {"qkv_proj", "c_attn", "query_key_value"},
    ),
    "fuse_attention_ffn": (("gate_proj", "up_proj"), {"gate_up_proj"}),
}
_SWITCHES = ("use_quick_lora", "use_fused_rms_norm", "use_fused_rope", *_JOINS)


class Fusions:
    def __init__(
        self,
        model: Any,
        family: ModelSpec | None,
        fast: bool,
        args: ModelArgument,
        kernels: TorchOps,
    ) -> None:
        self.kernels = kernels
        self.forwards: dict[nn.Module, Callable[..., Any]] = {}
        self.fallbacks: list[str] = []
        self.gated: set[nn.Module] = set()
        reason = "this model runs its stock code" if fast else "fast_path is off"
        self.unfused = dict.fromkeys(_SWITCHES, reason)
        if fast:
            self._settle("use_quick_lora", self._lora(model))
        if family is None:
            return
        layers = decoder_layers(unwrap_peft(model), "fast_path")
        self._settle("use_fused_rms_norm", self._norms(model, family))
        self._settle("use_fused_rope", self._rope(layers, family))
        self.gated = self._add(layers.modules(), lambda mlp: gated_forward(mlp, kernels))
        experts = filter(is_fused_experts, layers.modules())
        self._add(experts, lambda module: functools.partial(autocasting, module))
        for switch in _JOINS:
            self._settle(switch, self._join(layers, switch, getattr(args, switch)))

    def _settle(self, switch: str, obstacle: str | None) -> None:
        if obstacle:
            self.unfused[switch] = obstacle
        else:
            del self.unfused[switch]

    def _add(
        self, modules: Any, choose: Callable[[Any], Callable[..., Any] | None]
    ) -> set[nn.Module]:
        found = {m: forward for m in modules if "forward" not in vars(m) and (forward := choose(m))}
        self.forwards |= found
        return set(found)

    def _lora(self, model: Any) -> str | None:
        adapted = [m for m in model.modules() if isinstance(m, LoraLayer)]
        adapted = [layer for layer in adapted if not isinstance(layer, ParamWrapper)]
        if any(getattr(layer, "is_simulated", False) for layer in adapted):
            return "do_qat rounds the merged weights"
        fused = self._add(adapted, lambda layer: fused_lora_forward(layer, self.kernels))
        if left := len(adapted) - len(fused):
            self.fallbacks.append(f"{left} of {len(adapted)} LoRA layers run PEFT's own code.")
            return f"{left} layers are more than plain LoRA"
        return None if adapted else "no linear layer has LoRA"

    def _norms(self, model: Any, family: ModelSpec) -> str | None:
        found = self._add(model.modules(), lambda m: fused_norm_forward(m, family.norm_offset))
        return None if found else "the model has no RMS norm that we know"

    def _rope(self, layers: nn.ModuleList, family: ModelSpec) -> str | None:
        if "rope" not in family.fusions:
            return "the model has no rotary embedding that we know"
        attentions = filter(None, map(attention_of, layers))
        found = self._add(attentions, lambda module: fused_rope_forward(module, self.kernels))
        return None if found else "the model has no rotary embedding that we know"

    def _join(self, layers: nn.ModuleList, switch: str, asked: bool) -> str | None:
        names, built_in = _JOINS[switch]
        owners = [module for layer in layers for module in layer.children()]
        groups = [[getattr(m, n) for n in names] for m in owners if hasattr(m, names[0])]
        if not groups:
            parts = {part for name, _ in layers.named_parameters() for part in name.split(".")}
            return None if parts & built_in else f"the model has no {' and '.join(names)}"
        obstacles = [why_not_joined(group) for group in groups]
        obstacle = next(filter(None, obstacles), None) if asked else "it was not asked for"
        for group, own_obstacle in zip(groups, obstacles, strict=True):
            if not own_obstacle:
                self.forwards |= joined_forwards(group, self.kernels, joins_weights=not obstacle)
        return obstacle
