"""The training loop.

It replaces transformers' loop, because the optimizer step is the unit here: the loss is divided by
the whole step's count of tokens, and the step's number alone says where a resumed run continues.
"""

import logging
import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from peft import PeftModel
from torch import Tensor
from transformers import TrainerControl, TrainerState, set_seed

from llm.checkpoint.checkpoints import Checkpoint, rotate_checkpoints
from llm.data.batching.batches import Batch, Step
from llm.data.batching.steps import StepSource, StreamSteps
from llm.display import print_sanitized
from llm.errors import DivergedError, InputError, StoppedError, first_line
from llm.evaluation.inference_runner import EvaluationInterruptedError
from llm.modeling.devices import drop_failed_backward, is_out_of_memory, peak_memory
from llm.modeling.structure import all_modules, all_weights
from llm.parallel.workers import AllRanks
from llm.training.checkpointing.saving import (
    check_finite,
    read_model,
)
from llm.training.checkpointing.state import TrainState
from llm.training.final_rounding import FinalRounding
from llm.training.hooks import for_override
from llm.training.memory.token_budget import may_retry
from llm.training.optim.update_hooks import update_hooks_for
from llm.training.optim.updater import DIVERGED_ADVICE
from llm.training.records.meter import Meter, Tally
from llm.training.records.run_record import write_records
from llm.training.records.tuning_method import count_trained

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer

logger = logging.getLogger(__name__)


