"""An MoE's experts as separate linear layers, which is how quantized files hold them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

# An expert's matrices, in the order in which `Experts` numbers them.
GATE, UP, DOWN = range(3)
# The fused module's weights. It has `up_proj` in place of `gate_up_proj` if it has no gate.
STACKS = ("gate_up_proj", "up_proj", "down_proj")
# (expert, matrix, input) -> output
Product = Callable[[int, int, Tensor], Tensor]


def is_fused_experts(module: Any) -> bool:
    """Whether it is transformers' usual experts, gated or not, stacked in two 3-D weights."""
    names = {name for name, _ in module.named_parameters(recurse=False)}
    gating = getattr(getattr(module, "_apply_gate", None), "__name__", None)
    is_usual = gating == "_default_apply_gate" and not module.is_transposed
    return is_usual and names in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})


def matrices(stacked: Mapping[str, Tensor]) -> list[dict[int, Tensor]]:
    """Each expert's matrices, from the fused module's weights by name."""
    if "up_proj" in stacked:
        stacks = {UP: stacked["up_proj"], DOWN: stacked["down_proj"]}
    else:
        gates, ups = stacked["gate_up_proj"].chunk(2, 1)
        stacks = {GATE: gates, UP: ups, DOWN: stacked["down_proj"]}
    experts = zip(*(stack.unbind() for stack in stacks.values()), strict=True)
    return [dict(zip(stacks, expert, strict=True)) for expert in experts]


def route(
    hidden: Tensor,
    chosen: Tensor,
    shares: Tensor,
    activation: Any,
    product: Product,
    is_gated: bool,
) -> Tensor:
    """Sends each token to the experts that the router chose, and sums their outputs."""
    total = torch.zeros_like(hidden)
    for expert in chosen.unique().tolist():
        tokens, rank = torch.where(chosen == expert)
        x = hidden[tokens]
        if is_gated:
            inner = activation(product(expert, GATE, x)) * product(expert, UP, x)
        else:
            inner = activation(product(expert, UP, x))
        output = product(expert, DOWN, inner) * shares[tokens, rank, None]
        total.index_add_(0, tokens, output.to(total.dtype))
    return total


class Experts(nn.ModuleList):
    """Takes the fused module's place. Its layers are named `EXPERT.MATRIX`, as in `3.0`."""

    def __init__(self, fused: Any) -> None:
        super().__init__(
            nn.ModuleDict({str(kind): _linear(weight) for kind, weight in expert.items()})
            for expert in matrices(fused._parameters)
        )
        self.is_gated = "gate_up_proj" in fused._parameters
        vars(self)["activation"] = fused.act_fn  # as a child, it would count as an expert

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        return route(hidden, chosen, shares, self.activation, self._product, self.is_gated)

    def _product(self, expert: int, kind: int, x: Tensor) -> Tensor:
        return self[expert][str(kind)](x)  # type: ignore[index]


def split_experts(parent: nn.Module, wanted: Callable[[str], bool] = lambda name: True) -> None:
    for name, module in list(parent.named_modules()):
        if is_fused_experts(module) and wanted(name):
            parent.set_submodule(name, Experts(module))


def _linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
    return layer
