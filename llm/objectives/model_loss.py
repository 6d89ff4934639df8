"""The loss that a customized model computes itself, in place of plain cross-entropy."""

from torch import Tensor

from llm.data.batching.batches import Batch
from llm.errors import InputError
from llm.objectives import Outputs
from llm.objectives.sft import CrossEntropy


class ModelLoss(CrossEntropy):
    """The result of `model(labels=...).loss`, which is a mean over the micro-batch's targets."""

    def loss(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        if not len(batch.targets):  # the mean would be NaN
            return outputs.cross_entropy(), {}
        if (mean := getattr(outputs.model_outputs, "loss", None)) is None:
            raise InputError("The model's forward was given labels, but it returned no loss.")
        return mean * len(batch.targets), {}

    def evaluate(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        cross_entropy, metrics = super().evaluate(outputs, batch)
        return self.loss(outputs, batch)[0], metrics | {"cross_entropy": cross_entropy}
