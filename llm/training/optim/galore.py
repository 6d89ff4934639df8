"""GaLore: wraps any optimizer, which then sees each large gradient projected to a low rank."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from llm.arguments import TrainingArguments
from llm.checkpoint.optimizer_state import load_optimizer_state
from llm.modeling.stochastic_rounding import round_stochastically


class GaLore(torch.optim.Optimizer):
    """The inner optimizer updates a low-rank tensor for each weight, which is projected back."""

    def __init__(self, inner: Any, weights: Collection[Tensor], args: TrainingArguments) -> None:
        """`weights` must have parameter groups of their own in `inner`."""
        super().__init__([g | {"params": list(g["params"])} for g in inner.param_groups], {})
        self.inner, self.args = inner, args
        self.low_rank: dict[Tensor, Tensor] = {}
        for weight in weights:
            *batch, height, width = weight.shape
            shape = (args.galore_rank, width) if height < width else (height, args.galore_rank)
            zeros = weight.new_zeros(*batch, *shape, dtype=torch.float32)
            self.low_rank[weight] = zeros.requires_grad_()
        in_order = (weight for group in inner.param_groups for weight in group["params"])
        self.numbers = {weight: number for number, weight in enumerate(in_order)}
        for group in inner.param_groups:
            if any(weight in self.low_rank for weight in group["params"]):
                group.update(params=[self.low_rank[w] for w in group["params"]], weight_decay=0.0)
        # The norms of the gradients that this step has freed already, and its new subspaces.
        self.freed_norms: list[Tensor] = []
        self._new_bases: dict[Tensor, Tensor] = {}

    @contextmanager
    def taking_gradients(self, early: bool) -> Iterator[None]:
        """Wraps a step's backward passes. With `early`, each gradient is freed once projected."""
        self.inner.zero_grad()
        self.freed_norms, self._new_bases = [], {}
        with ExitStack() as hooks:
            if early:
                for weight in self.low_rank:
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(self._free))
            yield

    @torch.no_grad()
    def step(self, step_inner: Callable[[Any], None] | None = None) -> None:  # type: ignore[override]
        """`step_inner` takes the inner optimizer's step, in place of its own method."""
        for weight in self.low_rank:
            if weight.grad is not None:
                self._project(weight)
        for group, inner_group in zip(self.param_groups, self.inner.param_groups, strict=True):
            inner_group["lr"] = group["lr"]
        (step_inner or type(self.inner).step)(self.inner)
        for group in self.param_groups:
            for weight in group["params"]:
                if (delta := self.low_rank.get(weight)) is not None and delta.grad is not None:
                    self._apply(weight, delta, 1 - group["lr"] * group["weight_decay"])

    def state_dict(self) -> dict[str, Any]:
        own, inner = super().state_dict(), self.inner.state_dict()["state"]
        pairs = {i: {"galore": own["state"].get(i, {}), "inner": inner[i]} for i in inner}
        return own | {"state": pairs}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        def part(name: str) -> dict[str, Any]:
            return {"state": {i: s[name] for i, s in state_dict["state"].items() if s[name]}}

        super().load_state_dict(state_dict | part("galore"))
        load_optimizer_state(self.inner, part("inner")["state"])

    def _free(self, weight: Any) -> None:
        self.freed_norms.append(torch.linalg.vector_norm(weight.grad))
        self._project(weight)
        weight.grad = None

    @torch.no_grad()
    def _project(self, weight: Any) -> None:
        state, gradient = self.state[weight], _tall(weight.grad, weight)
        if state.get("step", 0) % self.args.galore_update_interval == 0:
            if not math.isfinite(gradient.sum()):  # the step will be skipped
                return
            self._new_bases[weight] = _subspace(gradient, self.args.galore_rank)
        basis = self._new_bases[weight] if weight in self._new_bases else state["basis"]
        self.low_rank[weight].grad = _tall(gradient @ basis.mT, weight).float().contiguous()

    def _apply(self, weight: Tensor, delta: Tensor, decay: float) -> None:
        state = self.state[weight]
        if weight in self._new_bases:
            state["basis"] = self._new_bases.pop(weight)
        state["step"] = state.get("step", 0) + 1
        update = _tall(_tall(delta, weight) @ state["basis"].float(), weight)
        moved = weight.float().mul_(decay).add_(update, alpha=self.args.galore_scale)
        if moved is not weight:
            seed = f"{self.numbers[weight]} {state['step']}"
            weight.copy_(round_stochastically(moved, weight.dtype, seed))
        delta.zero_().grad = None


def _tall(matrix: Tensor, weight: Tensor) -> Tensor:
    """Transposes it if the weight is wide, so that the shorter side is always projected."""
    return matrix.mT if weight.shape[-2] < weight.shape[-1] else matrix


def _subspace(gradient: Tensor, rank: int) -> Tensor:
    basis = torch.linalg.svd(gradient.float(), full_matrices=False).Vh[..., :rank, :]
    # A vector's sign is arbitrary, but the optimizer's moments carry over from the last ones.
    signs = basis.gather(-1, basis.abs().argmax(-1, keepdim=True)).sign()
    return (basis * signs).to(gradient.dtype)
