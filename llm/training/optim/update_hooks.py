"""Hooks around the optimizer step: PiSSA and its kin freeze half an adapter, and AdaLoRA prunes."""

import math
from typing import Any

import torch
from torch import Tensor

from llm.arguments import ModelArgument
from llm.errors import InputError
from llm.modeling.tuners import lora_init


class UpdateHooks:
    """The default hooks, which do nothing."""

    def before_update(self, loss_scale: float) -> None:
        """Called once the gradients are summed, before they are unscaled and clipped."""

    def after_update(self, step: int) -> None:
        """Called after step number `step`, from 1. The weights still have their gradients."""

    def log(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on resuming, after the weights are loaded."""


def update_hooks_for(model: Any, args: ModelArgument | None, steps: int) -> UpdateHooks:
    if getattr(model, "peft_type", None) == "ADALORA":
        return _AdaLora(model, args, steps)
    return _FrozenHalves(model) if args and args.lora_init else UpdateHooks()


class _FrozenHalves(UpdateHooks):
    def __init__(self, model: Any) -> None:
        self.halves = list(lora_init.frozen_halves(model))
        self.kept: list[Tensor] = []

    def before_update(self, loss_scale: float) -> None:
        self.kept = [weight.detach()[half].clone() for weight, half in self.halves]
        for weight, half in self.halves:
            if weight.grad is not None:
                weight.grad[half] = 0

    def after_update(self, step: int) -> None:
        for (weight, half), kept in zip(self.halves, self.kept, strict=True):
            weight.detach()[half] = kept  # undoes weight decay


class _AdaLora(UpdateHooks):
    """Drives PEFT's allocator. Unlike PEFT's driver, it survives a skipped step and a resume."""

    def __init__(self, model: Any, args: ModelArgument | None, steps: int) -> None:
        self.core, self.config = model.get_base_model(), model.active_peft_config
        self.allocator = model.base_model.rankallocator
        if args:
            self.config.tinit, self.config.tfinal = (
                math.floor(count * steps if count < 1 else count)
                for count in (args.adalora_tinit, args.adalora_tfinal)
            )
        self.config.total_step = steps
        if self.config.tinit + self.config.tfinal >= steps:
            raise InputError(
                f"adalora_tinit and adalora_tfinal leave none of the run's {steps} steps for "
                "pruning. Lower them."
            )
        self.pattern: dict[str, list[bool]] = {}
        self.is_settled = False

    def before_update(self, loss_scale: float) -> None:
        """The penalty counts once in a step, whatever its micro-batches and ranks."""
        factors = [
            weight if ".lora_A." in name else weight.T
            for name, weight in self.core.named_parameters()
            if ".lora_A." in name or ".lora_B." in name
        ]
        unit = torch.eye(len(factors[0]), device=factors[0].device)
        errors = (torch.stack([factor @ factor.T for factor in factors]) - unit).norm(dim=(1, 2))
        (errors.mean() * self.config.orth_reg_weight * loss_scale).backward()
        for weight in self.core.parameters():  # PEFT's scores need a gradient for each
            if weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)

    def after_update(self, step: int) -> None:
        if self.is_settled:
            self.allocator.mask_using_rank_pattern(self.core, self.pattern)
            return
        self.allocator.update_ipt(self.core)
        budget, is_due = self.allocator.budget_schedule(step)
        self.is_settled = step >= self.config.total_step - self.config.tfinal
        if is_due or self.is_settled:
            self.pattern = self.allocator.mask_to_budget(self.core, budget)

    def log(self) -> dict[str, float]:
        kept = sum(map(sum, self.pattern.values())) if self.pattern else self.allocator.init_bgt
        return {"mean_rank": kept / len(self.allocator.name_set)}

    def state_dict(self) -> dict[str, Any]:
        scores = {name: vars(self.allocator)[name] for name in ("exp_avg_ipt", "exp_avg_unc")}
        return {"pattern": self.pattern, "is_settled": self.is_settled, "scores": scores}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pattern, self.is_settled = state["pattern"], state["is_settled"]
        for name, scores in state["scores"].items():
            vars(self.allocator)[name] = {k: v.to(self.core.device) for k, v in scores.items()}
        self.allocator.ipt = dict(self.allocator.exp_avg_ipt)  # it starts anew for a name not here
