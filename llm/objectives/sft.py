"""Next-token cross-entropy, for supervised fine-tuning and pre-training."""

import math
from collections.abc import Mapping

from torch import Tensor

from llm.data.batching.batches import Batch
from llm.objectives import Objective, Outputs


class CrossEntropy(Objective):
    """Every supervised token weighs the same, whichever example it is in."""

    def loss(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        return outputs.cross_entropy(), {}

    def evaluate(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        loss, hits = outputs.cross_entropy_and_hits()
        return loss, {"accuracy": hits}

    @staticmethod
    def summarize(sums: Mapping[str, float], count: float) -> dict[str, float]:
        means = Objective.summarize(sums, count)
        if "loss" not in means:  # the metrics of training steps
            return means
        return {"loss": means["loss"], "ppl": perplexity_of(means["loss"])} | means


def perplexity_of(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
