"""A rank's share of the work, under data parallelism: the whole model, and some examples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from llm.data.batching.batches import Batch
from llm.modeling.fingerprint import fingerprint
from llm.modeling.runner import Runner
from llm.modeling.structure import all_weights
from llm.parallel.ranks import Ranks, all_reduce_sum
from llm.parallel.weight_shard import WeightShard


class DataParallel:
    """`ModelParallel` is the same for a model that no rank has whole."""

    def __init__(self, runner: Runner, ranks: Ranks) -> None:
        self.runner, self.ranks = runner, ranks
        # The model with all of its shapes. Only here does it have its weights too.
        self.full_model: Any = runner.model

    @property
    def weight_shards(self) -> list[WeightShard]:
        weights = self.runner.model.named_parameters()
        return [WeightShard.whole(name, weight, self.ranks.rank == 0) for name, weight in weights]

    @property
    def trained(self) -> list[Tensor]:
        return [weight for weight in all_weights(self.runner.model) if weight.requires_grad]

    def fingerprint(self, weights: Iterable[Tensor]) -> str:
        """Of these weights of `whole`, before training."""
        return fingerprint(weights)

    def broadcast_weights(self) -> None:
        self.ranks.broadcast_from_rank_zero(self.trained, self.runner.device)

    def pad_micro_batches(self, batches: list[Batch]) -> list[Batch]:
        """The batches, with any filler that ranks need to keep in step."""
        return batches

    def accumulate(
        self, batches: Sequence[Batch], run: Callable[[Batch], Tensor], targets: int, scale: float
    ) -> Tensor:
        """Takes each batch's gradient by `run`, and returns the loss: its sum over `targets`."""
        return sum(map(run, batches), torch.zeros((), device=self.runner.device))

    def all_reduce_gradients(self) -> None:
        if self.ranks.size > 1:
            weights = self.trained
            # A rank may have had no example in this step, or none that reached some weight.
            reached = self.ranks.total([weight.grad is not None for weight in weights])
            kept = [weight for weight, count in zip(weights, reached, strict=True) if count]
            all_reduce_sum(None, gradients_of(kept), self.runner.device)

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        """Of the whole model's gradient, of which these are our part."""
        return torch.nn.utils.get_total_norm(gradients)

    def scores(
        self, batches: Iterable[Batch], is_stopped: Callable[[], Any]
    ) -> Iterator[tuple[Batch, list[float]]]:
        """Each batch with its loss and its hits."""
        for batch in batches:
            if is_stopped():
                return
            with self.runner.active():
                found = self.runner.score(batch.to(self.runner.device))
            yield batch, found.tolist()


def gradients_of(weights: Sequence[Tensor]) -> list[Tensor]:
    """Zeros, where a weight has none."""
    for weight in weights:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
    return [weight.grad for weight in weights if weight.grad is not None]
