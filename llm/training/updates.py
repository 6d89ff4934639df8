"""Turns a step's summed gradients into an update, unless they are not finite."""

import logging
import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from llm.arguments import TrainingArguments
from llm.arguments.training import world_size
from llm.data.batches import Step
from llm.errors import DivergedError
from llm.modeling.runner import Runner
from llm.training.galore import GaLore

logger = logging.getLogger(__name__)

WAY_OUT = "No bad weights were saved. Lower learning_rate, or use bf16 in place of fp16."


class Updater:
    """Owns loss scaling, clipping, and the count of bad steps in a row."""

    def __init__(self, runner: Runner, args: TrainingArguments) -> None:
        self.args = args
        self.model = runner.model
        scaled = runner.precision.compute == torch.float16
        self.scaler = torch.amp.GradScaler(runner.device.type, args.scale_loss, enabled=scaled)
        self.scale = args.scale_loss if scaled else 1.0
        self.bad_steps = 0
        self.gradient_norm = math.nan

    @property
    def weights(self) -> list[Tensor]:
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    @property
    def why_gradients_stay(self) -> str | None:
        """Why GaLore cannot free a gradient in the backward pass, if it cannot."""
        if self.args.gradient_accumulation_steps > 1 or world_size() > 1:
            return "gradients must be summed first, over micro-batches or devices"
        return "fp16 must unscale all gradients first" if self.scaler.is_enabled() else None

    def taking_gradients(self, optimizer: Any, step: Step) -> AbstractContextManager[None]:
        if not isinstance(optimizer, GaLore):
            return nullcontext()
        early = self.args.galore_optim_per_parameter and not self.why_gradients_stay
        return optimizer.taking_gradients(early and len(step.batches) == 1)

    def clip(self, optimizer: Any, loss: float) -> bool:
        """Unscales and clips the gradients. Returns whether they are fit to apply."""
        weights = self.weights
        if self.scaler.is_enabled():
            # The loss is scaled by `self.scale`, and the scaler sets itself up only in `scale`.
            self.scaler.scale(torch.ones((), device=weights[0].device))
            self.scaler.unscale_(optimizer)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        if isinstance(optimizer, GaLore):  # a projection is linear, so it can be clipped instead
            gradients += optimizer.freed_norms
            weights += optimizer.stand_ins.values()
        norm: Tensor = torch.nn.utils.get_total_norm(gradients)
        if self.args.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(weights, self.args.max_grad_norm, norm)
        self.gradient_norm = norm.item()
        return math.isfinite(loss) and math.isfinite(self.gradient_norm)

    def finish(self, step: int, loss: float, applied: bool) -> None:
        """Notes how a step went. Raises DivergedError after too many bad ones in a row."""
        # An overflow under a large loss scale is how fp16 finds its scale, and no fault.
        overflow = math.isfinite(loss) and self.scale > 1
        if self.scaler.is_enabled():
            self.scaler.update()
            self.scale = self.scaler.get_scale()
        if applied:
            self.bad_steps = 0
        elif overflow:
            logger.info(f"Step {step} overflowed and was skipped. The loss scale is {self.scale}.")
        else:
            self.bad_steps += 1
            logger.warning(f"Step {step} was skipped: its loss or gradient is not finite.")
        if self.bad_steps >= self.args.max_nonfinite_steps:
            raise DivergedError(
                f"The loss or its gradient was not finite for {self.bad_steps} steps in a row, up "
                f"to step {step}. {WAY_OUT}"
            )

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self.scaler.state_dict(), "bad_steps": self.bad_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.bad_steps = state["bad_steps"]
        if self.scaler.is_enabled():
            self.scaler.load_state_dict(state["scaler"])
            self.scale = self.scaler.get_scale()
