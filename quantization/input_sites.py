"""Finds a decoder layer's input sites, from its family's mapping.

An input site is one activation tensor with the linear layers that read it, such as the input of
q_proj, k_proj and v_proj. Statistics, smoothing scales and GPTQ's Hessian are each per site.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from quantization.architectures import EXPERTS, MOE_READERS, LayerInput, Phases, joined_with
from quantization.experts import DOWN, GATE, UP, Experts
from quantization.input_transform import InputTransform


def weight_matrix(layer: Any) -> Tensor:
    """A view of a Linear's or a Conv1D's weight as [outputs, inputs]."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


@dataclass(eq=False)
class InputSite:
    mapping: LayerInput
    # The readers that are quantized, by name, and those that stay float.
    targets: dict[str, Any]
    float_readers: list[Any]
    # The module that is called with this input.
    entry: nn.Module
    # The modules that the mapping's `source`, `closes` and `behind` name.
    source: Any
    block: Any
    behind: Any

    @property
    def name(self) -> str:
        return next(iter(self.targets))

    @property
    def width(self) -> int:
        return weight_matrix(self.targets[self.name]).shape[1]

    @property
    def is_routed(self) -> bool:
        """Whether it sees only the tokens that a router sends it."""
        return ".experts." in f".{self.name}" and not isinstance(self.entry, Experts)

    @property
    def has_narrow_output(self) -> bool:
        """Whether it is cheaper to work with its outputs than with its inputs."""
        return (
            len(self.targets) == 1 and 2 * len(weight_matrix(self.targets[self.name])) < self.width
        )

    @property
    def is_attention(self) -> bool:
        return self.mapping.link in ("values", "interleaved")

    def transformed(self, x: Tensor) -> Tensor:
        """The input after any shift and smoothing, as [tokens, inputs] in fp32."""
        return InputTransform.of(self.targets[self.name]).transformed(x.float().flatten(0, -2))

    def folds_scales(self) -> bool:
        return self.source is not None

    def folds_shift(self) -> bool:
        """Attention passes a shift on, since its weights sum to 1. A gate or a ReLU does not."""
        biased = (self.source, *self.targets.values(), *self.float_readers)
        has_biases = all(getattr(module, "bias", None) is not None for module in biased)
        return has_biases and self.mapping.link != "gated"


def quantization_order(
    layer: nn.Module, known: Phases, targets: Collection[str]
) -> list[list[InputSite]]:
    """The sites in phases. Each target is in one site, and each expert has its own sites."""
    modules = dict(layer.named_modules())
    phases: list[list[LayerInput]] = []
    for name, module in modules.items():
        if isinstance(module, Experts):
            experts = [f"{name}.{number}" for number in range(len(module))]
            kinds = (GATE, UP) if module.is_gated else (UP,)
            phases.append([LayerInput(tuple(f"{e}.{k}" for k in kinds), "norm") for e in experts])
            phases.append([_expert_down(expert, module.passes_scales) for expert in experts])
    listed = {name for phase in known + phases for mapping in phase for name in mapping.readers}
    others = (_readers_with(name, modules, listed) for name in targets if name not in listed)
    phases = [*known, [LayerInput(names, "gated") for names in dict.fromkeys(others)], *phases]
    sites = ([_site(mapping, modules, targets) for mapping in phase] for phase in phases)
    return [found for phase in sites if (found := [site for site in phase if site])]


def smoothing_sites(layer: nn.Module, known: Phases, targets: Collection[str]) -> list[InputSite]:
    """All sites, with the experts' inputs joined into one, since one norm produces them all."""
    sites = [site for phase in quantization_order(layer, known, targets) for site in phase]
    modules = dict(layer.named_modules())
    dense = [each for phase in known for each in phase if "mlp.up_proj" in each.readers]
    if not (dense and isinstance(modules.get(EXPERTS), Experts)):
        return sites
    joined = [
        site
        for site in sites
        if (site.is_routed and site.mapping.link == "norm") or site.name in MOE_READERS
    ]
    experts = (name for site in joined if site.is_routed for name in site.mapping.readers)
    mapping = LayerInput((*experts, *MOE_READERS), "norm", dense[0].source)
    shared = _site(mapping, modules, targets, EXPERTS)
    return [site for site in (shared, *sites) if site and site not in joined]


def _readers_with(name: str, modules: dict[str, Any], listed: Collection[str]) -> tuple[str, ...]:
    """Without a mapping, a layer shares its site only with those that a reader would join to it."""
    group = [each for each in joined_with(name) if each in modules and each not in listed]
    widths = {getattr(modules[each], "in_features", None) for each in group}
    return tuple(group) if len(widths) == 1 else (name,)


def _expert_down(expert: str, passes_scales: bool) -> LayerInput:
    """An activation or a clamp between the two matrices blocks any scale."""
    return LayerInput((f"{expert}.{DOWN}",), "gated", f"{expert}.{UP}" if passes_scales else None)


def _site(
    mapping: LayerInput, modules: dict[str, Any], targets: Collection[str], entry: str | None = None
) -> InputSite | None:
    rounded = {name: modules[name] for name in mapping.readers if name in targets}
    if not rounded:
        return None
    others = [modules[name] for name in mapping.readers if name in modules and name not in rounded]
    named = (
        modules[name] if name else None for name in (mapping.source, mapping.closes, mapping.behind)
    )
    return InputSite(mapping, rounded, others, modules[entry or next(iter(rounded))], *named)
