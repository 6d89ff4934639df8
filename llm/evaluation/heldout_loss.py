"""The objective's loss and metrics on held-out examples."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from llm.arguments import DataArgument
from llm.data.batching.batches import Batch
from llm.data.examples import Example
from llm.objectives import Objective
from llm.parallel.data_parallel import DataParallel


class LossTotals(NamedTuple):
    """Sums over all batches and ranks."""

    # The loss and the objective's metrics, by name.
    sums: Counter[str]
    # The objective's count, which they are divided by.
    terms: float
    tokens: float
    examples: float
    seconds: float


def score_batches(
    parallel: DataParallel, batches: Iterable[Batch], is_stopped: Callable[[], Any] = bool
) -> LossTotals:
    """Evaluates this rank's batches. Every rank must call it, and gets the same totals."""
    criterion, start = parallel.criterion, time.perf_counter()
    sums, sizes = Counter[str](), [0, 0, 0]
    for batch, found in parallel.map_batches(criterion.evaluate, batches, is_stopped):
        sums.update(found)
        counts = (criterion.objective.count(batch), batch.tokens, batch.examples)
        sizes = [size + count for size, count in zip(sizes, counts, strict=True)]
    totals = [parallel.ranks.total_by_name(sums), *parallel.ranks.total(sizes)]
    return LossTotals._make([*totals, time.perf_counter() - start])


def mean_loss(parallel: DataParallel, examples: Iterable[Example]) -> float:
    """The loss of a few examples, run one at a time. Every rank passes the same ones."""
    collate = parallel.runner.collator(DataArgument(), training=False)
    totals = score_batches(parallel, (b for each in examples for b in collate([[[each]]]).batches))
    return totals.sums["loss"] / max(totals.terms, 1)


def loss_metrics(objective: Objective, by_data_set: dict[str, LossTotals]) -> dict[str, float]:
    """The scores of all data sets together and, if there are several, of each."""
    sums = Counter[str]()
    for totals in by_data_set.values():
        sums.update(totals.sums)
    terms, tokens, examples, seconds = map(
        sum, zip(*(t[1:] for t in by_data_set.values()), strict=True)
    )
    scores = objective.summarize(sums, terms)
    scores |= {"samples": int(examples), "runtime": seconds, "tokens_per_second": tokens / seconds}
    if len(by_data_set) > 1:
        for name, totals in by_data_set.items():
            own = objective.summarize(totals.sums, totals.terms)
            scores |= {f"{name}_{key}": value for key, value in own.items()}
    return scores