class TrainingLoop:
    """One call of `train`, from its first step or a checkpoint to its last."""

    def __init__(self, trainer: "SFTTrainer", steps: StepSource, start: Checkpoint | None) -> None:
        self.trainer, self.steps, self.args = trainer, steps, trainer.args
        self.state, self.parallel = self._fresh_state(), trainer.parallel
        self.learning_rate = math.nan
        # The size in tokens of the smallest micro-batch that ran out of memory.
        self.too_large = math.inf
        trainer.state, trainer.control, trainer.meter = self.state, TrainerControl(), Meter()
        self.hooks = update_hooks_for(trainer.model, trainer.origin.args, self.state.max_steps)
        trainer.create_optimizer_and_scheduler(self.state.max_steps)
        handler = trainer.callback_handler
        handler.optimizer, handler.lr_scheduler = trainer.optimizer, trainer.lr_scheduler
        handler.train_dataloader = steps
        self.train_state = TrainState(
            parallel=self.parallel,
            tokenizer=trainer.processing_class,
            optimizer=trainer.optimizer,
            scheduler=trainer.lr_scheduler,
            updater=trainer.updater,
            hooks=self.hooks,
            steps=steps,
            progress=self.state,
            meter=trainer.meter,
            callbacks=handler.callbacks,
        )
        self.parallel.broadcast_weights()
        self.rounding, settings = None, trainer.settings
        is_timed = settings.benchmark or settings.autotuner_benchmark
        if not (isinstance(trainer.model, PeftModel) or is_timed):
            train, is_auto = trainer.train_dataset, settings.save_dtype == "auto"
            self.rounding = FinalRounding(
                self.parallel, train, trainer.save_dtype, is_auto, trainer.reference
            )
        # Before any checkpoint is loaded, so that a resumed run has the same reference.
        trainer.reference.add_run(steps, start.step if start else 0, self.state.max_steps)
        set_seed((self.args.seed + trainer.ranks.rng_rank) % 2**32)
        if start:
            if start.step > self.state.max_steps:
                raise InputError(
                    f"{start.path} is past this run's last step, {self.state.max_steps}. "
                    "Raise max_steps or num_train_epochs."
                )
            self.train_state.restore(start, trainer.note)
            if trainer.ranks.rank == 0:  # printed, so that it shows without logging set up
                print_sanitized(f"Resuming from {start.path}, at step {start.step}.")
        self.earlier_logs = len(self.state.log_history)
        self.resumed = start.manifest["progress"] if start else {}
        trainer.base_comparison.base = self.resumed.get("base_model")
        budget = self.resumed.get("micro_batch_tokens", 0) if start else None
        steps.set_token_budget(trainer.choose_token_budget(steps, budget))

    def run(self, explicit_resume: bool) -> None:
        trainer, state = self.trainer, self.state
        if not state.global_step:
            trainer.base_comparison.score_base()
        self._begin()
        try:
            if self.resumed.get("stopped_early") and not explicit_resume:
                trainer.control.should_training_stop = True
            if trainer.settings.eval_on_start and self.args.do_eval and not state.global_step:
                trainer.evaluate()
            trainer.control.should_evaluate = self.resumed.get("owes_evaluation", False)
            self._between_steps()
            first = state.global_step
            while state.global_step < state.max_steps and not trainer.control.should_training_stop:
                if state.global_step == first or state.global_step % len(self.steps) == 0:
                    self._call("on_epoch_begin")
                self._step()
                if state.global_step % len(self.steps) == 0 or trainer.control.should_training_stop:
                    self._call("on_epoch_end")
                self._between_steps()
            self._finish()
        finally:
            self._call("on_train_end")

    def _fresh_state(self) -> Any:
        args, first = self.args, self.trainer.ranks.rank == 0
        state = TrainerState(is_local_process_zero=first, is_world_process_zero=first)
        state.max_steps = self.trainer.settings.total_steps(len(self.steps))
        state.num_train_epochs = math.ceil(state.max_steps / len(self.steps))
        state.train_batch_size = args.per_device_train_batch_size
        state.compute_steps(args, state.max_steps)
        return state

    def _call(self, event: str) -> None:
        trainer = self.trainer
        notify = getattr(trainer.callback_handler, event)
        trainer.control = notify(self.args, self.state, trainer.control)

    def _begin(self) -> None:
        trained = count_trained(self.trainer.full_model)
        ranks = self.trainer.ranks
        where = ranks.parallel_dims.describe() if ranks.size > 1 else self.args.device
        logger.info(
            f"Training {trained:,} parameters for {self.state.max_steps:,} steps of "
            f"{self.steps.describe()}, on {where}."
        )
        if budget := self.trainer.token_budget:
            logger.info(f"A step's micro-batches are joined, up to {budget:,} tokens each.")
        try:
            self._call("on_train_begin")
        except Exception as error:
            if not type(error).__module__.startswith("wandb"):
                raise
            raise InputError(
                f"report_to: W&B cannot start: {first_line(error)}. Run `wandb login`, or set "
                "WANDB_MODE=offline."
            ) from None
        self.clock = time.perf_counter()

    def _step(self) -> None:
        trainer, state, updater = self.trainer, self.state, self.trainer.updater
        began = time.perf_counter()
        step = self._fetch()
        self._call("on_step_begin")
        step.batches, criterion = (
            self.parallel.pad_micro_batches(step.batches),
            self.parallel.criterion,
        )
        criterion.objective.prepare(step.examples, AllRanks(self.parallel))
        counts = [sum(map(criterion.objective.count, step.batches)), *step.counts()]
        count, samples, tokens, computed = map(int, trainer.ranks.total(counts))

        if not all(module.training for module in all_modules(trainer.model)):
            trainer.model.train()
        while True:  # under fp16, a step that overflows is run again at a lower loss scale
            total = self._gradient(step, count)
            self.parallel.all_reduce_gradients()
            self.hooks.before_update(updater.scale)
            loss, metrics, applied = updater.clip(trainer.optimizer, total, criterion.metrics)
            if applied or not updater.lower_scale(state.global_step + 1, loss):
                break

        if applied:
            self._call("on_pre_optimizer_step")
            updater.step(trainer.optimizer, state.global_step + 1)
            self.hooks.after_update(state.global_step + 1)
            self._call("on_optimizer_step")
        self._clear_gradients()
        self.learning_rate = float(trainer.optimizer.param_groups[0]["lr"])
        # A skipped step moves the schedule too, so that the rate follows from the step's number.
        with warnings.catch_warnings(action="ignore"):
            trainer.lr_scheduler.step()
        state.global_step += 1
        state.epoch = state.global_step / len(self.steps)
        state.num_input_tokens_seen += tokens
        tally = Tally(
            steps=1,
            skipped_steps=int(not applied),
            loss=loss if applied else 0.0,
            samples=samples,
            tokens=tokens,
            computed_tokens=computed,
            seconds=time.perf_counter() - began,
        )
        memory = trainer.ranks.largest(peak_memory(self.args.device))
        totals = trainer.ranks.total_by_name(metrics if applied else {})
        totals.add(criterion.objective.step_metrics if applied else {})
        trainer.meter.add(tally, memory, totals, count if applied else 0)
        updater.finish(state.global_step, applied)
        self._call("on_step_end")
        if trainer.control.should_epoch_stop:
            raise InputError("A callback set should_epoch_stop, but epochs cannot end early here.")

    def _gradient(self, step: Step, count: int) -> Tensor:
        """Computes the step's gradient, and returns this rank's part of its loss.

        A single process that runs out of memory tries again with smaller micro-batches.
        """
        trainer = self.trainer
        while True:
            while step.split_smaller and step.largest >= self.too_large:
                step = step.split_smaller()
            self._clear_gradients()
            self.parallel.criterion.metrics.clear()
            try:
                return self._accumulate(step, count)
            except (RuntimeError, MemoryError) as error:
                if not (
                    may_retry(trainer.settings) and step.split_smaller and is_out_of_memory(error)
                ):
                    raise
            drop_failed_backward()
            self.too_large = step.largest
            trainer.note("The device ran out of memory, so large micro-batches are split further.")

    def _clear_gradients(self) -> None:
        for weight in all_weights(self.trainer.model):
            weight.grad = None

    def _accumulate(self, step: Step, count: int) -> Tensor:
        trainer, updater = self.trainer, self.trainer.updater

        def run(batch: Batch) -> Tensor:
            inputs = for_override(batch) if trainer.overridden_method() else batch
            # A user's training_step may look at the gradients, so they must stay in place.
            is_last = batch is step.batches[-1] and step.shared_prefix is None
            if is_last and not trainer.overrides("training_step"):
                self.parallel.overlap_next_backward()
            loss = trainer.training_step(trainer.model, inputs, num_items_in_batch=count)
            if batch is not step.batches[-1]:
                self._call("on_substep_end")
            return loss

        with (
            updater.taking_gradients(trainer.optimizer, step),
            trainer.runner.computing_shared_prefix(step),
        ):
            total = self.parallel.accumulate(step.batches, run, count, updater.scale)
            if step.shared_prefix is not None:  # its backward pass follows, as this block ends
                self.parallel.overlap_next_backward()
        return total

    def _fetch(self) -> Step:
        try:
            with self._saving_on_bad_input():
                return self.steps.step(self.state.global_step)
        except EvaluationInterruptedError:  # a signal came while replies were sampled
            self._between_steps()
            raise

    @contextmanager
    def _saving_on_bad_input(self) -> Iterator[None]:
        """If a stream meets a bad row, or a reward fails, the run so far is saved first."""
        try:
            yield
        except InputError as error:
            if not self.state.global_step or self.trainer.settings.autotuner_benchmark:
                raise
            *first, last = error.faults
            raise InputError(
                *first, f"{last}\nSaved {self._save()}. Fix that, then {self._how_to_resume()}"
            ) from error.__cause__

    def _save(self) -> Path:
        """Writes a checkpoint, and removes the ones that `save_total_limit` has no room for."""
        trainer, state, control = self.trainer, self.state, self.trainer.control
        check_finite(self.parallel, trainer.train_dataset, state.global_step)
        path = trainer.output.path / f"checkpoint-{state.global_step}"
        loop_state = {
            "micro_batch_tokens": trainer.token_budget,
            "tree_room": self.steps.tree_room,
            "owes_evaluation": control.should_evaluate,
            "stopped_early": control.should_training_stop and state.global_step < state.max_steps,
            "base_model": trainer.base_comparison.base,
        }
        self.train_state.save(path, loop_state, identity=trainer.identity, branch=trainer.branch)
        limit, best = trainer.settings.save_total_limit, state.best_global_step
        trainer.ranks.on_rank_zero(lambda: rotate_checkpoints(path.parent, limit, best))
        return path

    def _how_to_resume(self) -> str:
        if self.trainer.settings.overwrite_output_dir:
            return "run the same command without overwrite_output_dir to resume."
        return "run the same command to resume."

    def _between_steps(self) -> None:
        """Logs, evaluates and saves, as the callbacks ask. Stops here if a signal came."""
        trainer = self.trainer
        if trainer.control.should_log and trainer.meter.since_log.steps:
            rates = {
                "grad_norm": trainer.updater.gradient_norm,
                "learning_rate": self.learning_rate,
            }
            trainer.log(trainer.meter.take_log(self.parallel.criterion) | rates | self.hooks.log())
        # An evaluation that a signal cuts short gives no scores, and runs again on resuming.
        if trainer.control.should_evaluate:
            with self._saving_on_bad_input():
                scores = trainer.evaluate()
            if scores:
                self._track_best(scores)
        now = time.perf_counter()
        trainer.meter.runtime += now - self.clock
        self.clock = now

        signal = trainer.stop_signal()
        if signal and trainer.settings.autotuner_benchmark:
            raise StoppedError("Stopped by a signal.", signal)
        if signal or (trainer.control.should_save and not trainer.updater.bad_steps):
            path = self._save()
            self._call("on_save")
            write_records(trainer, "running")
        if signal:
            raise StoppedError(
                f"Stopped by a signal, and saved {path}; {self._how_to_resume()}", signal
            )

    def _track_best(self, scores: dict[str, float]) -> None:
        trainer, state = self.trainer, self.state
        if (score := scores.get(f"eval_{self.args.metric_for_best_model}")) is None:
            raise InputError(
                f"metric_for_best_model = {self.args.metric_for_best_model!r} is not among the "
                f"scores: {', '.join(scores)}. ROUGE and BLEU need eval_with_do_generation."
            )
        sign = 1 if self.args.greater_is_better else -1
        is_best = state.best_metric is None or sign * score > sign * state.best_metric
        is_finite = math.isfinite(scores["eval_loss"]) and not math.isnan(score)
        if is_best and is_finite and not trainer.updater.bad_steps:
            state.best_metric = score
            ranked = trainer.settings.metric_for_best_model and self.args.save_strategy != "no"
            if self.args.load_best_model_at_end or ranked:
                state.best_global_step = state.global_step
                trainer.control.should_save = True

    def _finish(self) -> None:
        trainer, state, run = self.trainer, self.state, self.trainer.meter.run
        if run.skipped_steps == run.steps:
            raise DivergedError(f"No step had a finite loss and gradient. {DIVERGED_ADVICE}")
        if run.skipped_steps:
            trainer.note(f"{run.skipped_steps} of {run.steps} steps were skipped as not finite.")
        if isinstance(self.steps, StreamSteps):
            self.steps.dataset.report()
        final = state.global_step
        if trainer.settings.early_stopping_patience and final < state.max_steps:
            logger.info(
                f"Stopped early, at step {final} of {state.max_steps}: "
                f"{self.args.metric_for_best_model} is no longer improving."
            )
        if self.args.load_best_model_at_end and state.best_model_checkpoint:
            final = state.best_global_step
            read_model(self.parallel, Path(state.best_model_checkpoint))
            logger.info(f"The result is the best checkpoint, that of step {final}.")
        check_finite(self.parallel, trainer.train_dataset, state.global_step)
        if rounding := self.rounding:
            rounding.apply()
            trainer.save_dtype = rounding.dtype
            if rounding.fallback:
                trainer.note(rounding.fallback)
        results = trainer.meter.results()
        trainer.log(dict(results))
        # Reuse the scores of the final weights, if an evaluation has given them. Scores from before
        # a resume count only under load_best_model_at_end, which checks that dev data is unchanged.
        history = state.log_history[0 if self.args.load_best_model_at_end else self.earlier_logs :]
        logs = [log for log in history if log["step"] == final and "eval_loss" in log]
        if final != state.global_step and trainer.eval_dataset.args.save_generation_output:
            logs = []  # the saved texts are those of later weights, so all must be scored again
        if trainer.settings.metrics and "dev" not in trainer.generation_evaluator.task_results():
            logs = []  # the predictions of the final weights are needed too
        if rounding and rounding.changes_weights:
            logs = []
        scores = {
            key: value for log in logs for key, value in log.items() if key.startswith("eval_")
        }
        trainer.results = results | {"epoch": state.epoch} | scores
