"""Lets an objective work across all ranks, whatever the parallel layout."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llm.arguments import DataArgument
from llm.data.batching.batches import Batch
from llm.data.examples import Example
from llm.parallel.data_parallel import DataParallel

# Without gradients only one layer's activations are alive, so this takes little memory.
_TOKENS_AT_ONCE = 4096


class AllRanks:
    """Implements `llm.objectives.Workers`. Every rank calls each method."""

    def __init__(self, parallel: DataParallel) -> None:
        self.parallel, self.ranks = parallel, parallel.ranks
        self.total = self.ranks.total

    def gather(self, value: Any) -> list[Any]:
        return self.ranks.of_data_ranks(self.ranks.gather_json(value))

    def score(
        self,
        examples: Sequence[Example],
        is_stopped: Callable[[], Any] = bool,
        on_scored: Callable[[int], Any] = bool,
    ) -> dict[str, Any]:
        criterion, found = self.parallel.criterion, dict[str, Any]()
        for batch, scores in self.parallel.map_batches(
            criterion.score, self._batches(examples), is_stopped
        ):
            found |= dict(zip((each.digest for each in batch.members), scores or (), strict=False))
            on_scored(len(batch.members))
        return {digest: score for part in self.gather(found) for digest, score in part.items()}

    def _batches(self, examples: Sequence[Example]) -> Iterator[Batch]:
        """Sorted, the examples with one prompt land in one batch, which computes it once."""
        criterion = self.parallel.criterion
        collate = criterion.collator(DataArgument(), training=False)
        # Padding, and a pipeline's buffers, take memory in proportion to the batch.
        is_free = collate.flat and self.ranks.parallel_dims.pipeline == 1
        batch_size = (
            len(examples) if is_free else criterion.objective.args.per_device_train_batch_size
        )
        distinct = {each.digest: each for each in examples}.values()
        group: list[Example] = []
        for example in sorted(distinct, key=lambda each: each.tokens.tobytes()):
            if group and (
                len(group) == batch_size or sum(map(len, [*group, example])) > _TOKENS_AT_ONCE
            ):
                yield from collate([[group]]).batches
                group = []
            group.append(example)
        if group:
            yield from collate([[group]]).batches
