"""The fine-tuning trainer, on a corpus's steps and under pre-training's schedule."""

import math
from typing import Any

import torch
from transformers import TrainerCallback

from llm.arguments.batch_rampup import BatchRampup
from llm.arguments.commands.pretrain import PretrainConfig
from llm.pretraining.corpus import Corpus
from llm.pretraining.schedule import lr_factor
from llm.pretraining.steps import CorpusSteps, WindowCollator
from llm.pretraining.throughput import flops_per_token, known_peak
from llm.training import SFTTrainer
from llm.training.checkpointing.identity import CORPUS_KEY, DECAY_KEYS, Identity

_CORPUS_KEYS = (
    "max_seq_length",
    "split",
    "reset_attention_mask",
    "reset_position_ids",
    "eod_mask_loss",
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
        super().__init__(
            model,
            run.training,
            train_dataset=splits.get("train"),
            eval_dataset=splits.get("dev"),
            processing_class=tokenizer,
            callbacks=[_RampSaves(self.ramp.steps, interval)] if interval else None,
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

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if factor := lr_factor(self.settings, self.run.schedule):
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
                optimizer or self.optimizer, factor
            )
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
        identity |= {
            name: getattr(run.schedule, name) for name in ("rampup_batch_size", *DECAY_KEYS)
        }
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


class _RampSaves(TrainerCallback):
    """Overrides transformers' saving interval while the batch size ramps up."""

    def __init__(self, steps: int, interval: int) -> None:
        self.steps, self.interval = steps, interval

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step <= self.steps and state.global_step < state.max_steps:
            control.should_save = state.global_step % self.interval == 0
