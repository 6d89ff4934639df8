"""The base class of all training objectives."""

from collections.abc import Mapping

from torch import Tensor

from llm.arguments import TrainingArguments
from llm.data.batching.batches import Batch
from llm.objectives.outputs import Outputs


class Objective:
    """A loss. To add one, subclass this, write `loss`, and add a row to `STAGES`.

    A loss is a sum over the micro-batch, never a mean. The trainer divides it by `count`, added up
    over all micro-batches and ranks of the optimizer step. The gradient is then the same however
    the step is split, so an objective needs no code for accumulation, packing or parallelism.
    """

    def __init__(self, args: TrainingArguments) -> None:
        self.args = args

    def count(self, batch: Batch) -> int:
        """How many terms the micro-batch's loss has: by default, its supervised tokens."""
        return len(batch.targets)

    def loss(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The micro-batch's summed loss, and any metrics to log by name. All are scalar sums.

        It must also work on a batch without targets, which a rank gets if it has no example left.
        """
        raise NotImplementedError

    def evaluate(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The same on held-out data, without gradients. Override it to report more there."""
        return self.loss(outputs, batch)

    @staticmethod
    def summarize(sums: Mapping[str, float], count: float) -> dict[str, float]:
        """Turns sums over many batches and all ranks into the figures to log."""
        return {name: total / max(count, 1) for name, total in sums.items()}
