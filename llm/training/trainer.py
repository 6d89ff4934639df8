"""The public trainer."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel
from torch import Tensor
from transformers.integrations import TensorBoardCallback, WandbCallback
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK
from transformers.trainer_utils import PredictionOutput, TrainOutput

from llm.arguments import GenerateArgument, TrainingArguments
from llm.arguments.base import Arguments
from llm.arguments.data import LAZY_NEEDS_STEPS
from llm.arguments.launch import world_size
from llm.arguments.parallel_dims import GENERATION_NEEDS_WHOLE_MODEL
from llm.arguments.paths import resolve_path
from llm.checkpoint.checkpoints import Checkpoint
from llm.checkpoint.upload import check_upload, upload
from llm.checks import record_fallback
from llm.data import Examples
from llm.data.batching.batches import Batch, Collator
from llm.data.batching.steps import EpochSteps, MicroBatcher, StepSource, StreamSteps
from llm.data.examples import Example
from llm.data.stream import Stream
from llm.errors import Faults, InputError, StoppedError
from llm.evaluation import Report
from llm.evaluation.inference_runner import EvaluationInterruptedError
from llm.modeling.data_checks import check_examples_fit, check_row_kind
from llm.modeling.devices import choose_device
from llm.modeling.hub.hub_kernels import refusing_downloads
from llm.modeling.loading.builder import origin_of
from llm.modeling.precision import choose_precision
from llm.modeling.reward_model import check_reward_model
from llm.modeling.tuners.adapters import check_adapter
from llm.modeling.tuners.qlora import keep_trainable_layout
from llm.outputs import Output
from llm.outputs.inventory import SAVE_MODEL
from llm.parallel.parallelize import parallelize
from llm.parallel.plan import ParallelPlan
from llm.parallel.process_group import join_process_group
from llm.parallel.ranks import Ranks
from llm.reporting import record
from llm.training import hooks
from llm.training.agreement import check_same_inputs
from llm.training.base_comparison import BaseComparison
from llm.training.checkpointing import resuming
from llm.training.checkpointing.identity import Identity
from llm.training.checkpointing.saving import check_finite, write_model
from llm.training.checkpointing.state import STATE_FILE
from llm.training.generation_evaluator import GenerationEvaluator
from llm.training.given_data import to_examples, tokenizer_for
from llm.training.hf_arguments import check_schedule, check_unchanged, to_hf_arguments
from llm.training.launch import launch
from llm.training.live_weights import already_finished
from llm.training.memory import token_budget
from llm.training.optim.method_callbacks import method_callbacks
from llm.training.optim.setup import adapt_optimizer
from llm.training.optim.updater import Updater
from llm.training.parent_loop import run_as_parent
from llm.training.post_training import PostTraining
from llm.training.records.meter import Meter
from llm.training.records.output import RunOutput
from llm.training.records.progress import ProgressCallback
from llm.training.records.run_record import (
    RESULTS_FILE,
    write_json,
    write_model_card,
    write_records,
)
from llm.training.records.wandb_run import ResumingWandbCallback
from llm.training.reference import Reference
from llm.training.rewards_file import predict_rewards
from llm.training.signals import StopRequest
from llm.training.split_scores import score_split
from llm.training.startup_warnings import warn_at_startup
from llm.training.untrained_tokens import fix_untrained_tokens

logger = logging.getLogger(__name__)

Dataset = Examples | Stream | Iterable[Mapping[str, Any]]


class SFTTrainer(transformers.Trainer):
    """Fine-tunes a causal language model or its adapter, on the fast path.

    A data set is what `load_splits` returns, or any rows that it would take. Callbacks work, and
    `compute_loss`, `training_step`, `create_optimizer` and `create_scheduler` may be overridden.
    Any other hook of the parent is refused. `self.settings` holds Sculler's TrainingArguments, and
    `self.args` their translation into transformers' class.

    Given transformers' or TRL's arguments instead, it is that library's trainer: see parent_loop.
    """

    command = "finetune"
    control: transformers.TrainerControl
    optimizer: Any
    lr_scheduler: Any
    # A subclass's further argument groups, which run.json records too.
    extra_arguments: Sequence[Arguments] = ()

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | None = None,
        processing_class: Any = None,
        *,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None = None,
        gen_args: GenerateArgument | None = None,
        **parent_options: Any,
    ) -> None:
        parent_options = _given(data_collator=data_collator, **parent_options)
        if not isinstance(args, TrainingArguments):
            keywords = _given(
                model=model,
                args=args,
                train_dataset=train_dataset,
                eval_dataset=eval_dataset,
                processing_class=processing_class,
                callbacks=callbacks,
                optimizers=optimizers,
                optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
                gen_args=gen_args,
            )
            run_as_parent(self, SFTTrainer, keywords | parent_options)
            return
        hooks.refuse_hooks([*parent_options, *hooks.overridden_hooks(self)])
        if not isinstance(model, torch.nn.Module):
            raise InputError("model must be a loaded model. Use llm.modeling.load_model.")
        self._has_own_optimizer = bool(optimizers[0] or optimizer_cls_and_kwargs)
        self._given_optimizers = optimizers
        if args.do_eval and eval_dataset is None:
            raise InputError("Evaluation is on, but there is no eval_dataset. Pass one.")
        if args.dry_run:
            raise InputError("dry_run belongs to the command: run `sculler finetune --dry_run`.")
        if isinstance(train_dataset, Stream) and args.max_steps < 0:
            raise InputError(LAZY_NEEDS_STEPS)
        if args.processes != world_size():
            raise InputError("nproc_per_node and hostfile belong to the command. Use torchrun.")
        if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
            raise InputError("The model is spread by device_map. Load it whole, and set sharding.")
        check_schedule(args)
        check_reward_model(model, args.stage_spec.trains_reward_model)
        if isinstance(model, PeftModel):
            check_adapter(model)
            keep_trainable_layout(model)
        self.settings, self.origin = args, origin_of(model)
        if args.parallel_dims.splits_model and self._has_own_optimizer:
            raise InputError(
                args.parallel_dims.refusal("Your optimizer", "it holds the whole weights")
            )
        self.splits: dict[str, Examples | Stream] = {}
        self.fallbacks: list[str] = []
        self.results: dict[str, float] = {}
        self.identity: Identity = {}
        self.meter, self.stop = Meter(), StopRequest()
        self.started, self.token_budget = record.now(), 0
        self.resumed_from: str | None = None
        self.branch: str | None = None
        # Under `auto`, the end of training may widen this: see FinalRounding.
        is_auto = args.save_dtype == "auto"
        self.save_dtype = self.origin.dtype if is_auto else getattr(torch, args.save_dtype)

        device = choose_device(args.device)
        use_cache = getattr(model.config, "use_cache", True)
        self.model = self.full_model = model
        self.processing_class = tokenizer_for(processing_class, (train_dataset, eval_dataset))
        plan = ParallelPlan(model, args)
        train, dev = (
            self._add_dataset("train", train_dataset),
            self._add_dataset("dev", eval_dataset),
        )
        gen_args = gen_args or GenerateArgument(seed=args.seed)
        data_args = (split.args for split in self.splits.values())
        sampling = gen_args if self.command == "finetune" else None  # pretrain has no such keys
        groups = (self.origin.args, *data_args, *self.extra_arguments, sampling, args)
        resolved = {k: v for group in groups if group for k, v in group.to_dict().items()}
        self.output = RunOutput(self.command, *groups)
        # A model that the caller loaded is an input too.
        self.output.settings.setdefault("model_name_or_path", getattr(model, "name_or_path", None))
        self.output.check_writable()
        self._check_model_parallel()
        Faults(args.stage_faults(*groups)).raise_any()
        join_process_group(args.device, args)
        super().__init__(
            model=model,
            args=to_hf_arguments(args, device, resolved),
            train_dataset=train,
            eval_dataset=dev,
            processing_class=self.processing_class,
            callbacks=list(callbacks or ()),
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
        )
        model.config.use_cache = use_cache  # transformers turns it off, and that would be saved

        precision = origin_of(model).wider_precision or choose_precision(args, device)
        self.ranks = Ranks(args.parallel_dims)
        check_same_inputs(self.ranks, self.command, resolved, model, self.splits)
        writing_tokenizer = None if args.stage_spec.trains_reward_model else self.processing_class
        self.token_fix = fix_untrained_tokens(
            model, writing_tokenizer, train, args, self._has_own_optimizer, self._find_start
        )
        precision.cast(model)
        self.parallel = parallelize(plan, precision, device, self.ranks)
        self.runner, self.full_model = self.parallel.runner, self.parallel.full_model
        self.criterion = self.parallel.criterion
        self.runner.replaced_end = self.token_fix.replaced_end
        self.updater = Updater(self.parallel, args)
        self.generation_evaluator = GenerationEvaluator(self, gen_args)
        self.reference, self.post_training = Reference(self), PostTraining(self, gen_args)
        self._set_up_callbacks()
        self.base_comparison = BaseComparison(self)
        self._built_with = dict(vars(self.args))
        self._built_state = hooks.built_state(self)
        self._train_output: TrainOutput | None = None
        warn_at_startup(self)

    def train(self, resume_from_checkpoint: str | PathLike[str] | bool | None = None) -> Any:
        """Trains, from the newest checkpoint in `output_dir` if there is one.

        A second call goes on if the first was interrupted, and changes nothing if it finished.
        """
        hooks.check_not_replaced(self, self._built_state)
        if self.train_dataset is None or not self.parallel.trained:
            raise InputError("Training needs a train_dataset, and weights that require gradients.")
        check_unchanged(self.args, self._built_with)
        if self._train_output and not resume_from_checkpoint:
            logger.warning(already_finished(self.state.global_step))
            return self._train_output
        if self.identity:
            self._prepare_to_train_again()
        self._record_action("do_train")
        launch(self, resume_from_checkpoint)
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, ResumingWandbCallback):
                callback.log_model()
        results = dict(self.results)
        self._train_output = TrainOutput(self.state.global_step, results["train_loss"], results)
        return self._train_output

    def create_optimizer(self, model: Any = None) -> Any:
        if self.optimizer is None:
            with refusing_downloads():  # an 8-bit optimizer imports bitsandbytes
                plain = super().create_optimizer()
            self.optimizer = adapt_optimizer(plain, self.model, self.origin.args, self.settings)
        return self.optimizer

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: int) -> Tensor:
        """Adds a micro-batch's part to the step's gradient, and returns its part of the loss."""
        with self.runner.active():
            loss = self.compute_loss(
                model, inputs.to(self.args.device), num_items_in_batch=num_items_in_batch
            )
            (loss * self.updater.scale).backward()
        return loss.detach()

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: int = 0
    ) -> Any:
        """The micro-batch's summed loss, divided by the objective's count for the whole step."""
        count = num_items_in_batch or self.criterion.objective.count(inputs) or 1
        loss = self.criterion.loss(inputs, self.updater.scale / count) / count
        return (loss, hooks.NoOutputs()) if return_outputs else loss

    def evaluate(
        self,
        eval_dataset: Dataset | None = None,
        ignore_keys: Sequence[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        """Loss, perplexity, token accuracy, and what else the arguments ask for at each evaluation.

        No logits are kept, whatever `ignore_keys` says.
        """
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise InputError("There is no eval_dataset to evaluate. Pass one.")
        if scores := self._score(dataset, metric_key_prefix):
            self.log(dict(scores))
            handler = self.callback_handler
            self.control = handler.on_evaluate(self.args, self.state, self.control, scores)
        return scores

    def predict(
        self,
        test_dataset: Dataset,
        ignore_keys: Sequence[str] | None = None,
        metric_key_prefix: str = "test",
        generate: bool = True,
    ) -> Any:
        """Scores a test set. With `generate`, `predictions` has the answer to each row.

        It is None for plain text and preferences, without a tokenizer, and if the model is split
        among ranks. A reward model gives each example's reward, or a pair's two.
        """
        examples = self._add_dataset(None, test_dataset)
        scores = self._score(examples, metric_key_prefix)
        answers: Any = None
        if scores and self.runner.gives_scores:
            answers = predict_rewards(self, examples)
        elif scores and generate and self.settings.stage_spec.rows == "conversations":
            answers = self.generation_evaluator.predictions(examples)
        self.log(dict(scores))
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, scores)
        return PredictionOutput(predictions=answers, label_ids=None, metrics=scores)

    def evaluate_tasks(self) -> Report:
        """Scores the benchmarks of `eval_tasks`. `save_results` then writes their report."""
        try:
            report = self.generation_evaluator.score_tasks()
        except EvaluationInterruptedError:
            raise StoppedError("Stopped by a signal.", self.stop_signal()) from None
        scores = {f"eval_{name}": value for name, value in report.results.items()}
        self.results |= scores
        self.log(dict(scores))
        return report

    def save_model(self, output_dir: str | PathLike[str] | None = None) -> None:
        """Saves the model or adapter with its tokenizer, by default in `output_dir`."""
        path = self.output.path if output_dir is None else resolve_path(str(output_dir))
        # Inside `train`, as from a callback, a signal is the loop's to act on.
        with nullcontext() if self.is_in_train else self.stop.listening():
            check_finite(self.parallel, self.train_dataset, self.state.global_step)
            with self.ranks.shared_staging(lambda: self._saving_model(path)) as staged:
                write_model(self.parallel, self.processing_class, staged, self.save_dtype)
                if self.ranks.rank == 0:
                    write_model_card(self, staged, path)
            if not self.is_in_train and (signal := self.stop_signal()):
                raise StoppedError(f"Stopped by a signal, with the model in {path}.", signal)

    def save_results(self) -> None:
        """Writes the results and the state to `output_dir`, and marks the run as finished."""
        if not self.settings.autotuner_benchmark:
            self.check_output()
            if self.identity:
                self._score_final_weights()
            write_records(self, "finished")
            logger.info(f"Done. The results are in {self.output.path}.")
            # The other ranks do not wait, since a long upload would time them out.
            if self.ranks.rank == 0 and self.origin.args and self.output.inventory.holds_model:
                upload(self.output, self.origin.args)

    def push_to_hub(self, *positional: Any, **options: Any) -> None:
        """Saves the model, and uploads it to the `hub_model_id` of its ModelArgument."""
        model_args = self.origin.args
        if positional or options or not (model_args and model_args.hub_model_id):
            raise InputError(
                "push_to_hub takes no arguments here. Set hub_model_id, and hub_token if you need "
                "one, in the ModelArgument that you give to load_model."
            )
        hub_args = model_args.without("save_to_aistudio")
        hub_args.push_to_hub = True
        self.ranks.on_rank_zero(lambda: check_upload(hub_args))
        self.save_model()
        if self.ranks.rank == 0:
            upload(self.output, hub_args)

    def create_model_card(self, *_: Any, **__: Any) -> None:
        raise InputError("create_model_card is not needed: save_model writes the card.")

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        self.check_output()
        write_json(self, f"{split}_results.json", metrics)
        if combined:
            self.results |= metrics
            write_json(self, RESULTS_FILE, self.results)

    def save_state(self) -> None:
        self.check_output()
        write_json(self, STATE_FILE, dataclasses.asdict(self.state))

    def get_train_dataloader(self) -> StepSource:
        """The steps of an epoch, each with this process's micro-batches."""
        args, train = self.settings, self.train_dataset
        sizes = (args.per_device_train_batch_size, args.gradient_accumulation_steps)
        batcher = self._batcher(self._collator(train, True), *sizes)
        if isinstance(train, Stream):
            check = functools.partial(self._check, "train")
            return StreamSteps(train, batcher, args.order_seed, args.max_steps, check)
        return EpochSteps(train, batcher, args.order_seed)

    def get_eval_dataloader(self, eval_dataset: Dataset | None = None) -> EpochSteps:
        """The batches of an evaluation, one to a step."""
        examples = self._add_dataset(
            None, self.eval_dataset if eval_dataset is None else eval_dataset
        )
        collator = self._collator(examples, training=False)
        size = self.settings.per_device_eval_batch_size
        return EpochSteps(examples, self._batcher(collator, size, 1))

    def get_total_train_batch_size(self, args: Any) -> int:
        return self.settings.global_batch

    def choose_token_budget(self, steps: StepSource, earlier: int | None) -> int:
        """The tokens up to which micro-batches are merged. `earlier` is the checkpoint's value."""
        asked = self.settings.micro_batch_tokens
        pads = getattr(self.train_dataset.args, "pad_to_max_length", False)  # not in a corpus
        pads |= self.settings.autotuner_benchmark
        if obstacle := token_budget.why_not_joined(self.runner, self.settings, pads):
            if asked:
                self.note(f"micro_batch_tokens has no effect, since {obstacle}.")
        elif asked is not None:
            self.token_budget = asked
        elif not self.overridden_method():  # the user's loss may be a mean over the micro-batch
            self.token_budget = token_budget.default_budget(
                self.runner, self.settings, steps, earlier
            )
        return self.token_budget

    def own_examples(self, examples: Examples) -> Iterator[Example]:
        """This rank's share of a split."""
        ranks = self.ranks
        return map(
            examples.example, range(ranks.data_rank, len(examples), ranks.parallel_dims.data)
        )

    def extra_identity(self) -> Identity:
        """Further values that must be unchanged for a subclass's run to resume."""
        return {}

    def note(self, fallback: str) -> None:
        record_fallback(self.fallbacks, fallback)

    def stop_signal(self) -> int:
        """The signal that any process has received, or 0."""
        return self.ranks.largest(self.stop.signal)

    def _score_final_weights(self) -> None:
        """Completes a trained run's task scores, and compares them with the base model's."""
        if self.settings.metrics and self.eval_dataset and "eval_loss" not in self.results:
            self.evaluate()
        self.base_comparison.score_tuned()

    def _record_action(self, flag: str) -> None:
        """Puts into `run.json` the flag that a command would need for what was just called."""
        if not self.output.is_locked:  # a command holds the lock, and has its own flags
            self.args.resolved[flag] = True
            self.output.given = sorted({*self.output.given, flag})

    def _prepare_to_train_again(self) -> None:
        """Drops what the last call of `train` used up. The checkpoint has all of it."""
        if any(self._given_optimizers) or self.settings.parallel_dims.splits_model:
            raise InputError("This trainer has trained already. Build a new one to resume.")
        self.optimizer = self.lr_scheduler = self._train_output = None
        self.updater, self.stop = Updater(self.parallel, self.settings), StopRequest()
        self.output.overwrite = False  # the folder now holds this run's own checkpoints

    def _find_start(self) -> Checkpoint | None:
        explicit = self.settings.resume_from_checkpoint
        return self.ranks.on_rank_zero(lambda: resuming.find_start(self.output, {}, explicit))

    def _check_model_parallel(self) -> None:
        parallel_dims = self.settings.parallel_dims
        if parallel_dims.splits_model and any(
            s.args.eval_with_do_generation for s in self.splits.values()
        ):
            raise InputError(
                parallel_dims.refusal("eval_with_do_generation", GENERATION_NEEDS_WHOLE_MODEL)
            )
        if parallel_dims.pipeline > 1 and (name := self.overridden_method()):
            raise InputError(f"A pipeline would not call your {name}. Use sharding instead.")

    def overridden_method(self) -> str | None:
        """The name of a per-micro-batch method that the user has overridden, if any."""
        return next(filter(self.overrides, ("training_step", "compute_loss")), None)

    def overrides(self, name: str) -> bool:
        return name in vars(self) or getattr(type(self), name) is not getattr(SFTTrainer, name)

    def _batcher(self, collator: Collator, size: int, accumulation: int) -> MicroBatcher:
        return MicroBatcher(
            collator, size, accumulation, self.ranks.data_rank, self.ranks.parallel_dims.data
        )

    def check_output(self) -> None:
        """Only rank 0 writes, but every rank must fail if the folder belongs to another job."""
        if not self.identity:
            self.ranks.on_rank_zero(self.output.check)

    def _saving_model(self, path: Path) -> AbstractContextManager[Path]:
        if os.path.realpath(path) == os.path.realpath(self.output.path):
            return self.output.saving_model()
        output = Output(SAVE_MODEL, self.settings, path=path)
        output.job, output.settings = self.output.job, self.output.settings
        return output.writing(finished=True, remove=output.inventory.files)

    def _add_dataset(self, split: str | None, dataset: Dataset | None) -> Any:
        if dataset is None:
            return None
        train_args = self.splits["train"].args if "train" in self.splits else None
        stage = self.settings.data_stage
        data = to_examples(dataset, split or "evaluation", self.processing_class, train_args, stage)
        if isinstance(data, Stream) and split != "train":
            raise InputError(
                "A lazy split has no end, so it cannot be scored. Load it without lazy."
            )
        if isinstance(data, Examples) and not len(data):
            raise InputError(f"The {split or 'evaluation'} data has no supervised token.")
        self._check(split or "evaluation", data)
        if split:
            self.splits[split] = data
        return data

    def _check(self, split: str, data: Examples | Stream) -> None:
        check_examples_fit(self.full_model, {split: data})
        check_row_kind(self.settings, split, data)
        for fallback in data.fallbacks:
            self.note(fallback)

    def _collator(self, examples: Examples, training: bool) -> Collator:
        args = examples.args
        if self.settings.autotuner_benchmark:
            args = dataclasses.replace(args, pad_to_max_length=True)
        return self.criterion.collator(args, training)

    def _score(self, dataset: Dataset, prefix: str) -> dict[str, float]:
        hooks.check_not_replaced(self, self._built_state)
        # The names `train` and `train_loss` belong to the training itself.
        recorded_as = "train_eval" if prefix == "train" else prefix
        examples = self._add_dataset("dev" if prefix == "eval" else recorded_as, dataset)
        if flag := {"eval": "do_eval", "test": "do_predict"}.get(prefix):
            self._record_action(flag)
        if self.ranks.size > 1:
            self.ranks.check_agreement({f"the {prefix} data's fingerprint": examples.fingerprint()})
        scores = score_split(self, examples, is_dev=prefix == "eval")
        self.results |= {f"{recorded_as}_{name}": value for name, value in scores.items()}
        return {f"{prefix}_{name}": value for name, value in scores.items()}

    def _set_up_callbacks(self) -> None:
        self.pop_callback(DEFAULT_PROGRESS_CALLBACK)
        self.pop_callback(transformers.PrinterCallback)
        names = self.criterion.metric_names, self.generation_evaluator.score_names
        self.add_callback(ProgressCallback(*names))
        for callback in method_callbacks(self):
            self.add_callback(callback)
        settings = self.settings
        if settings.early_stopping_patience and settings.evaluates_in_training:
            limits = settings.early_stopping_patience, settings.early_stopping_threshold
            self.add_callback(transformers.EarlyStoppingCallback(*limits))
        for index, callback in enumerate(callbacks := self.callback_handler.callbacks):
            if type(callback) is WandbCallback:
                callbacks[index] = ResumingWandbCallback(self)
            elif isinstance(callback, TensorBoardCallback):
                folder = self.settings.logging_dir
                callback.logging_dir = str(
                    resolve_path(folder) if folder else self.output.path / "runs"
                )


def _given(**keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not None}
