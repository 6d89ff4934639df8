"""Before and after: how the base model and the tuned one score on the same dev rows."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from llm.data import Examples
from llm.evaluation.heldout_loss import score_batches
from llm.evaluation.inference_runner import EvaluationInterruptedError
from llm.inference.engine import NotFiniteError
from llm.reporting.predictions import Prediction, count_changes
from llm.stored import digest

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer

logger = logging.getLogger(__name__)

_MAX_ROWS = 500
# What a prediction says about its row, which a checkpoint need not hold.
_ROW_KEYS = ("task", "number", "id", "source", "line", "prompt", "reference")


class BaseComparison:
    """Scores the model before the first step, and again at the end. Every rank calls its methods.

    It calls no callback and logs nothing, so training goes exactly as it would without it.
    """

    def __init__(self, trainer: "SFTTrainer") -> None:
        self.trainer = trainer
        # The base model's scores and answers. Checkpoints hold it, so resuming does not repeat it.
        self.base: dict[str, Any] | None = None
        # For `run.json`, once the tuned model has been scored too.
        self.summary: dict[str, Any] | None = None
        self.base_predictions: list[Prediction] = []

    @property
    def is_wanted(self) -> bool:
        trainer, settings = self.trainer, self.trainer.settings
        has_dev = isinstance(trainer.eval_dataset, Examples) and trainer.command == "finetune"
        is_timed = settings.benchmark or settings.autotuner_benchmark
        has_scores = settings.stage in ("sft", "distill", "grpo")
        return has_dev and settings.eval_base_model and has_scores and not is_timed

    def score_base(self) -> None:
        if not self.is_wanted or self.base:
            return
        rows = sample_rows(self.trainer.eval_dataset, _MAX_ROWS)
        with self._without_new_prefix():
            scores, predictions = self._score(rows)
        if scores:
            answers = [
                {k: v for k, v in each.items() if k not in _ROW_KEYS} for each in predictions
            ]
            self.base = {"protocol": self._protocol(rows), "scores": scores, "answers": answers}
            shown = "  ".join(f"{name} {value:.4f}" for name, value in scores.items())
            logger.info(f"Before tuning, on {rows.account.kept:,} dev rows: {shown}")

    def score_tuned(self) -> None:
        """Fills `summary`, and adds the `base_` and `tuned_` scores to the trainer's results."""
        trainer = self.trainer
        if not self.is_wanted or not self.base:
            return
        rows = sample_rows(trainer.eval_dataset, _MAX_ROWS)
        if self.base["protocol"] != self._protocol(rows):
            trainer.note(
                "The dev rows or their scoring changed when the run resumed, so the result is not "
                "compared with the base model."
            )
            return
        scores, predictions = self._score(rows)
        if not scores:
            return
        self.summary = {"rows": rows.account.kept, "base": self.base["scores"], "tuned": scores}
        if trainer.settings.metrics and len(predictions) == len(self.base["answers"]):
            self.base_predictions = [
                {key: tuned[key] for key in _ROW_KEYS} | answer
                for tuned, answer in zip(predictions, self.base["answers"], strict=True)
            ]
            pairs = list(zip(self.base_predictions, predictions, strict=True))
            self.summary["changes"] = count_changes(pairs)
        for model in ("base", "tuned"):
            trainer.results |= {f"{model}_{k}": v for k, v in self.summary[model].items()}

    def _score(self, rows: Examples) -> tuple[dict[str, float], list[Prediction]]:
        """Returns no scores if a signal interrupts it."""
        evaluator = self.trainer.generation_evaluator
        try:
            scores = self._objective_scores(rows)
            with suppress(NotFiniteError):  # the loss shows that too
                if evaluator.generates_for(rows):
                    result = evaluator.score_replies(rows)
                    return scores | result.summary["scores"], result.predictions
        except EvaluationInterruptedError:
            return {}, []
        return scores, []

    def _objective_scores(self, rows: Examples) -> dict[str, float]:
        trainer = self.trainer
        if trainer.settings.stage == "grpo":
            scores = trainer.post_training.reward_scores(rows)
            return {name: scores[name] for name in ("loss", "reward") if name in scores}
        steps = trainer.post_training.held_out_batches(trainer.get_eval_dataloader(rows))
        batches = (batch for step in steps for batch in step)
        sums, sizes = score_batches(trainer.parallel, batches, lambda: trainer.stop.signal)
        if sizes["examples"] < len(rows):
            raise EvaluationInterruptedError
        return trainer.criterion.objective.summarize(sums, sizes["terms"])

    def _protocol(self, rows: Examples) -> str:
        evaluator = self.trainer.generation_evaluator
        generation = [self.trainer.settings.metrics, evaluator.sampling.to_dict()]
        return digest(repr([rows.fingerprint(), evaluator.generates_for(rows) and generation]))

    @contextmanager
    def _without_new_prefix(self) -> Iterator[None]:
        """Other tuners start as the base model, but a new prefix changes its outputs at once."""
        runner, args = self.trainer.runner, self.trainer.origin.args
        if not (length := runner.prefix) or (args and args.prefix_path):
            yield
            return
        runner.prefix = 0
        try:
            with runner.model.disable_adapter():
                yield
        finally:
            runner.prefix = length


def sample_rows(examples: Examples, count: int) -> Examples:
    """At most `count` rows. A hash of their text picks them, so every run gets the same ones."""
    firsts = [part.first_of_each_row() for part in examples.parts]
    keys = np.concatenate([rows["key"] for rows in firsts])
    if len(keys) <= count:
        return examples
    is_chosen = np.argsort(np.argsort(keys, kind="stable")) < count
    by_part = np.split(is_chosen, np.cumsum([len(rows) for rows in firsts])[:-1])
    parts = []
    for part, rows, chosen in zip(examples.parts, firsts, by_part, strict=True):
        index = part.block.index[np.isin(part.block.index["row"], rows["row"][chosen])]
        if len(index):
            parts.append(part.with_index(index, part.block.account.copy()))
    return Examples(examples.args, parts, examples.day)
