"""Runs a model on a micro-batch and applies the objective to its outputs."""

import dataclasses
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from llm.arguments import DataArgument, TrainingArguments
from llm.arguments.stages import STAGES
from llm.data.batching.batches import Batch, Collator
from llm.errors import InputError
from llm.modeling.runner import Runner
from llm.objectives import Objective, Outputs
from llm.objectives.metrics import Metrics
from llm.objectives.model_loss import ModelLoss


class Criterion:
    """The one place where a loss is computed. Call its methods inside `runner.active()`."""

    def __init__(self, runner: Runner, args: TrainingArguments) -> None:
        self.runner = runner
        self.objective: Objective = pkgutil.resolve_name(STAGES[args.stage].objective)(args)
        self.uses_model_loss = args.stage == "sft" and runner.has_own_loss
        if self.uses_model_loss:
            if args.parallel_dims.tensor > 1 or args.parallel_dims.pipeline > 1:
                raise InputError(
                    "The model has a loss of its own, which tensor and pipeline parallelism would "
                    "replace with cross-entropy. Use sharding instead."
                )
            if args.token_weighting:
                raise InputError(
                    "token_weighting cannot change the loss of a model that has its own forward, "
                    "forward hook or loss function. Remove one of the two."
                )
            self.objective = ModelLoss(args)
            runner.fallbacks.append(
                "The model has its own forward, forward hook or loss function, so the run "
                "minimizes the loss that it returns."
            )
        self.objective.config = runner.core.config
        # The objective's metrics, summed over the calls of `loss` since the loop last cleared them.
        self.metrics = Metrics()
        # Those that have been logged so far, which the console prints.
        self.metric_names: set[str] = set()

    def collator(self, args: DataArgument, training: bool) -> Collator:
        collator = self.runner.collator(args, training)
        if self.objective.args.stage_spec.rows == "conversations":
            return collator
        if self.objective.args.stage_spec.rows == "prompts":  # a sample is learned as it is
            collator = dataclasses.replace(collator, replaced_end=None)
        return dataclasses.replace(collator, sequences_of=self.objective.sequences)

    def loss(self, batch: Batch, gradient_scale: float = 1.0) -> Tensor:
        """The summed training loss. An MoE's balancing loss counts once for each of its terms."""

        def compute(outputs: Outputs, batch: Batch) -> Tensor:
            loss, metrics = self.objective.loss(outputs, batch)
            self.metrics.add({name: value.detach() for name, value in metrics.items()})
            if self.uses_model_loss:  # it includes the balancing loss
                return loss
            if (balancing := self.runner.balancing_loss(outputs.model_outputs, batch)) is not None:
                loss = loss + balancing * self.objective.count(batch)
            return loss

        return self.apply(compute, batch, gradient_scale, self.objective.takes_distinct_targets)

    def evaluate(self, batch: Batch) -> dict[str, float]:
        """The sums of the loss and of the metrics, on held-out data."""
        objective = self.objective
        loss, metrics = self.apply(
            objective.evaluate, batch, distinct=objective.takes_distinct_targets
        )
        return {name: value.item() for name, value in ({"loss": loss} | metrics).items()}

    def score(self, batch: Batch) -> list[Any]:
        """`Objective.score` of each example. A filler batch is run too, and has none."""
        return self.apply(
            lambda *given: self.objective.score(*given).tolist() if batch.members else [], batch
        )

    def summarize(self, sums: Mapping[str, float], count: float) -> dict[str, float]:
        figures = self.objective.summarize(sums, count)
        self.metric_names.update(filter(self.objective.is_printed, figures))
        return figures

    def apply(
        self,
        function: Callable[[Outputs, Batch], Any],
        batch: Batch,
        gradient_scale: float = 1.0,
        distinct: bool = False,
    ) -> Any:
        """Runs the forward pass, and calls `function` while the head's weights are gathered.

        With `distinct`, the outputs may have a repeated target only once. The batch stays whole.
        """
        runner, read, counts = self.runner, batch, None
        if distinct and batch.distinct_targets is not None:
            indices, targets, counts = batch.distinct_targets
            read = dataclasses.replace(batch, logit_indices=indices, targets=targets)

        def run() -> Any:
            with runner.precision.autocast(runner.device):
                hidden, model_outputs = runner.forward(read, with_loss=self.uses_model_loss)
                outputs = Outputs(
                    hidden, read.targets, runner.head(), model_outputs, gradient_scale, counts
                )
                return function(outputs, batch)

        return runner.with_gathered_weights(run)
