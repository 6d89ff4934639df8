"""Next-token cross-entropy, for supervised fine-tuning and pre-training."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from llm.data.batching.batches import Batch
from llm.objectives import Objective, Outputs


class CrossEntropy(Objective):
    """Every supervised token weighs the same in any example, unless `token_weighting` is set."""

    @property
    def takes_distinct_targets(self) -> bool:
        """A subclass's own methods may expect a row for each of the batch's targets."""
        own = type(self)
        return own.loss is CrossEntropy.loss and own.evaluate is CrossEntropy.evaluate

    def loss(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        if not self.args.token_weighting:
            return outputs.cross_entropy(), {}
        logprobs = outputs.token_logprobs()
        with torch.no_grad():
            if self.args.token_weighting == "dft":
                weights = logprobs.exp()
            else:
                weights = outputs.chunked(_scaled_entropy) ** self.args.eaft_alpha
            if outputs.counts is not None:
                weights = weights * outputs.counts
        return -(weights * logprobs).sum(), {}

    def evaluate(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        loss, hits = outputs.cross_entropy_and_hits()
        return loss, {"accuracy": hits}

    @staticmethod
    def summarize(sums: Mapping[str, float], count: float) -> dict[str, float]:
        means = Objective.summarize(sums, count)
        if "loss" not in means:  # the metrics of training steps
            return means
        # Where the user's own loss has replaced it, the cross-entropy comes as a metric.
        perplexity = perplexity_of(means.get("cross_entropy", means["loss"]))
        return {"loss": means["loss"], "ppl": perplexity} | means


def _scaled_entropy(logits: Tensor) -> Tensor:
    """EAFT's measure of uncertainty: the entropy of the 20 likeliest tokens, from 0 to about 1."""
    top = logits.topk(min(20, logits.shape[-1])).values
    return torch.special.entr(top.softmax(-1)).sum(-1) / 3


def perplexity_of(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
