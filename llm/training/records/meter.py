"""Counts what a run has done. The counts are saved with each checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from llm.objectives.criterion import Criterion
from llm.objectives.metrics import Metrics


@dataclass
class Tally:
    steps: int = 0
    skipped_steps: int = 0
    loss: float = 0.0  # summed over the steps that were not skipped
    samples: int = 0
    tokens: int = 0
    computed_tokens: int = 0  # fewer than `tokens` with shared prefixes, more with padding
    seconds: float = 0.0

    def add(self, other: Self) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    @property
    def mean_loss(self) -> float:
        taken = self.steps - self.skipped_steps
        return self.loss / taken if taken else float("nan")

    def per_second(self, count: int) -> float:
        return count / self.seconds if self.seconds else 0.0


@dataclass
class Meter:
    run: Tally = field(default_factory=Tally)
    since_log: Tally = field(default_factory=Tally)
    runtime: float = 0.0  # the whole loop, with its evaluations and saves
    peak_memory: int = 0
    # The sums of the objective's metrics since the last log, and the count that they are over.
    metrics: dict[str, float] = field(default_factory=dict)
    metrics_count: int = 0

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved, run=Tally(**saved["run"]), since_log=Tally(**saved["since_log"]))

    def add(self, step: Tally, memory: int, metrics: Mapping[str, float], count: int) -> None:
        """`metrics` are the objective's sums over `count` terms."""
        self.run.add(step)
        self.since_log.add(step)
        self.peak_memory = max(self.peak_memory, memory)
        self.metrics = dict(Metrics.combining([self.metrics, metrics]))
        self.metrics_count += count

    def take_log(self, criterion: Criterion) -> dict[str, float]:
        """The figures of the steps since the last call."""
        window, metrics = self.since_log, criterion.summarize(self.metrics, self.metrics_count)
        self.since_log, self.metrics, self.metrics_count = Tally(), {}, 0
        return {
            "loss": window.mean_loss,
            **metrics,
            "tokens": self.run.tokens,
            "tokens_per_second": window.per_second(window.tokens),
            "peak_memory_gib": self.peak_memory / 2**30,
        }

    def results(self) -> dict[str, float]:
        run = self.run
        return {
            "train_loss": run.mean_loss,
            "train_runtime": self.runtime,
            "train_steps": run.steps,
            "train_skipped_steps": run.skipped_steps,
            "train_samples": run.samples,
            "train_tokens": run.tokens,
            "train_computed_tokens": run.computed_tokens,
            "train_samples_per_second": run.per_second(run.samples),
            "train_tokens_per_second": run.per_second(run.tokens),
            "peak_memory_gib": self.peak_memory / 2**30,
        }
