"""Loss, perplexity and token accuracy on held-out examples, without keeping any logits."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from llm.data.batching.batches import Batch
from llm.parallel.data_parallel import DataParallel


class LossTotals(NamedTuple):
    loss: float
    hits: float
    targets: float
    tokens: float
    examples: float
    seconds: float

    def quality(self) -> dict[str, float]:
        """Every supervised token weighs the same, wherever it lies."""
        loss = self.loss / max(self.targets, 1)
        accuracy = self.hits / max(self.targets, 1)
        return {"loss": loss, "ppl": perplexity_of(loss), "accuracy": accuracy}


def perplexity_of(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def score_batches(
    share: DataParallel, batches: Iterable[Batch], is_stopped: Callable[[], Any] = bool
) -> LossTotals:
    """Scores each rank's batches, and sums over the ranks."""
    model = share.runner.model
    start, was_training, totals = time.perf_counter(), model.training, [0.0] * 5
    model.eval()
    try:
        for batch, found in share.scores(batches, is_stopped):
            counts = (*found, len(batch.targets), batch.tokens, batch.examples)
            totals = [total + count for total, count in zip(totals, counts, strict=True)]
    finally:
        model.train(was_training)
    return LossTotals._make([*share.ranks.total(totals), time.perf_counter() - start])


def loss_metrics(by_data_set: dict[str, LossTotals]) -> dict[str, float]:
    """The scores of all data sets together and, if there are several, of each."""
    whole = LossTotals._make(map(sum, zip(*by_data_set.values(), strict=True)))
    scores = whole.quality() | {
        "samples": int(whole.examples),
        "runtime": whole.seconds,
        "tokens_per_second": whole.tokens / whole.seconds,
    }
    for name, totals in by_data_set.items() if len(by_data_set) > 1 else ():
        scores |= {f"{name}_{key}": value for key, value in totals.quality().items()}
    return scores
