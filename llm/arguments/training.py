"""How a run trains, evaluates, saves and reports."""

import importlib.util
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from llm.arguments import limits
from llm.arguments.base import option
from llm.arguments.launch import LaunchArgument
from llm.arguments.methods import bitsandbytes_fault
from llm.arguments.parallel_dims import ParallelDims, parallel_faults, unused_parallel_keys
from llm.arguments.tasks import TASK_SCORES, TaskArgument
from llm.errors import InputError

_STRATEGIES = ("no", "steps", "epoch")
TEXT_METRICS = ("rouge1", "rouge2", "rougel", "bleu4")
_LOWER_IS_BETTER = ("loss", "ppl", "ppl_perplexity")
_SCHEDULES = (
    "linear",
    "cosine",
    "cosine_with_min_lr",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "warmup_stable_decay",
)
_BNB_OPTIMIZERS = (
    *("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit"),
    *("lion_8bit", "paged_lion_8bit"),
)
GALORE_FIELDS = (
    *("galore_rank", "galore_target", "galore_with_embedding"),
    *("galore_update_interval", "galore_scale"),
)
_NEED_EVALUATION = ("eval_steps", "eval_on_start", "load_best_model_at_end")
_SCORING = (
    *("output_dir", "do_train", "do_eval", "do_predict", "seed", "per_device_eval_batch_size"),
    *("device", "bf16", "fp16", "pure_bf16", "fp16_opt_level", "fast_path"),
    *("dry_run", "disable_tqdm", "report_to", "logging_dir", "run_name", "run_group"),
    *("eval_tasks", "nproc_per_node", "hostfile", "master_port", "world_size", "sharding"),
    *("sharding_parallel_degree", "tensor_parallel_degree", "pipeline_parallel_degree"),
)
_NEVER_NEEDED = {
    "eval_accumulation_steps": "evaluation keeps no logits",
    "unified_checkpoint": "checkpoints are always safetensors",
    "dataloader_num_workers": "examples are tokenized before training",
    "distributed_dataloader": "every process reads the data itself",
    "amp_master_grad": "gradients have their weights' precision",
    "pipeline_parallel_config": "it configures Paddle's pipeline",
}
# What `autotuner_benchmark` does to the other fields.
_AUTOTUNER = {
    "do_train": True,
    "max_steps": 5,
    "do_eval": False,
    "do_predict": False,
    "evaluation_strategy": "no",
    "eval_on_start": False,
    "eval_tasks": None,
    "load_best_model_at_end": False,
    "save_strategy": "no",
    "resume_from_checkpoint": None,
    "overwrite_output_dir": False,
    "report_to": None,
}


def device_faults(device: str) -> Iterator[str]:
    if not re.fullmatch(r"auto|cpu|mps|(gpu|cuda|npu|xpu)(:\d{1,4})?", device):
        yield f"device = {device!r}: must be auto, cpu, gpu, cuda[:N], mps, npu or xpu."


