"""The base class of all training objectives."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from llm.arguments import TrainingArguments
from llm.data.batching.batches import Batch
from llm.data.examples import Example
from llm.objectives.metrics import is_extreme
from llm.objectives.outputs import Outputs


class Workers(Protocol):
    """All data-parallel ranks of a run. Every rank must make the same calls, in the same order."""

    def total(self, numbers: Sequence[float], /) -> list[float]:
        """Sums each number over the ranks."""

    def gather(self, value: Any, /) -> list[Any]:
        """Every rank's value, which must be plain JSON."""

    def score(self, examples: Sequence[Example], /) -> dict[str, Any]:
        """Runs `Objective.score` without gradients. Returns every rank's results, by digest."""


class Objective:
    """A loss. To add one, subclass this, write `loss`, and add a row to `STAGES`.

    A loss is a sum over the micro-batch, never a mean. The trainer divides it by `count`, added up
    over all micro-batches and ranks of the optimizer step. The gradient is then the same however
    the step is split, so an objective needs no code for accumulation, packing or parallelism.
    """

    # The model's config. It is set before any method is called.
    config: Any
    # Whether the loss compares the model with itself as the run found it.
    uses_reference = False

    def __init__(self, args: TrainingArguments) -> None:
        self.args = args
        # For each of the `reference_examples`, by its digest: `score` before the first update.
        self.reference: dict[str, Any] = {}
        # Sums over the whole step that come from no forward pass, such as its samples' rewards.
        self.step_metrics: Mapping[str, float] = {}

    @property
    def takes_distinct_targets(self) -> bool:
        """Whether `loss` and `evaluate` can get a repeated target once, with `Outputs.counts`."""
        return False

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
        return {name: x if is_extreme(name) else x / max(count, 1) for name, x in sums.items()}

    def is_printed(self, name: str) -> bool:
        """Whether the console shows this figure. The logs have them all."""
        return True

    # The rest serves objectives whose terms are whole replies, or depend on the whole step.

    def sequences(self, example: Example) -> list[Example]:
        """The sequences to run for a preference example. Their targets follow each other."""
        return example.split()

    def prepare(self, examples: Iterable[Example], workers: Workers) -> None:
        """Called with this rank's examples before each step, and before a split is evaluated."""

    def score(self, outputs: Outputs, batch: Batch) -> Tensor:
        """[examples, ...]: what `Workers.score` and the reference keep of a forward pass."""
        raise NotImplementedError

    def reference_examples(self, example: Example) -> list[Example]:
        """What the reference must have scored before this example's loss can be computed."""
        return [example]
