"""How a run trains, evaluates, saves and reports."""

import importlib.util
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields

from llm.arguments import limits
from llm.arguments.base import UnusedReasons, option
from llm.arguments.launch import LaunchArgument
from llm.arguments.metrics import (
    METRIC_SCORES,
    METRICS_HELP,
    metric_faults,
    read_metrics,
    score_names,
)
from llm.arguments.optimizers import MATRIX_OPTIMIZERS, OPTIMIZERS, optimizer_faults
from llm.arguments.parallel_dims import (
    GENERATION_NEEDS_WHOLE_MODEL,
    ParallelDims,
    parallel_faults,
    unused_parallel_keys,
)
from llm.arguments.parsing import values
from llm.arguments.parsing.values import JsonObject
from llm.arguments.post_training import PostTrainingArgument
from llm.arguments.tasks import TaskArgument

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
GALORE_FIELDS = (
    *("galore_rank", "galore_target", "galore_with_embedding"),
    *("galore_update_interval", "galore_scale"),
)
_NEED_EVALUATION = (
    "eval_steps",
    "eval_on_start",
    "load_best_model_at_end",
    "early_stopping_patience",
)
_USED_IN_EVALUATION = (
    *("output_dir", "do_train", "do_eval", "do_predict", "seed", "per_device_eval_batch_size"),
    *("metrics", *(field.name for field in fields(PostTrainingArgument))),
    *("device", "bf16", "fp16", "pure_bf16", "fp16_opt_level", "fast_path"),
    *("dry_run", "disable_tqdm", "report_to", "logging_dir", "run_name", "run_group"),
    *(
        "eval_tasks",
        "nproc_per_node",
        "hostfile",
        "master_port",
        "ddp_timeout",
        "world_size",
        "sharding",
    ),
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


@dataclass(kw_only=True)
class TrainingArguments(LaunchArgument, PostTrainingArgument):
    """The run: its schedule, device, checkpoints and reports."""

    output_dir: str | None = option(
        None, "The folder for checkpoints and the final model. Required."
    )
    do_train: bool = option(False, "Train on the training data.")
    do_eval: bool = option(
        False, "Evaluate on the dev data. Setting `evaluation_strategy` turns this on."
    )
    do_predict: bool = option(False, "Evaluate on the test data at the end.")
    dry_run: bool = option(
        False,
        "Show the run's data, steps and estimated memory, without loading weights or training.",
    )
    seed: int = option(
        42,
        "The random seed for initialization, dropout and the order of the data.",
        at_least=0,
        below=2**32,
    )
    data_seed: int | None = option(
        None,
        "A separate random seed for the order of the data. If unset, `seed`.",
        at_least=0,
        below=2**32,
    )

    per_device_train_batch_size: int = option(
        8,
        "The number of data rows per device in each training micro-batch. A conversation is one "
        "row. It counts packs under `zero_padding`, and replies in GRPO.",
        at_least=1,
        at_most=limits.MAX_BATCH,
    )
    per_device_eval_batch_size: int = option(
        8,
        "The number of data rows, or of packs, per device in each evaluation batch.",
        at_least=1,
        at_most=limits.MAX_BATCH,
    )
    gradient_accumulation_steps: int = option(
        1,
        "The number of micro-batches in each optimizer step.",
        at_least=1,
        at_most=limits.MAX_BATCH,
    )
    micro_batch_tokens: int | None = option(
        None,
        "For speed, join the micro-batches of a step up to this many tokens. 0 turns this off. If "
        "unset, a single process chooses it: on a GPU from the free memory, and on a CPU from the "
        "run's largest micro-batch.",
        at_least=0,
    )
    num_train_epochs: float = option(
        1.0, "The number of passes over the training data.", above=0, at_most=limits.MAX_STEPS
    )
    max_steps: int = option(
        -1,
        "If positive, the number of optimizer steps. It overrides `num_train_epochs`.",
        at_least=-1,
        at_most=limits.MAX_STEPS,
    )

    learning_rate: float = option(5e-5, "The peak learning rate.", at_least=0)
    lr_scheduler_type: str = option("linear", "The learning rate schedule.", _SCHEDULES)
    lr_scheduler_kwargs: JsonObject | None = option(
        None, 'Extra arguments for transformers\' scheduler, such as `{"min_lr": 1e-6}`.'
    )
    warmup_steps: int = option(
        0, "The number of steps of linear learning rate warm-up.", at_least=0
    )
    warmup_ratio: float = option(
        0.0,
        "The warm-up as a fraction of all steps. It applies when `warmup_steps` is 0.",
        at_least=0,
        at_most=1,
    )
    optim: str | None = option(
        None,
        "The optimizer. If unset, AdamW, fused if the device supports it.",
        tuple(OPTIMIZERS),
    )
    optim_args: str | None = option(
        None, "Further settings of the optimizer, such as `momentum=0.9,nesterov=true` for `sgd`."
    )
    optim_target_modules: list[str] | None = option(
        None,
        "The modules that `muon` or `apollo_adamw` updates, such as `mlp`. The others get AdamW. "
        "If unset or `all`, all except the embeddings and the output head.",
    )
    weight_decay: float = option(
        0.0,
        "The weight decay of all parameters except biases and norms.",
        at_least=0,
        at_most=limits.MAX_FACTOR,
    )
    adam_beta1: float = option(0.9, "AdamW's beta1.", at_least=0, below=1)
    adam_beta2: float = option(0.999, "AdamW's beta2.", at_least=0, below=1)
    adam_epsilon: float = option(1e-8, "AdamW's epsilon.", above=0)
    max_grad_norm: float = option(
        1.0, "Clip the gradient to this norm. 0 turns clipping off.", at_least=0
    )
    max_nonfinite_steps: int = option(
        3,
        "Stop training after this many consecutive steps with a NaN or infinite loss or gradient.",
        at_least=1,
    )

    token_weighting: str | None = option(
        None,
        "Weight each token's loss by the model's probability of it (`dft`), or by the entropy of "
        "its prediction (`eaft`). Evaluation reports the plain loss.",
        ("dft", "eaft"),
    )
    eaft_alpha: float = option(1.0, "The exponent of EAFT's weights.", at_least=0, at_most=100)

    use_galore: bool = option(
        False, "GaLore: train all weights, but keep the optimizer's state in a low-rank subspace."
    )
    galore_rank: int = option(128, "The rank of GaLore's subspace.", at_least=1)
    galore_target: list[str] | None = option(
        None,
        "The modules that use GaLore, such as `mlp`. If unset or `all`, all except the output "
        "head.",
    )
    galore_with_embedding: bool = option(
        False, "Use GaLore for the embeddings and the output head too."
    )
    galore_update_interval: int = option(
        200, "GaLore computes a new subspace every N steps.", at_least=1
    )
    galore_scale: float = option(
        1.0, "GaLore's updates are multiplied by this.", above=0, at_most=limits.MAX_FACTOR
    )
    galore_optim_per_parameter: bool = option(
        False, "Layer-wise GaLore: process and free each gradient as soon as it is computed."
    )

    device: str = option(
        "auto",
        "The device: `auto`, `cpu`, `gpu`, `cuda`, `mps`, `npu` or `xpu`, optionally with an "
        "index, as in `cuda:1`.",
        check=values.check_device_name,
    )
    bf16: bool = option(False, "Mixed precision with bfloat16. Trainable weights stay in float32.")
    fp16: bool = option(False, "Mixed precision with float16 and loss scaling.")
    pure_bf16: bool = option(
        False, "Keep the trainable weights, gradients and optimizer state in bfloat16 too."
    )
    fp16_opt_level: str = option(
        "O2",
        "With `bf16` or `fp16`, store frozen weights in 16 bits (`O2`) or in float32 (`O1`).",
        ("O1", "O2"),
    )
    scale_loss: float = option(32768.0, "The initial loss scale of `fp16`.", above=0)
    recompute: bool = option(
        False,
        "Gradient checkpointing: save memory by recomputing each layer's activations in the "
        "backward pass.",
    )
    fast_path: bool = option(
        True,
        "If false, turn off all of Sculler's speed-ups and run padded batches through the model's "
        "own code.",
    )

    evaluation_strategy: str | None = option(
        None,
        "When to evaluate during training. If unset, `steps` when `do_eval` is on.",
        _STRATEGIES,
    )
    eval_steps: float | None = option(
        None,
        "Evaluate every N steps. A value below 1 is a fraction of all steps. If unset, "
        "`logging_steps`.",
        above=0,
        check=values.check_count_or_fraction,
    )
    eval_on_start: bool = option(False, "Also evaluate before the first step.")
    eval_base_model: bool = option(
        True,
        "Score the model on at most 500 dev rows before the first step, and report the scores "
        "before and after tuning.",
    )
    metrics: list[str] | None = option(None, METRICS_HELP, parse=read_metrics)
    early_stopping_patience: int | None = option(
        None,
        "Stop after this many evaluations in a row without a better `metric_for_best_model`. It "
        "implies `load_best_model_at_end`.",
        at_least=1,
    )
    early_stopping_threshold: float = option(
        0.0, "For early stopping, a score is better only if it improves by more.", at_least=0
    )
    load_best_model_at_end: bool = option(
        False, "Save the weights with the best evaluation score as the final model."
    )
    metric_for_best_model: str | None = option(
        None,
        "The metric that picks the best model, such as `macro_f1`, `rougel` or `mmlu_acc`. If "
        "unset, `loss`.",
    )
    greater_is_better: bool | None = option(
        None,
        "Whether a higher `metric_for_best_model` is better. If unset, true except for losses and "
        "perplexities.",
    )
    eval_tasks: JsonObject | None = option(
        None,
        "Benchmarks to run on the model: their names, or the keys of `TaskArgument`, such as "
        '`{"task": "mmlu", "limit": 20}`.',
    )
    eval_tasks_strategy: str = option(
        "end",
        "Run `eval_tasks` only at the end (`end`), or also at every evaluation (`evaluation`).",
        ("end", "evaluation"),
    )

    save_strategy: str = option("steps", "When to save a checkpoint.", _STRATEGIES)
    save_steps: float = option(
        500,
        "Save a checkpoint every N steps. A value below 1 is a fraction of all steps.",
        above=0,
        check=values.check_count_or_fraction,
    )
    save_total_limit: int | None = option(
        None,
        "The number of checkpoints to keep. The newest and the best are always kept.",
        at_least=1,
    )
    save_dtype: str = option(
        "auto",
        "The dtype in which a full model is saved. `auto` is the original model's dtype, unless "
        "rounding to it would undo the fine-tuning.",
        ("auto", "float32", "bfloat16", "float16"),
    )
    resume_from_checkpoint: str | None = option(
        None,
        "Resume from this checkpoint folder, or from the newest checkpoint if `true`. With this "
        "key, the schedule may differ from the earlier run's.",
    )
    overwrite_output_dir: bool = option(
        False, "Remove the files of an earlier run from `output_dir`, and start again."
    )

    logging_strategy: str = option("steps", "When to log the training metrics.", _STRATEGIES)
    logging_steps: float = option(
        500,
        "Log every N steps. A value below 1 is a fraction of all steps.",
        above=0,
        check=values.check_count_or_fraction,
    )
    logging_first_step: bool = option(False, "Also log the first step.")
    disable_tqdm: bool = option(False, "Hide the progress bars.")
    report_to: list[str] | None = option(
        None, "The experiment trackers to send logs to.", ("none", "tensorboard", "wandb")
    )
    logging_dir: str | None = option(
        None, "The folder for TensorBoard's logs. If unset, `runs` in `output_dir`."
    )
    plot_loss: bool = option(False, "Save plots of the loss curves in `output_dir`.")
    run_name: str | None = option(
        None, "The name of the run in reports and trackers. If unset, the name of `output_dir`."
    )
    run_group: str | None = option(None, "A label that groups related runs in reports.")
    benchmark: bool = option(
        False, "Print the training speed in tokens per second, and do not save the final model."
    )
    autotuner_benchmark: bool = option(
        False,
        "Time 5 steps with random weights and examples padded to `max_length`. Nothing is saved.",
    )

    sharding: str | None = option(
        None,
        "ZeRO (FSDP) sharding: of the optimizer state (`stage1`), also the gradients (`stage2`), "
        "or also the weights (`stage3`). Add ` offload` to keep the shards in CPU memory.",
    )
    sharding_parallel_degree: int = option(
        -1,
        "The number of data parallel ranks that one copy of the model is sharded over, or -1 for "
        "all.",
        at_least=-1,
    )
    tensor_parallel_degree: int = option(
        -1,
        "Tensor parallelism: the number of ranks that each layer is split over.",
        at_least=-1,
        at_most=limits.MAX_PROCESSES,
    )
    pipeline_parallel_degree: int = option(
        -1,
        "Pipeline parallelism: the number of stages that the layers are divided into.",
        at_least=-1,
        at_most=limits.MAX_LAYERS,
    )
    world_size: int | None = option(
        None,
        "With `dry_run`, the number of processes to plan for.",
        at_least=1,
        at_most=limits.MAX_PROCESSES,
    )
    pipeline_parallel_config: str | None = option(
        None, "Accepted for PaddleNLP configs. It has no effect."
    )
    eval_accumulation_steps: int | None = option(
        None,
        "Accepted for PaddleNLP configs. It has no effect, because evaluation keeps no logits.",
    )
    unified_checkpoint: bool = option(
        True, "Accepted for PaddleNLP configs. Checkpoints are always safetensors files."
    )
    amp_master_grad: bool = option(
        True,
        "Accepted for PaddleNLP configs. Gradients always have the precision of their weights.",
    )
    dataloader_num_workers: int = option(
        0,
        "Accepted for PaddleNLP configs. It has no effect, because the data is tokenized before "
        "training.",
        at_least=0,
    )
    distributed_dataloader: bool = option(
        False,
        "Accepted for PaddleNLP configs. It has no effect, because every process reads the data "
        "itself.",
    )

    def _resolve(self) -> Iterator[str]:
        forced = _AUTOTUNER if self.autotuner_benchmark else {}
        self._overridden = [
            n for n in forced if self.is_non_default(n) and getattr(self, n) != forced[n]
        ]
        vars(self).update(forced)
        self._other_unused: Mapping[str, str] = {}
        self._given_strategy = self.evaluation_strategy is not None
        if not self._given_strategy:
            self.evaluation_strategy = "steps" if self.do_eval else "no"
        elif self.evaluation_strategy != "no" and not self.is_set("do_eval"):
            self.do_eval = True
        self.bf16 |= self.pure_bf16

        if self.bf16 and self.fp16:
            yield "fp16 is set together with bf16 or pure_bf16. Choose one."
        yield from super()._resolve()
        yield from parallel_faults(self)
        if self.world_size and not self.dry_run:
            yield "world_size is for dry_run. To start processes, set nproc_per_node or hostfile."
        if self.benchmark and self.resume_from_checkpoint:
            yield "benchmark times a run from its start. Remove resume_from_checkpoint."
        if self.global_batch > limits.MAX_BATCH:
            yield (
                f"A step would take {self.global_batch:,} examples, and the limit is "
                f"{limits.MAX_BATCH:,}. Lower per_device_train_batch_size or "
                "gradient_accumulation_steps."
            )
        yield from self.layout_faults(self.global_batch, self.parallel_dims)
        if self.max_steps == 0:
            yield "max_steps = 0: must be positive, or -1 to train for num_train_epochs."
        eval_is_off = self.is_set("do_eval") and not self.do_eval
        for name in ("load_best_model_at_end", "early_stopping_patience"):
            if getattr(self, name) and not self.evaluates_in_training and not eval_is_off:
                yield f"{name} needs scores: set evaluation_strategy to steps or epoch."
        if self.early_stopping_patience and not self.is_set("load_best_model_at_end"):
            self.load_best_model_at_end = self.evaluates_in_training
        yield from metric_faults(self.metrics)
        if self.metrics and self.stage_spec.rows not in ("conversations", "prompts"):
            yield f"stage {self.stage} takes no metrics. To score its result, use `sculler eval`."
        if self.metrics and self.parallel_dims.splits_model:
            yield self.parallel_dims.refusal("metrics", GENERATION_NEEDS_WHOLE_MODEL)
        yield from optimizer_faults(self)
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
        yield from self._score_faults(eval_is_off)

    def _score_faults(self, eval_is_off: bool) -> Iterator[str]:
        tasks = self.tasks
        scores = ["loss", *self.stage_spec.metrics, *TEXT_METRICS]
        scores += score_names(self.metrics or ())
        if tasks and self.eval_tasks_strategy == "evaluation":
            scores += tasks.score_names
            if not (self.evaluates_in_training or eval_is_off):
                yield "eval_tasks_strategy = 'evaluation' needs evaluation_strategy. Set it."
        # Only running a user's function shows which scores it gives.
        has_function = not METRIC_SCORES.keys() >= set(self.metrics or ())
        if self.best_metric not in scores and not has_function:
            yield (
                f"metric_for_best_model = {self.metric_for_best_model!r}: must be one of "
                f"{', '.join(scores)}. A task score needs its metric in metrics, and a "
                "benchmark's score needs eval_tasks_strategy: evaluation."
            )

    def micro_batch_faults(self, key: str, length: int) -> Iterator[str]:
        """Checks the size of micro-batches in which `key` gives every example this length."""
        for split, is_used in {"train": self.do_train, "eval": self.splits != ["train"]}.items():
            name = f"per_device_{split}_batch_size"
            if is_used and (tokens := length * getattr(self, name)) > limits.MAX_TOKENS:
                yield (
                    f"{key} x {name} gives a micro-batch {tokens:,} tokens, and the limit is "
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
        """The fields that are set, but have no effect in a run that only evaluates."""
        names = [
            field.name
            for field in fields(TrainingArguments)
            if field.name not in _USED_IN_EVALUATION
        ]
        implied = () if self._given_strategy else ("evaluation_strategy",)
        return [name for name in names if self.is_non_default(name) and name not in implied]

    def add_unused(self, reasons: Mapping[str, str]) -> None:
        """Adds keys of other classes or other tools to the run's warning about unused keys."""
        self._other_unused = {**self._other_unused, **reasons}

    def unused(self) -> Iterator[tuple[str, str]]:
        yield from self._other_unused.items()
        yield from [*super().unused(), *unused_parallel_keys(self)]
        reasons = UnusedReasons(_NEVER_NEEDED)
        reasons.unless(self.bf16 or self.fp16, "bf16 and fp16 are off", "fp16_opt_level")
        reasons.unless(self.fp16, "fp16 is off", "scale_loss")
        if not self.flag_overrides("max_steps", "num_train_epochs"):
            reasons.unless(self.max_steps < 0, "max_steps is set", "num_train_epochs")
        reasons.unless(not self.warmup_steps, "warmup_steps is set", "warmup_ratio")
        warms_up = self.lr_scheduler_type != "constant"
        reasons.unless(warms_up, "the schedule is constant", "warmup_steps", "warmup_ratio")
        is_adam = OPTIMIZERS[self.optim or "adamw_torch"].has_betas
        reasons.unless(
            self.optim in MATRIX_OPTIMIZERS, "optim is not Muon or APOLLO", "optim_target_modules"
        )
        reasons.unless(self.stage == "sft", "stage is not sft", "token_weighting")
        reasons.unless(self.token_weighting == "eaft", "token_weighting is not eaft", "eaft_alpha")
        reasons.unless(
            is_adam, f"optim is {self.optim}", "adam_beta1", "adam_beta2", "adam_epsilon"
        )
        reasons.unless("lion" not in (self.optim or ""), f"optim is {self.optim}", "adam_epsilon")
        reasons.unless(
            self.use_galore, "use_galore is off", *GALORE_FIELDS, "galore_optim_per_parameter"
        )
        reasons.unless(self.save_strategy == "steps", "save_strategy is not steps", "save_steps")
        by_steps = self.evaluation_strategy == "steps"
        reasons.unless(by_steps, "evaluation_strategy is not steps", "eval_steps")
        logs_by_steps = self.logging_strategy == "steps" or (by_steps and not self.eval_steps)
        reasons.unless(logs_by_steps, "logging_strategy is not steps", "logging_steps")
        reasons.unless(
            "tensorboard" in self.reporters, "tensorboard is not in report_to", "logging_dir"
        )
        ranking = ("metric_for_best_model", "greater_is_better")
        reasons.unless(self.evaluates_in_training, "nothing is evaluated while training", *ranking)
        reasons.unless(self.do_eval, "do_eval is off", *_NEED_EVALUATION, "eval_tasks_strategy")
        reasons.unless(self.do_eval or self.do_predict, "do_eval and do_predict are off", "metrics")
        patience = self.early_stopping_patience
        reasons.unless(patience, "early_stopping_patience is not set", "early_stopping_threshold")
        reasons.unless(self.eval_tasks, "eval_tasks is not set", "eval_tasks_strategy")
        if tasks := self.tasks:
            yield from ((f"{name} in eval_tasks", reason) for name, reason in tasks.unused())
        if self.evaluation_strategy != "no" and not self.do_eval:
            yield "evaluation_strategy", "do_eval is off"
        yield from reasons.of(self)
        yield from ((name, "autotuner_benchmark is on") for name in self._overridden)
