"""Data parallelism (DDP): each rank has the whole model, and a part of every step's examples."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from llm.arguments import TrainingArguments
from llm.checks import CheckResult
from llm.data.batching.batches import Batch
from llm.modeling import startup_check
from llm.modeling.fingerprint import fingerprint
from llm.modeling.runner import Runner
from llm.modeling.structure import all_weights
from llm.objectives.criterion import Criterion
from llm.parallel.gradient_sum import GradientSum
from llm.parallel.ranks import Ranks
from llm.parallel.weight_shard import WeightShard


class DataParallel:
    """Runs one rank's micro-batches, and combines its gradients with the other ranks'.

    A single process is the case of one rank. `ModelParallel` has the same interface, for a model
    that is split between ranks.
    """

    def __init__(self, runner: Runner, ranks: Ranks, args: TrainingArguments) -> None:
        self.runner, self.ranks, self.criterion = runner, ranks, Criterion(runner, args)
        # The unsplit model. Under `ModelParallel` it has the shapes, but no base weights.
        self.full_model: Any = runner.model
        self._sum: GradientSum | None = None

    def check_fast_path(self) -> CheckResult:
        return startup_check.check_fast_path(self.runner)

    @property
    def weight_shards(self) -> list[WeightShard]:
        """This rank's part of each weight. Here every part is the whole weight."""
        return [
            WeightShard(name, weight, weight.shape, (0,) * weight.ndim, self.ranks.rank == 0)
            for name, weight in self.runner.model.named_parameters()
        ]

    @property
    def trained(self) -> list[Tensor]:
        return [weight for weight in all_weights(self.runner.model) if weight.requires_grad]

    def fingerprint(self, weights: Iterable[Tensor]) -> str:
        """A hash of the values that these weights of `full_model` had before training."""
        return fingerprint(weights)

    def broadcast_weights(self) -> None:
        """Gives every rank the trainable weights of rank 0, so that all start the same."""
        self.ranks.broadcast_from_rank_zero(self.trained, self.runner.device)

    def pad_micro_batches(self, batches: list[Batch]) -> list[Batch]:
        """Adds empty micro-batches where all ranks must run the same number of them."""
        return batches

    def accumulate(
        self, batches: Sequence[Batch], run: Callable[[Batch], Tensor], count: int, scale: float
    ) -> Tensor:
        """Accumulates the micro-batches' gradients. Returns this rank's part of the step's loss.

        `run` does one micro-batch's forward and backward pass. A pipeline has its own schedule, so
        it needs the objective's `count` for the whole step, and fp16's loss `scale`, instead.
        """
        return sum(map(run, batches), torch.zeros((), device=self.runner.device))

    def overlap_next_backward(self) -> None:
        """Says that the next backward pass is the step's last, so that summing can start in it."""
        # Reentrant checkpointing nests its passes, which hides the weights that are still to come.
        if self.ranks.size > 1 and not getattr(self.runner.recompute, "reentrant", False):
            if self._sum:  # an exception cut its step short
                self._sum.remove_hooks()
            self._sum = GradientSum(self.trained, self.ranks, self.runner.device)
            self._sum.overlap_next_backward()

    def all_reduce_gradients(self) -> None:
        if self.ranks.size > 1:
            started, self._sum = self._sum, None
            (started or GradientSum(self.trained, self.ranks, self.runner.device)).finish()

    def own_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        """The norm of this rank's part of the gradient."""
        return torch.nn.utils.get_total_norm(gradients)

    def whole_norm(self, own_norm: float) -> float:
        """The norm of the whole model's gradient. Here every rank has all of it."""
        return own_norm

    def with_whole_model(self, work: Callable[[], Any]) -> Any:
        """Runs `work`, in which each rank may make any number of forward passes of its own."""
        return work()

    def map_batches(
        self,
        function: Callable[[Batch], Any],
        batches: Iterable[Batch],
        is_stopped: Callable[[], Any] = bool,
    ) -> Iterator[tuple[Batch, Any]]:
        """Yields each batch with the result of `function`, which runs one forward pass on it.

        The model is in eval mode, and takes no gradients. Every rank must exhaust the iterator.
        It may yield filler batches, and on a pipeline's earlier stages each result is None.
        """
        model, was_training = self.runner.model, self.runner.model.training
        model.eval()
        try:
            yield from self._map_batches(torch.no_grad()(function), batches, is_stopped)
        finally:
            model.train(was_training)

    def _map_batches(
        self,
        function: Callable[[Batch], Any],
        batches: Iterable[Batch],
        is_stopped: Callable[[], Any],
    ) -> Iterator[tuple[Batch, Any]]:
        for batch in itertools.takewhile(lambda _: not is_stopped(), batches):
            with self.runner.active():
                found = function(batch.to(self.runner.device))
            yield batch, found
