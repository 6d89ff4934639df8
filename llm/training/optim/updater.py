"""Turns a step's summed gradients into an update, unless they are not finite."""

import logging
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from llm.arguments import TrainingArguments
from llm.data.batching.batches import Step
from llm.errors import DivergedError
from llm.modeling.devices import send
from llm.parallel.data_parallel import DataParallel
from llm.parallel.weight_shard import local_tensor
from llm.training.optim.bf16_step import step_in_fp32
from llm.training.optim.galore import GaLore

logger = logging.getLogger(__name__)

DIVERGED_ADVICE = "No bad weights were saved. Lower learning_rate, or use bf16 in place of fp16."
# The loss scale doubles after so many steps without an overflow.
_GROWTH_INTERVAL = 2000


class Updater:
    """Does fp16's loss scaling and gradient clipping, and counts non-finite steps in a row."""

    def __init__(self, parallel: DataParallel, args: TrainingArguments) -> None:
        self.args, self.parallel = args, parallel
        # torch's GradScaler looks at one rank's gradients, and all ranks must keep one scale.
        self.is_scaled = parallel.runner.precision.compute == torch.float16
        self.scale = args.scale_loss if self.is_scaled else 1.0
        self.bad_steps = self.steady_steps = 0
        self.gradient_norm = math.nan

    @property
    def why_gradients_are_kept(self) -> str | None:
        """Why GaLore cannot free a gradient in the backward pass, if it cannot."""
        if self.args.gradient_accumulation_steps > 1 or self.parallel.ranks.size > 1:
            return "gradients must be summed first, over micro-batches or devices"
        return "fp16 must unscale all gradients first" if self.is_scaled else None

    def taking_gradients(self, optimizer: Any, step: Step) -> AbstractContextManager[None]:
        if not isinstance(optimizer, GaLore):
            return nullcontext()
        early = self.args.galore_optim_per_parameter and not self.why_gradients_are_kept
        return optimizer.taking_gradients(early and len(step.batches) == 1)

    def clip(
        self, optimizer: Any, own_loss: Tensor, metrics: Mapping[str, Tensor]
    ) -> tuple[float, dict[str, float], bool]:
        """Unscales and clips the gradients.

        Returns the step's loss, this rank's `metrics` as numbers, and whether to apply the step.
        """
        gradients = [
            local_tensor(weight.grad) for weight in self.parallel.trained if weight.grad is not None
        ]
        if self.is_scaled:
            _multiply(gradients, 1 / self.scale)
        freed, low_rank = list[Tensor](), list[Tensor]()
        if isinstance(optimizer, GaLore):  # projecting is linear, so clip the projections
            freed = optimizer.freed_norms
            low_rank = [w.grad for w in optimizer.low_rank.values() if w.grad is not None]
        scalars = (own_loss, self.parallel.own_norm([*gradients, *freed]), *metrics.values())
        stacked = torch.stack([send(x, own_loss.device).reshape(()) for x in scalars])
        # All that the host needs of a step is read here, so that it waits for the device once.
        loss, own_norm, *sums = stacked.tolist()
        self.gradient_norm = self.parallel.whole_norm(own_norm)
        (loss,) = self.parallel.ranks.total([loss])
        if 0 < (factor := self.args.max_grad_norm / (self.gradient_norm + 1e-6)) < 1:
            _multiply([*gradients, *low_rank], factor)
        is_finite = math.isfinite(loss) and math.isfinite(self.gradient_norm)
        return loss, dict(zip(metrics, sums, strict=True)), is_finite

    def step(self, optimizer: Any, number: int) -> None:
        """Applies the gradients of step `number`."""
        if self.parallel.runner.precision.trainable != torch.bfloat16:
            optimizer.step()
        elif isinstance(optimizer, GaLore):
            optimizer.step(lambda inner: step_in_fp32(inner, self.parallel.weight_shards, number))
        else:
            step_in_fp32(optimizer, self.parallel.weight_shards, number)

    def lower_scale(self, step: int, loss: float) -> bool:
        """Halves fp16's loss scale if that may be why the gradient is not finite.

        The step is then taken again. Skipping it, as torch's scaler does, would lose its rows.
        """
        if self.parallel.runner.precision.replaces_bf16 and not math.isfinite(loss):
            raise DivergedError(
                f"Step {step} overflowed in fp16, which stands in for bf16 on this device. No bad "
                "weights were saved. Set bf16 to false, to train in fp32."
            )
        if not (self.is_scaled and math.isfinite(loss) and self.scale > 1):
            return False
        self.scale, self.steady_steps = self.scale / 2, 0
        logger.info(f"Step {step} overflowed, and runs again at a loss scale of {self.scale:g}.")
        return True

    def finish(self, step: int, applied: bool) -> None:
        """Adjusts the loss scale. Raises DivergedError after too many skipped steps in a row."""
        self.steady_steps = self.steady_steps + 1 if applied else 0
        if self.is_scaled and applied and not self.steady_steps % _GROWTH_INTERVAL:
            self.scale *= 2
        self.bad_steps = 0 if applied else self.bad_steps + 1
        if not applied:
            logger.warning(f"Step {step} was skipped: its loss or gradient is not finite.")
        if self.bad_steps >= self.args.max_nonfinite_steps:
            raise DivergedError(
                f"The loss or its gradient was not finite for {self.bad_steps} steps in a row, up "
                f"to step {step}. {DIVERGED_ADVICE}"
            )

    def state_dict(self) -> dict[str, Any]:
        scaler = {"scale": self.scale, "_growth_tracker": self.steady_steps}
        return {"scaler": scaler if self.is_scaled else {}, "bad_steps": self.bad_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.bad_steps = state["bad_steps"]
        if self.is_scaled:
            self.scale, self.steady_steps = map(state["scaler"].get, ("scale", "_growth_tracker"))


def _multiply(tensors: list[Tensor], factor: float) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)
