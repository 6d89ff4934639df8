"""Loss, perplexity and token accuracy on held-out examples, without keeping any logits."""

import math
import time
from collections.abc import Iterable

from llm.data.batches import Batch
from llm.modeling.runner import Runner
from llm.parallel.ranks import Ranks


def score_batches(runner: Runner, batches: Iterable[Batch], ranks: Ranks) -> dict[str, float]:
    """Scores each rank's batches. Every supervised token weighs the same, wherever it lies."""
    start, was_training = time.perf_counter(), runner.model.training
    totals = [0.0] * 5
    runner.model.eval()
    try:
        for batch in batches:
            with runner.active():
                loss, hits = runner.score(batch.to(runner.device)).tolist()
            counts = (loss, hits, len(batch.targets), batch.tokens, batch.examples)
            totals = [total + count for total, count in zip(totals, counts, strict=True)]
    finally:
        runner.model.train(was_training)
    loss, hits, targets, tokens, examples = ranks.total(totals)
    loss, seconds = loss / max(targets, 1), time.perf_counter() - start
    return {
        "loss": loss,
        "ppl": math.inf if loss > 700 else math.exp(loss),
        "accuracy": hits / max(targets, 1),
        "samples": int(examples),
        "runtime": seconds,
        "tokens_per_second": tokens / seconds,
    }
