"""The fine-tuning trainer, on a corpus's steps and under pre-training's schedule."""

import math
import signal
import time
from typing import Any

import torch
from transformers import TrainerCallback

from llm.arguments.batch_rampup import BatchRampup
from llm.arguments.commands.pretrain import PretrainConfig
from llm.modeling import structure
from llm.pretraining.corpus import Corpus
from llm.pretraining.schedule import lr_factor
from llm.pretraining.steps import CorpusSteps, WindowCollator
from llm.pretraining.throughput import flops_per_token, known_peak
from llm.training import SFTTrainer
from llm.training.checkpointing.identity import CORPUS_KEY, DECAY_KEYS, Identity
from llm.training.optim.setup import split_off

_CORPUS_KEYS = (
    "max_seq_length",
    "split",
    "reset_attention_mask",
    "reset_position_ids",
    "eod_mask_loss",
)
_SCHEDULE_KEYS = (
    "rampup_batch_size",
    "step_batch_size_schedule",
    "decoupled_lr",
    "decoupled_min_lr",
)


class Pretrainer(SFTTrainer):
    command = "pretrain"
    splits: dict[str, Any]

    def __init__(
        self, model: Any, run: PretrainConfig, splits: dict[str, Any], tokenizer: Any
    ) -> None:
        self.run, self.ramp = run, run.schedule.ramp(run.training)
        self.extra_arguments = (run.architecture, run.tokenizer, run.schedule)
        interval = run.training.save_strategy == "steps" and run.schedule.rampup_save_interval
        callbacks: list[Any] = [_RampSaves(self.ramp.steps, interval)] if interval else []
        if minutes := run.schedule.exit_duration_in_mins:
            callbacks.append(_TimedExit(minutes))
        super().__init__(
            model,
            run.training,
            train_dataset=splits.get("train"),
            eval_dataset=splits.get("dev"),
            processing_class=tokenizer,
            callbacks=callbacks,
        )
        self.flops = flops_per_token(self.full_model, run.corpus.max_seq_length)
        compute = self.runner.precision.compute
        self.peak = run.schedule.peak_tflops or known_peak(self.args.device, compute)

    def get_train_dataloader(self) -> Any:
        args = self.settings
        return self._steps(
            self.train_dataset, self.ramp, args.max_steps, args.per_device_train_batch_size
        )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        corpus, size = eval_dataset or self.eval_dataset, self.settings.per_device_eval_batch_size
        ramp = BatchRampup(size * self.ranks.parallel_dims.data)
        return self._steps(corpus, ramp, math.ceil(len(corpus) / ramp.full), size)

    def _score(self, dataset: Any, prefix: str) -> dict[str, float]:
        corpus = dataset.periodic() if self.is_in_train else dataset
        scores = super()._score(corpus, prefix)
        self.splits[corpus.split] = dataset
        if scores:
            name = f"{prefix}_samples_total"
            scores[name] = self.results[name] = corpus.total
        return scores

    def create_optimizer(self, model: Any = None) -> Any:
        is_new, optimizer = self.optimizer is None, super().create_optimizer()
        if is_new and (rate := self.run.schedule.decoupled_lr):
            names = structure.embedding_and_head_names(structure.unwrap_peft(self.full_model))
            ends = {
                shard.weight
                for shard in self.parallel.weight_shards
                if any(structure.is_inside_module(shard.name, name) for name in names)
            }
            for group in split_off(optimizer, ends):
                group.update(lr=rate, decoupled=True)
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        optimizer, schedule = optimizer or self.optimizer, self.run.schedule
        kinds = (group.get("decoupled", False) for group in optimizer.param_groups)
        factors: list[Any] = [lr_factor(self.settings, schedule, kind) for kind in kinds]
        if all(factors):
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factors)
        return super().create_scheduler(num_training_steps, optimizer)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs["consumed_samples"] = self.meter.run.samples
            logs["consumed_tokens"] = logs.pop("tokens")
            logs["global_batch_size"] = len(self.ramp.samples(self.state.global_step - 1))
            logs |= self._speeds(logs.pop("tokens_per_second"))
        super().log(logs, start_time)

    def train(self, resume_from_checkpoint: Any = None) -> Any:
        output = super().train(resume_from_checkpoint)
        if (dev := self.eval_dataset) and len(dev.periodic()) < len(dev):  # it is not final
            self.results = {k: v for k, v in self.results.items() if not k.startswith("eval_")}
        speeds = self._speeds(self.results["train_tokens_per_second"])
        self.results |= {f"train_{name}": value for name, value in speeds.items()}
        return output

    def extra_identity(self) -> Identity:
        run = self.run
        identity = {name: getattr(run.corpus, name) for name in _CORPUS_KEYS}
        identity |= {name: getattr(run.schedule, name) for name in (*_SCHEDULE_KEYS, *DECAY_KEYS)}
        # The corpus's fingerprint has only a sample of its tokens.
        identity[CORPUS_KEY] = [each.scan[2] for each in self.train_dataset.inputs]
        if not run.model.continue_training:  # another device or version draws other numbers
            identity["model (its weights)"] = "random"
        return identity

    def _speeds(self, tokens_per_second: float) -> dict[str, float]:
        each = tokens_per_second / self.ranks.size
        speeds = {
            "tokens_per_second_per_device": each,
            "tflops_per_device": each * self.flops / 1e12,
        }
        return speeds | ({"mfu": speeds["tflops_per_device"] / self.peak} if self.peak else {})

    def _steps(self, corpus: Corpus, ramp: BatchRampup, count: int, size: int) -> CorpusSteps:
        end = getattr(self.processing_class, "eos_token_id", None)
        collator = WindowCollator(corpus.args, self.runner.flat, self.runner.prefix, end)
        return CorpusSteps(corpus, collator, ramp, count, size, self.ranks)

    def _add_dataset(self, split: str | None, dataset: Any) -> Any:
        if dataset is not None and split:
            self.splits[split] = dataset
            for fallback in dataset.fallbacks:
                self.note(fallback)
        return dataset


class _TimedExit(TrainerCallback):
    """Sends this process a SIGTERM when the time is up, so that the loop saves and stops."""

    def __init__(self, minutes: float) -> None:
        self.deadline = time.monotonic() + 60 * minutes

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if time.monotonic() > self.deadline and state.global_step + 1 < state.max_steps:
            self.deadline = math.inf
            signal.raise_signal(signal.SIGTERM)


class _RampSaves(TrainerCallback):
    """Overrides transformers' saving interval while the batch size ramps up."""

    def __init__(self, steps: int, interval: int) -> None:
        self.steps, self.interval = steps, interval

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step <= self.steps and state.global_step < state.max_steps:
            control.should_save = state.global_step % self.interval == 0