@dataclass(kw_only=True)
class TrainingArguments(LaunchArgument):
    """The run: its schedule, device, checkpoints and reports."""

    output_dir: str | None = option(None, "The folder for checkpoints and the result. Required.")
    do_train: bool = option(False, "Train on the train split.")
    do_eval: bool = option(False, "Score the dev split. `evaluation_strategy` implies it.")
    do_predict: bool = option(False, "Score the test split at the end.")
    dry_run: bool = option(
        False, "Show the data, steps and memory of the run, and load no weights."
    )
    seed: int = option(42, "Seeds initialisation, dropout and order.", at_least=0, below=2**32)
    data_seed: int | None = option(None, "Seeds the order alone.", at_least=0, below=2**32)

    per_device_train_batch_size: int = option(
        8, "Examples in a micro-batch.", at_least=1, at_most=limits.MAX_BATCH
    )
    per_device_eval_batch_size: int = option(
        8, "Examples in an evaluation batch.", at_least=1, at_most=limits.MAX_BATCH
    )
    gradient_accumulation_steps: int = option(
        1, "Micro-batches in a step.", at_least=1, at_most=limits.MAX_BATCH
    )
    micro_batch_tokens: int | None = option(
        None,
        "Join a step's micro-batches up to so many tokens; 0 is off. Unset: on one GPU, by its "
        "free memory.",
        at_least=0,
    )
    num_train_epochs: float = option(
        1.0, "Passes over the data.", above=0, at_most=limits.MAX_STEPS
    )
    max_steps: int = option(
        -1,
        "If positive, the steps to take, whatever the epochs.",
        at_least=-1,
        at_most=limits.MAX_STEPS,
    )

    learning_rate: float = option(5e-5, "The peak learning rate.", at_least=0)
    lr_scheduler_type: str = option("linear", "The learning rate's schedule.", _SCHEDULES)
    lr_scheduler_kwargs: dict[str, Any] | None = option(
        None, 'The schedule\'s own settings in transformers, such as `{"min_lr": 1e-6}`.'
    )
    warmup_steps: int = option(0, "Steps of linear warm-up.", at_least=0)
    warmup_ratio: float = option(
        0.0, "Warm-up as a share of all steps, if `warmup_steps` is 0.", at_least=0, at_most=1
    )
    optim: str | None = option(
        None,
        "The optimizer. Unset: AdamW, fused where the device has it.",
        ("adamw_torch", "adamw_torch_fused", "adafactor", "sgd", *_BNB_OPTIMIZERS),
    )
    weight_decay: float = option(
        0.0, "Decay of all weights but biases and norms.", at_least=0, at_most=limits.MAX_FACTOR
    )
    adam_beta1: float = option(0.9, "AdamW's first beta.", at_least=0, below=1)
    adam_beta2: float = option(0.999, "AdamW's second beta.", at_least=0, below=1)
    adam_epsilon: float = option(1e-8, "AdamW's epsilon.", above=0)
    max_grad_norm: float = option(1.0, "Clip the gradient to this norm; 0 is off.", at_least=0)
    max_nonfinite_steps: int = option(
        3, "Stop after this many steps in a row with a non-finite loss or gradient.", at_least=1
    )

    use_galore: bool = option(False, "GaLore: keep the optimizer's state in a low rank.")
    galore_rank: int = option(128, "That rank.", at_least=1)
    galore_target: list[str] | None = option(
        None, "The layers that it covers, such as `mlp`. Unset or `all`: all but the output head."
    )
    galore_with_embedding: bool = option(False, "Cover the embeddings and the output head too.")
    galore_update_interval: int = option(200, "Steps between choices of subspace.", at_least=1)
    galore_scale: float = option(
        1.0, "A factor on the low-rank updates.", above=0, at_most=limits.MAX_FACTOR
    )
    galore_optim_per_parameter: bool = option(
        False, "Hand each gradient to GaLore as soon as it exists, and free it."
    )

    device: str = option("auto", "`auto`, `cpu`, `gpu`, `cuda`, `mps`, `npu` or `xpu`; `cuda:N`.")
    bf16: bool = option(False, "Compute in bfloat16. Trainable weights stay in fp32.")
    fp16: bool = option(False, "Compute in float16, with loss scaling.")
    pure_bf16: bool = option(
        False, "Keep trainable weights, gradients and optimizer state in bfloat16 too."
    )
    fp16_opt_level: str = option(
        "O2", "Under `bf16` or `fp16`, frozen weights are 16-bit (O2) or fp32 (O1).", ("O1", "O2")
    )
    scale_loss: float = option(32768.0, "The first loss scale under `fp16`.", above=0)
    recompute: bool = option(False, "Save memory by recomputing each layer in the backward pass.")
    fast_path: bool = option(
        True, "False turns every fast path off: padded batches, and the model's stock code."
    )

    evaluation_strategy: str | None = option(
        None, "When to evaluate while training. Unset: `steps` under `do_eval`.", _STRATEGIES
    )
    eval_steps: float | None = option(
        None, "Steps between evaluations; below 1, a share. Unset: `logging_steps`.", above=0
    )
    eval_on_start: bool = option(False, "Evaluate before the first step.")
    load_best_model_at_end: bool = option(False, "End with the weights that scored best.")
    metric_for_best_model: str | None = option(
        None, "What is best: a score such as `accuracy`, `rougel` or `mmlu_acc`. Unset: `loss`."
    )
    greater_is_better: bool | None = option(None, "Unset: true, but for losses and perplexities.")
    eval_tasks: dict[str, Any] | None = option(
        None, 'Benchmarks to score: their names, or a `TaskArgument` as `{"task": "mmlu", ...}`.'
    )
    eval_tasks_strategy: str = option(
        "end", "Score them at the end, or at each evaluation too.", ("end", "evaluation")
    )

    save_strategy: str = option("steps", "When to write a checkpoint.", _STRATEGIES)
    save_steps: float = option(500, "Steps between checkpoints; below 1, a share.", above=0)
    save_total_limit: int | None = option(
        None, "Checkpoints to keep. The newest and the best always stay.", at_least=1
    )
    save_dtype: str = option(
        "auto",
        "The final full model's dtype. `auto`: the source's, unless that loses the tuning.",
        ("auto", "float32", "bfloat16", "float16"),
    )
    resume_from_checkpoint: str | None = option(
        None, "A checkpoint's folder, or `true` for the newest. The schedule may then change."
    )
    overwrite_output_dir: bool = option(False, "Remove an earlier run's files, and start anew.")

    logging_strategy: str = option("steps", "When to log.", _STRATEGIES)
    logging_steps: float = option(500, "Steps between logs; below 1, a share.", above=0)
    logging_first_step: bool = option(False, "Log the first step too.")
    disable_tqdm: bool = option(False, "Show no progress bar.")
    report_to: list[str] | None = option(
        None, "Where else to send the logs.", ("none", "tensorboard", "wandb")
    )
    logging_dir: str | None = option(None, "TensorBoard's folder. Unset: `runs` in `output_dir`.")
    plot_loss: bool = option(False, "Draw the loss curves in `output_dir`.")
    run_name: str | None = option(None, "The run's name. Unset: that of `output_dir`.")
    run_group: str | None = option(None, "A label for runs that belong together.")
    benchmark: bool = option(False, "Print the tokens per second, and skip the final save.")
    autotuner_benchmark: bool = option(
        False, "Time 5 steps on random weights, padded to `max_length`. Nothing is saved."
    )

    sharding: str | None = option(
        None,
        "Shard the optimizer (`stage1`), gradients too (`stage2`) or weights too (`stage3`). Add "
        "` offload` to keep the shards on the host.",
    )
    sharding_parallel_degree: int = option(
        -1, "The data ranks that share one copy; -1 is all.", at_least=-1
    )
    tensor_parallel_degree: int = option(
        -1, "Ranks that split each layer.", at_least=-1, at_most=limits.MAX_PROCESSES
    )
    pipeline_parallel_degree: int = option(
        -1, "Stages that each have some layers.", at_least=-1, at_most=limits.MAX_LAYERS
    )
    world_size: int | None = option(
        None, "The processes that `dry_run` plans for.", at_least=1, at_most=limits.MAX_PROCESSES
    )
    pipeline_parallel_config: str | None = option(None, "Accepted from PaddleNLP; no effect.")
    eval_accumulation_steps: int | None = option(None, "Accepted from PaddleNLP; no effect.")
    unified_checkpoint: bool = option(True, "Accepted from PaddleNLP; always so.")
    amp_master_grad: bool = option(True, "Accepted from PaddleNLP; always so.")
    dataloader_num_workers: int = option(0, "Accepted from PaddleNLP; no effect.", at_least=0)
    distributed_dataloader: bool = option(False, "Accepted from PaddleNLP; no effect.")

    def _resolve(self) -> Iterator[str]:
        forced = _AUTOTUNER if self.autotuner_benchmark else {}
        self._overridden = [
            n for n in forced if self.is_non_default(n) and getattr(self, n) != forced[n]
        ]
        vars(self).update(forced)
        self._also_unused: Mapping[str, str] = {}
        self._given_strategy = self.evaluation_strategy is not None
        if not self._given_strategy:
            self.evaluation_strategy = "steps" if self.do_eval else "no"
        elif self.evaluation_strategy != "no" and not self.is_set("do_eval"):
            self.do_eval = True
        self.bf16 |= self.pure_bf16

        if self.bf16 and self.fp16:
            yield "fp16 is set beside bf16 or pure_bf16. Choose one."
        yield from device_faults(self.device)
        yield from super()._resolve()
        yield from parallel_faults(self)
        if self.world_size and not self.dry_run:
            yield "world_size is for dry_run. To start processes, set nproc_per_node or hostfile."
        for name in ("logging_steps", "eval_steps", "save_steps"):
            if (steps := getattr(self, name) or 0) > 1 and steps != int(steps):
                yield f"{name} = {steps}: must be a whole number, or a share below 1."
        if self.benchmark and self.resume_from_checkpoint:
            yield "benchmark times a run from its start. Remove resume_from_checkpoint."
        if self.global_batch > limits.MAX_BATCH:
            yield (
                f"A step would take {self.global_batch:,} examples, and the most is "
                f"{limits.MAX_BATCH:,}. Lower per_device_train_batch_size or "
                "gradient_accumulation_steps."
            )
        if self.max_steps == 0:
            yield "max_steps = 0: must be positive, or -1 to train for num_train_epochs."
        declined = self.is_set("do_eval") and not self.do_eval
        if self.load_best_model_at_end and not self.evaluates_in_training and not declined:
            yield "load_best_model_at_end needs scores: set evaluation_strategy to steps or epoch."
        yield from self._score_faults(declined)
        if self.optim in _BNB_OPTIMIZERS and (fault := bitsandbytes_fault(f"optim = {self.optim}")):
            yield fault
        if self.plot_loss and importlib.util.find_spec("matplotlib") is None:
            yield (
                "plot_loss needs matplotlib, which is not installed. "
                "Run `pip install matplotlib`, or install Sculler's extra `[plot]`."
            )
        for name in self.reporters:
            if importlib.util.find_spec(name) is None:
                yield (
                    f"report_to = {name!r}: that package is not installed. "
                    f"Run `pip install {name}`, or install Sculler's extra `[{name}]`."
                )

    def _score_faults(self, declined: bool) -> Iterator[str]:
        try:
            tasks = self.tasks
        except InputError as error:
            yield from error.faults
            return
        scores = ["loss", "ppl", "accuracy", *TEXT_METRICS]
        if tasks and self.eval_tasks_strategy == "evaluation":
            scores += [f"{task}_{name}" for task in tasks.task or () for name in TASK_SCORES[task]]
            if not (self.evaluates_in_training or declined):
                yield "eval_tasks_strategy = 'evaluation' needs some. Set evaluation_strategy."
        if self.best_metric not in scores:
            yield (
                f"metric_for_best_model = {self.metric_for_best_model!r}: must be one of "
                f"{', '.join(scores)}. A benchmark's needs eval_tasks_strategy: evaluation."
            )

    def micro_batch_faults(self, key: str, length: int) -> Iterator[str]:
        """For runs in which the argument `key` gives every example this length."""
        for split, is_used in {"train": self.do_train, "eval": self.splits != ["train"]}.items():
            name = f"per_device_{split}_batch_size"
            if is_used and (tokens := length * getattr(self, name)) > limits.MAX_TOKENS:
                yield (
                    f"{key} x {name} gives a micro-batch {tokens:,} tokens, and the most is "
                    f"{limits.MAX_TOKENS:,}. Lower one."
                )

    @property
    def tasks(self) -> TaskArgument | None:
        keys = self.eval_tasks
        return None if keys is None else TaskArgument.nested(keys, "eval_tasks")

    @property
    def best_metric(self) -> str:
        return (self.metric_for_best_model or "loss").removeprefix("eval_")

    @property
    def wants_greater(self) -> bool:
        given = self.greater_is_better
        return self.best_metric not in _LOWER_IS_BETTER if given is None else given

    @property
    def splits(self) -> list[str]:
        """The splits of the data that this run reads."""
        asked = {"train": self.do_train, "dev": self.do_eval, "test": self.do_predict}
        return [split for split, wanted in asked.items() if wanted]

    @property
    def evaluates_in_training(self) -> bool:
        return self.do_eval and self.evaluation_strategy != "no"

    @property
    def reporters(self) -> list[str]:
        return [name for name in self.report_to or () if name != "none"]

    @property
    def order_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed

    def total_steps(self, in_epoch: int) -> int:
        by_epochs = math.ceil(round(self.num_train_epochs * in_epoch, 6))
        return self.max_steps if self.max_steps > 0 else max(by_epochs, 1)

    @property
    def planned_processes(self) -> int | None:
        return self.world_size or super().planned_processes

    @property
    def parallel_dims(self) -> ParallelDims:
        return ParallelDims.of(self)

    @property
    def global_batch(self) -> int:
        each = self.per_device_train_batch_size * self.gradient_accumulation_steps
        return each * self.parallel_dims.data

    def training_fields(self) -> list[str]:
        """The fields that are set, and that a run which only scores has no use for."""
        names = [field.name for field in fields(self) if field.name not in _SCORING]
        implied = () if self._given_strategy else ("evaluation_strategy",)
        return [name for name in names if self.is_non_default(name) and name not in implied]

    def add_unused(self, reasons: Mapping[str, str]) -> None:
        """Has the run's warning name these keys too, which are no fields."""
        self._also_unused = {**self._also_unused, **reasons}

    def unused(self) -> Iterator[tuple[str, str]]:
        yield from self._also_unused.items()
        yield from [*super().unused(), *unused_parallel_keys(self)]
        reasons = dict(_NEVER_NEEDED)

        def unless(applies: object, reason: str, *names: str) -> None:
            if not applies:
                reasons.update(dict.fromkeys(names, reason))

        unless(self.bf16 or self.fp16, "bf16 and fp16 are off", "fp16_opt_level")
        unless(self.fp16, "fp16 is off", "scale_loss")
        unless(self.max_steps < 0, "max_steps is set", "num_train_epochs")
        unless(not self.warmup_steps, "warmup_steps is set", "warmup_ratio")
        warms_up = self.lr_scheduler_type != "constant"
        unless(warms_up, "the schedule is constant", "warmup_steps", "warmup_ratio")
        is_adam = self.optim not in ("adafactor", "sgd")
        unless(is_adam, f"optim is {self.optim}", "adam_beta1", "adam_beta2", "adam_epsilon")
        unless("lion" not in (self.optim or ""), f"optim is {self.optim}", "adam_epsilon")
        unless(self.use_galore, "use_galore is off", *GALORE_FIELDS, "galore_optim_per_parameter")
        unless(self.save_strategy == "steps", "save_strategy is not steps", "save_steps")
        by_steps = self.evaluation_strategy == "steps"
        unless(by_steps, "evaluation_strategy is not steps", "eval_steps")
        logs_by_steps = self.logging_strategy == "steps" or (by_steps and not self.eval_steps)
        unless(logs_by_steps, "logging_strategy is not steps", "logging_steps")
        unless("tensorboard" in self.reporters, "report_to lacks tensorboard", "logging_dir")
        ranking = ("metric_for_best_model", "greater_is_better")
        unless(self.evaluates_in_training, "nothing is evaluated while training", *ranking)
        unless(self.do_eval, "do_eval is off", *_NEED_EVALUATION, "eval_tasks_strategy")
        unless(self.eval_tasks, "eval_tasks is not set", "eval_tasks_strategy")
        if tasks := self.tasks:
            yield from ((f"{name} in eval_tasks", reason) for name, reason in tasks.unused())
        if self.evaluation_strategy != "no" and not self.do_eval:
            yield "evaluation_strategy", "do_eval is off"
        yield from ((name, reason) for name, reason in reasons.items() if self.is_non_default(name))
        yield from ((name, "autotuner_benchmark is on") for name in self._overridden)
