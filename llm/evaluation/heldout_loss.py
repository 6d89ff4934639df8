"""The objective's loss and metrics on held-out examples."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from llm.arguments import DataArgument
from llm.data.batching.batches import Batch
from llm.data.examples import Example
from llm.objectives.metrics import Metrics
from llm.parallel.data_parallel import DataParallel
from llm.parallel.workers import AllRanks


class LossTotals(NamedTuple):
    """Sums over all batches and ranks."""

    # The loss and the objective's metrics, by name.
    sums: Metrics
    # `terms` (the objective's count, which the sums are divided by), `tokens` and `examples`.
    sizes: Metrics


def score_batches(
    parallel: DataParallel,
    batches: Iterable[Batch],
    is_stopped: Callable[[], Any] = bool,
    evaluate: Callable[[Batch], dict[str, float]] | None = None,
) -> LossTotals:
    """Evaluates this rank's batches. Every rank must call it, and gets the same totals."""
    criterion, sums, sizes = parallel.criterion, Metrics(), Metrics()
    for batch, found in parallel.map_batches(evaluate or criterion.evaluate, batches, is_stopped):
        sums.add(found or {})
        terms = criterion.objective.count(batch)
        sizes.add({"terms": terms, "tokens": batch.tokens, "examples": batch.examples})
    return LossTotals(parallel.ranks.total_by_name(sums), parallel.ranks.total_by_name(sizes))


def mean_loss(parallel: DataParallel, examples: Sequence[Example]) -> float:
    """The loss of a few examples, run one at a time. Every rank passes the same ones."""
    parallel.criterion.objective.prepare(examples, AllRanks(parallel))
    collate = parallel.criterion.collator(DataArgument(), training=False)
    sums, sizes = score_batches(
        parallel, (b for each in examples for b in collate([[[each]]]).batches)
    )
    return sums["loss"] / max(sizes["terms"], 1)


def loss_metrics(
    parallel: DataParallel,
    by_data_set: Mapping[str, Iterable[Batch]],
    is_stopped: Callable[[], Any],
    evaluate: Callable[[Batch], dict[str, float]] | None = None,
) -> dict[str, float]:
    """The scores of all data sets together and, if there are several, of each."""
    criterion, start = parallel.criterion, time.perf_counter()
    whole, of_each = LossTotals(Metrics(), Metrics()), dict[str, float]()
    for name, batches in by_data_set.items():
        sums, sizes = score_batches(parallel, batches, is_stopped, evaluate)
        whole.sums.add(sums)
        whole.sizes.add(sizes)
        of_each |= {
            f"{name}_{key}": value
            for key, value in criterion.summarize(sums, sizes["terms"]).items()
        }
    seconds = time.perf_counter() - start
    return {
        **criterion.summarize(whole.sums, whole.sizes["terms"]),
        "samples": whole.sizes["examples"],
        "runtime": seconds,
        "tokens_per_second": whole.sizes["tokens"] / seconds,
        **(of_each if len(by_data_set) > 1 else {}),
    }
