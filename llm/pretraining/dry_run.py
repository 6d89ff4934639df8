"""`--dry_run`: the model, the data, the steps and the memory of a run. No weights load."""

from collections.abc import Iterator

import numpy as np
import torch

from llm.data.batching.batches import Step
from llm.errors import Faults
from llm.modeling.precision import choose_precision
from llm.modeling.tuners.qlora import count_parameters
from llm.parallel.plan import ParallelPlan
from llm.pretraining.preflight import PreparedRun
from llm.pretraining.steps import WindowCollator
from llm.pretraining.throughput import flops_per_token
from llm.training.dry_run import (
    finish_dry_run,
    planned_device,
    print_memory,
    print_section,
    show_config,
)


def dry_run(prepared: PreparedRun) -> None:
    run, args = prepared.run, prepared.run.training
    device, length = planned_device(args), run.corpus.max_seq_length
    precision = choose_precision(args, device)
    model = prepared.build(precision, torch.device("meta"))
    config, flops = model.config.get_text_config(), flops_per_token(model, length)
    shape = f"{config.num_hidden_layers} layers of width {config.hidden_size:,}"
    start = "from its weights" if run.model.continue_training else "from scratch"
    print_section("Config", show_config(*run))
    print_section(
        "Model",
        [
            f"{count_parameters(model):,} parameters, {start}",
            f"{config.model_type}: {shape}, and a vocabulary of {config.vocab_size:,}",
            *prepared.fallbacks,
        ],
    )
    ramp = run.schedule.ramp(args)
    tokens = (samples := ramp.consumed(max(args.max_steps, 0))) * length
    if prepared.splits:
        print_section("Data", _data(prepared, samples))
    if args.do_train:
        rising = f"from {len(ramp.samples(0)):,} over {ramp.steps:,} steps to"
        batch_size = f"{rising if ramp.steps else 'of'} {ramp.full:,}"
        print_section(
            "Steps",
            [
                f"{args.max_steps:,} steps, with a batch {batch_size} samples",
                f"{samples:,} samples, {tokens:,} tokens, {tokens * flops:.3g} FLOP",
            ],
        )
        runner = (plan := ParallelPlan(model, args)).runner(precision)
        collate = WindowCollator(run.corpus, runner.flat, runner.prefix, None)
        batch = collate([[np.zeros(length + 1, np.int64)]] * args.per_device_train_batch_size)
        print_memory(plan, runner, [Step([batch])], device)
    finish_dry_run(model.sculler_origin.args, args, Faults())


def _data(prepared: PreparedRun, samples: int) -> Iterator[str]:
    for split, corpus in prepared.splits.items():
        is_train = split == "train"
        scored = f"of {corpus.total:,} are scored at the end"
        yield f"{split}: {len(corpus):,} samples {'in a pass' if is_train else scored}"
        for name, part in corpus.summary()["data_sets"].items():
            passes = f", {samples * part['share'] / part['examples']:.3g} passes"
            yield (
                f"  {name}: {part['documents']:,} documents, {part['tokens']:,} tokens, "
                f"{part['share']:.1%} of the samples{passes if is_train else ''}"
            )
