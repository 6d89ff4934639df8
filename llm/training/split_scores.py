"""Scores a dev or test split during a run: its loss, and then whatever needs generation."""

import copy
import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from llm.data import Examples
from llm.data.batching.batches import Batch
from llm.evaluation.heldout_loss import loss_metrics
from llm.evaluation.inference_runner import EvaluationInterruptedError
from llm.evaluation.replies import GENERATED_FILE, generated_lines
from llm.inference.engine import NotFiniteError
from llm.parallel.workers import AllRanks
from llm.training import hooks
from llm.training.records.run_record import write_text

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer


def score_split(trainer: "SFTTrainer", examples: Examples, is_dev: bool) -> dict[str, float]:
    """Returns no scores if a signal interrupts it, since there may be little time to save."""
    try:
        if trainer.settings.stage == "grpo":
            scores = trainer.post_training.reward_scores(examples)
        else:
            scores = _loss_scores(trainer, examples)
    except EvaluationInterruptedError:
        return {}
    if scores["samples"] < len(examples):
        return {}
    try:
        scores |= _generation_scores(trainer, examples, is_dev)
    except EvaluationInterruptedError:
        return {}
    except NotFiniteError:  # as with the loss, one overflow need not end the run
        trainer.note("An evaluation has only its loss, since the model's output was not finite.")
        scores.setdefault(trainer.settings.best_metric, math.nan)
    if isinstance(examples, Examples):  # a corpus has no rows
        scores |= examples.coverage()
    return scores


def _loss_scores(trainer: "SFTTrainer", examples: Examples) -> dict[str, float]:
    handler, parallel = trainer.callback_handler, trainer.parallel
    loaders = {
        name: trainer.get_eval_dataloader(part) for name, part in examples.by_data_set().items()
    }

    def batches(steps: Iterator[list[Batch]]) -> Iterator[Batch]:
        for step in steps:
            yield from step
            handler.on_prediction_step(trainer.args, trainer.state, trainer.control)

    trainer.reference.add(trainer.own_examples(examples))
    trainer.criterion.objective.prepare(trainer.own_examples(examples), AllRanks(parallel))
    # Progress bars read its length, and nothing else.
    handler.eval_dataloader = range(sum(map(len, loaders.values())))
    by_data_set = {
        name: batches(trainer.post_training.held_out_batches(steps))
        for name, steps in loaders.items()
    }
    has_own_loss = trainer.overrides("compute_loss")
    evaluate = functools.partial(_overridden_loss, trainer) if has_own_loss else None
    return loss_metrics(parallel, by_data_set, lambda: trainer.stop.signal, evaluate)


def _overridden_loss(trainer: "SFTTrainer", batch: Batch) -> dict[str, float]:
    """A held-out batch's sums, where the loss is that of the user's `compute_loss`."""
    criterion = trainer.criterion
    sums = criterion.evaluate(batch)
    if trainer.settings.stage == "sft":
        sums.setdefault("cross_entropy", sums["loss"])
    count, training_metrics = criterion.objective.count(batch), copy.copy(criterion.metrics)
    mean = trainer.compute_loss(trainer.model, hooks.for_override(batch), num_items_in_batch=count)
    criterion.metrics = training_metrics
    return sums | {"loss": float(mean) * count}


def _generation_scores(trainer: "SFTTrainer", examples: Examples, is_dev: bool) -> dict[str, float]:
    evaluator = trainer.generation_evaluator
    scores: dict[str, float] = {}
    if evaluator.generates_for(examples):
        result = evaluator.score_replies(examples)
        scores |= result.summary["scores"]
        if examples.args.eval_with_do_generation and examples.args.save_generation_output:
            trainer.check_output()
            write_text(trainer, GENERATED_FILE, generated_lines(result))
    if is_dev and evaluator.benchmarks and trainer.settings.eval_tasks_strategy != "end":
        scores |= evaluator.score_tasks().results
    return scores
