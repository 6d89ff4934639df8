"""An MoE's experts as separate linear layers, which is how quantized files hold them."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

# An expert's matrices, in the order in which `Experts` numbers them.
GATE, UP, DOWN = range(3)
# The fused module's weights. It has `up_proj` in place of `gate_up_proj` if it has no gate.
_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
STACKS = (*_WEIGHTS, *(f"{name}_bias" for name in _WEIGHTS))
# (expert, matrix, input) -> output
Product = Callable[[int, int, Tensor], Tensor]


def is_fused_experts(module: Any) -> bool:
    """Whether it is transformers' usual experts, gated or not, stacked in two 3-D weights."""
    is_usual = can_split(module) and _has_usual_gate(module) and not _is_transposed(module)
    return is_usual and not has_biases(module)


def can_split(module: Any) -> bool:
    """Whether `Experts` can take its place. Its gate and its layout may be unusual."""
    if not (hasattr(module, "_apply_gate") or takes_every_token(module)):
        return False
    names = {name.removesuffix("_bias") for name, _ in module.named_parameters()}
    has_stacks = names in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})
    return has_stacks and not getattr(module, "has_post_expert_norm", False)


def takes_every_token(module: Any) -> bool:
    """Llama 4 gives each expert all tokens, already scaled by the router, most of them by 0."""
    return type(module).__name__ == "Llama4TextExperts"


def has_biases(module: Any) -> bool:
    return bool(getattr(module, "has_bias", False))


def split_weights(fused: Any, stacked: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """From the fused module's weights by name to those of `Experts`, such as `3.0.weight`."""
    tensors: dict[str, Tensor] = {}
    for name, stack in stacked.items():
        field = "bias" if name.endswith("_bias") else "weight"
        if field == "weight" and _is_transposed(fused):
            stack = stack.mT.contiguous()
        if not name.startswith("gate_up"):
            parts = {UP if name.startswith("up") else DOWN: stack}
        elif _is_interleaved(fused):
            parts = {GATE: stack[:, ::2].contiguous(), UP: stack[:, 1::2].contiguous()}
        else:
            parts = dict(zip((GATE, UP), stack.chunk(2, 1), strict=True))
        for kind, part in parts.items():
            tensors |= {f"{number}.{kind}.{field}": each for number, each in enumerate(part)}
    return tensors


def stack_weights(fused: Any, experts: list[dict[int, Tensor]]) -> dict[str, Tensor]:
    """The fused module's weights by name, from each expert's matrices."""
    stacks = {kind: torch.stack([each[kind] for each in experts]) for kind in experts[0]}
    stacked = {"down_proj": stacks[DOWN]}
    if GATE in stacks:
        stacked["gate_up_proj"] = join_gate_and_up(fused, stacks[GATE], stacks[UP], 1)
    else:
        stacked["up_proj"] = stacks[UP]
    is_transposed = _is_transposed(fused)
    return {name: each.mT.contiguous() if is_transposed else each for name, each in stacked.items()}


def join_gate_and_up(fused: Any, gate: Tensor, up: Tensor, dim: int) -> Tensor:
    if _is_interleaved(fused):
        return torch.stack([gate, up], dim + 1).flatten(dim, dim + 1)
    return torch.cat([gate, up], dim)


def run_experts(
    fused: Any, is_gated: bool, product: Product, hidden: Tensor, *routing: Tensor
) -> Tensor:
    """What `fused` computes. `routing` is each token's experts, and their shares of its output."""

    def expert(number: int, x: Tensor) -> Tensor:
        if not is_gated:
            return product(number, DOWN, fused.act_fn(product(number, UP, x)))
        gate, up = product(number, GATE, x), product(number, UP, x)
        if _has_usual_gate(fused):
            return product(number, DOWN, fused.act_fn(gate) * up)
        return product(number, DOWN, fused._apply_gate(join_gate_and_up(fused, gate, up, 1)))

    if takes_every_token(fused):
        inputs = hidden.view(fused.num_experts, -1, hidden.shape[-1])
        return torch.cat([expert(number, x) for number, x in enumerate(inputs)])
    (chosen, shares), total = routing, torch.zeros_like(hidden)
    for number in chosen.unique().tolist():
        tokens, rank = torch.where(chosen == number)
        output = expert(number, hidden[tokens]) * shares[tokens, rank, None]
        total.index_add_(0, tokens, output.to(total.dtype))
    return total


class Experts(nn.ModuleList):
    """Takes the fused module's place. Its layers are named `EXPERT.MATRIX`, as in `3.0`."""

    # The module that it replaces, without its weights.
    fused: Any

    def __init__(self, fused: Any) -> None:
        self.is_gated = "gate_up_proj" in fused._parameters
        tensors = split_weights(
            fused, {k: v for k, v in fused._parameters.items() if v is not None}
        )
        kinds = (GATE, UP, DOWN) if self.is_gated else (UP, DOWN)
        super().__init__(
            nn.ModuleDict({str(kind): _linear(tensors, f"{number}.{kind}") for kind in kinds})
            for number in range(len(fused.down_proj))
        )
        # Whether the last matrix's input is proportional to the output of `UP`.
        self.passes_scales = self.is_gated and _has_usual_gate(fused)
        vars(self)["fused"] = copy.copy(fused)  # as a child, it would count as an expert
        self.fused._parameters = {}

    def forward(self, hidden: Tensor, *routing: Tensor) -> Tensor:
        return run_experts(self.fused, self.is_gated, self._product, hidden, *routing)

    def _product(self, expert: int, kind: int, x: Tensor) -> Tensor:
        return self[expert][str(kind)](x)  # type: ignore[index]


def split_experts(parent: nn.Module, wanted: Callable[[str], bool]) -> None:
    for name, module in list(parent.named_modules()):
        if can_split(module) and wanted(name):
            parent.set_submodule(name, Experts(module))


def _has_usual_gate(module: Any) -> bool:
    return takes_every_token(module) or module._apply_gate.__name__ == "_default_apply_gate"


def _is_transposed(module: Any) -> bool:
    return takes_every_token(module) or module.is_transposed


def _is_interleaved(module: Any) -> bool:
    return not getattr(module, "is_concatenated", True)


def _linear(tensors: Mapping[str, Tensor], name: str) -> nn.Linear:
    # Built by hand, since initializing thousands of layers takes seconds even on `meta`.
    layer = nn.Linear.__new__(nn.Linear)
    nn.Module.__init__(layer)
    layer.out_features, layer.in_features = tensors[f"{name}.weight"].shape
    for field in ("weight", "bias"):
        tensor = tensors.get(f"{name}.{field}")
        weight = None if tensor is None else nn.Parameter(tensor.detach(), requires_grad=False)
        layer.register_parameter(field, weight)
    return layer
