"""Applies a family's table to one decoder layer: the inputs to observe, and who reads each."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from quantization.architectures import EXPERTS, ROUTER, LayerInput, Phases
from quantization.experts import DOWN, GATE, UP, Experts
from quantization.input_transform import InputTransform


def weight_matrix(layer: Any) -> Tensor:
    """A view of its weight as [outputs, inputs], whichever way it keeps it."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


@dataclass(eq=False)
class InputGroup:
    feed: LayerInput
    # The readers that are rounded, by name, and those that stay float.
    targets: dict[str, Any]
    float_readers: list[Any]
    # The module that is called with this input.
    entry: nn.Module
    # The modules that the feed names.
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
        return self.feed.link in ("values", "interleaved")

    def balanced(self, x: Tensor) -> Tensor:
        """The entry's input as the targets' weights meet it: a row for each token, in fp32."""
        return InputTransform.of(self.targets[self.name]).balanced(x.float().flatten(0, -2))

    def folds_scales(self) -> bool:
        return self.source is not None

    def folds_shift(self) -> bool:
        """A gate or a ReLU would not pass it on. Attention does, since its weights sum to 1."""
        biased = (self.source, *self.targets.values(), *self.float_readers)
        has_biases = all(getattr(module, "bias", None) is not None for module in biased)
        return has_biases and self.feed.link != "gated"


def quantization_order(
    layer: nn.Module, known: Phases, targets: Collection[str]
) -> list[list[InputGroup]]:
    """Every target is in one site. An expert has its own, since it has its own tokens."""
    modules = dict(layer.named_modules())
    stages: list[list[LayerInput]] = []
    for name, module in modules.items():
        if isinstance(module, Experts):
            experts = [f"{name}.{number}" for number in range(len(module))]
            stages.append([LayerInput((f"{e}.{GATE}", f"{e}.{UP}"), "norm") for e in experts])
            stages.append([_expert_down(expert) for expert in experts])
    listed = {name for stage in known + stages for feed in stage for name in feed.readers}
    stages = [
        *known,
        [LayerInput((name,), "gated") for name in targets if name not in listed],
        *stages,
    ]
    sites = ([_site(feed, modules, targets) for feed in stage] for stage in stages)
    return [found for stage in sites if (found := [site for site in stage if site])]


def smoothing_groups(layer: nn.Module, known: Phases, targets: Collection[str]) -> list[InputGroup]:
    """The same, but all experts read one input, since one norm makes it."""
    sites = [site for stage in quantization_order(layer, known, targets) for site in stage]
    modules = dict(layer.named_modules())
    if not (known and isinstance(modules.get(EXPERTS), Experts)):
        return sites
    opening = [site for site in sites if site.is_routed and site.feed.link == "norm"]
    readers = (*(name for site in opening for name in site.feed.readers), ROUTER)
    shared = _site(LayerInput(readers, "norm", known[2][0].source), modules, targets, EXPERTS)
    return [site for site in (shared, *sites) if site and site not in opening]


def _expert_down(expert: str) -> LayerInput:
    return LayerInput((f"{expert}.{DOWN}",), "gated", f"{expert}.{UP}")


def _site(
    feed: LayerInput, modules: dict[str, Any], targets: Collection[str], entry: str | None = None
) -> InputGroup | None:
    rounded = {name: modules[name] for name in feed.readers if name in targets}
    if not rounded:
        return None
    others = [modules[name] for name in feed.readers if name not in rounded]
    named = (modules[name] if name else None for name in (feed.source, feed.closes, feed.behind))
    return InputGroup(feed, rounded, others, modules[entry or next(iter(rounded))], *named)
