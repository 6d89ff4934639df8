"""The checks that need torch or a tokenizer, but no weights. All errors are reported at once."""

import copy
from collections.abc import Callable
from typing import Any

from llm.arguments import DataArgument, GenerateArgument, ModelArgument, TrainingArguments
from llm.arguments.optimizers import MATRIX_OPTIMIZERS
from llm.checkpoint.upload import check_system_prompt, check_upload
from llm.data.splits import read_splits
from llm.errors import Faults
from llm.evaluation.benchmarks.suite import BenchmarkSuite
from llm.evaluation.replies import ReplyEvaluation
from llm.inference.engine import context_length
from llm.modeling.data_checks import check_examples_fit
from llm.modeling.devices import choose_device
from llm.modeling.loading.builder import build_skeleton, load_tokenizer
from llm.modeling.loading.pretrained import load_config
from llm.modeling.loading.quantized import check_trainable, scheme_of
from llm.modeling.precision import Precision
from llm.parallel.plan import ParallelPlan
from llm.training.checkpointing import resuming
from llm.training.checkpointing.identity import run_identity
from llm.training.hf_arguments import check_schedule
from llm.training.memory.check import check_before_loading
from llm.training.optim.setup import galore_weights, hidden_matrices
from llm.training.post_training import check_post_training
from llm.training.records.output import RunOutput


def preflight(
    model_args: ModelArgument,
    data_args: DataArgument,
    args: TrainingArguments,
    output: RunOutput | None = None,
    sampling: GenerateArgument | None = None,
) -> tuple[Any, dict[str, Any]]:
    """Returns the tokenizer and the splits that the run needs, if all checks pass."""
    tokenizer, splits, faults = collect_faults(
        model_args, data_args, args, output=output, sampling=sampling
    )
    faults.raise_any()
    return tokenizer, splits


def check_settings(model_args: ModelArgument, args: TrainingArguments, faults: Faults) -> None:
    with faults.gather():
        check_schedule(args)
    with faults.gather():
        check_upload(model_args)


def collect_faults(
    model_args: ModelArgument,
    data_args: DataArgument,
    args: TrainingArguments,
    load: Callable[..., dict[str, Any]] = read_splits,
    output: RunOutput | None = None,
    sampling: GenerateArgument | None = None,
) -> tuple[Any, dict[str, Any], Faults]:
    faults = Faults()
    output = output or RunOutput("finetune", model_args, data_args, args)
    config = skeleton = tokenizer = start = None
    splits: dict[str, Any] = {}
    with faults.gather():
        choose_device(args.device)
    check_settings(model_args, args, faults)
    with faults.gather():
        start = resuming.check_output_dir(output, args)
    if (
        start
        and not data_args.template_date
        and (day := start.manifest["identity"].get("template_date"))
    ):
        data_args = copy.copy(data_args)  # `replace` would make every key count as set
        data_args.template_date = day
    with faults.gather():
        config = load_config(model_args)
        if args.do_train and not model_args.has_adapter:
            check_trainable(scheme_of(config), model_args)
        skeleton = build_skeleton(model_args, Precision(), args.stage)
        ParallelPlan(skeleton, args).runner(Precision())  # raises if the layout does not suit it
        if args.use_galore and args.do_train:
            galore_weights(skeleton, args)
        if args.optim in MATRIX_OPTIMIZERS and args.do_train:
            hidden_matrices(skeleton, args)
    if config is not None:
        with faults.gather():
            tokenizer = load_tokenizer(model_args)
            positions = None if skeleton is None else context_length(skeleton)
            stage = args.data_stage
            splits = load(data_args, tokenizer, args.splits, positions=positions, stage=stage)
            check_post_training(model_args, args, tokenizer, splits)
            check_system_prompt(model_args, tokenizer)
            if skeleton is not None:
                check_examples_fit(skeleton, splits)
            if data_args.eval_with_do_generation or args.metrics:
                for split in splits.keys() - {"train"}:
                    ReplyEvaluation(
                        splits[split], tokenizer, sampling or GenerateArgument(), args.metrics
                    )
    if tokenizer and skeleton is not None and args.tasks:
        with faults.gather():
            BenchmarkSuite(args.tasks, tokenizer).check_fit(context_length(skeleton))
    # A dry run may be for another machine's device, and has an estimate of its own.
    if "train" in splits and not (faults or args.dry_run):
        with faults.gather():
            check_before_loading(model_args, args, splits)
    if not args.autotuner_benchmark and "train" in splits and not faults:
        with faults.gather():
            identity = run_identity(args, splits["train"], splits.get("dev"))
            resuming.find_start(output, identity, args.resume_from_checkpoint)
    return tokenizer, splits, faults
