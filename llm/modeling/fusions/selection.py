"""Applies each fused kernel to the modules that it fits, and records why others are not fused."""

from typing import Any

from torch import Tensor, nn

from llm.arguments import ModelArgument
from llm.families import ModelSpec
from llm.modeling.fusions.kernel import Forwards, Kernel
from llm.modeling.fusions.last_layer import LastLayerOnReadTokens
from llm.modeling.fusions.linear import (
    AutocastExperts,
    FusedLora,
    GatedMlp,
    JoinedGateUp,
    JoinedQkv,
    OwnMatmul,
)
from llm.modeling.fusions.rms_norm import FusedRmsNorm
from llm.modeling.fusions.rope import FusedRope
from llm.modeling.ops.portable import TorchOps

# For a decoder's modules. Where two kernels give one module a forward, the later one wins.
KERNELS = (
    FusedRmsNorm,
    FusedRope,
    GatedMlp,
    AutocastExperts,
    JoinedQkv,
    JoinedGateUp,
    LastLayerOnReadTokens,
)


class Fusions:
    """The fused forward functions of one model, which `Runner.active` installs.

    `forwards` holds them by module. `unfused` has a reason for each kernel's switch that the model
    cannot fully get. A model without a `spec` gets only fused LoRA layers.
    """

    def __init__(
        self, model: Any, spec: ModelSpec | None, fast: bool, args: ModelArgument, ops: TorchOps
    ) -> None:
        self.forwards: Forwards = {}
        self.fallbacks: list[str] = []
        self.waiting: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        reason = "this model runs its stock code" if fast else "fast_path is off"
        self.unfused = {kind.switch: reason for kind in (FusedLora, *KERNELS) if kind.switch}
        if fast:
            reasons = self._apply(FusedLora(ModelSpec(), args, ops), model)
            if left := reasons.count(FusedLora.NOT_PLAIN):
                self.fallbacks.append(f"{left} of {len(reasons)} LoRA layers run PEFT's own code.")
        if spec is not None:
            self._apply(OwnMatmul(spec, args, ops), model)
            for kind in KERNELS:
                self._apply(kind(spec, args, ops, self.waiting), model.get_decoder())
        # The gated MLPs that are fused.
        self.gated = {module for module in self.forwards if "down_proj" in module._modules}

    def _apply(self, kernel: Kernel, root: Any) -> list[str | None]:
        """Returns, for each module of the kernel's kind, why it is not fused."""
        reasons = {m: kernel.why_not(m) for m in root.modules() if kernel.handles(m)}
        for module, reason in reasons.items():
            if not reason:
                self.forwards |= kernel.build(module)
        if kernel.switch and (reason := kernel.why_unfused(reasons)):
            self.unfused[kernel.switch] = reason
        elif kernel.switch:
            del self.unfused[kernel.switch]
        return list(reasons.values())
