"""`--dry_run`: shows what a run would train on, and what it would take. No weights load."""

import dataclasses
import heapq
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from llm.arguments import DataArgument, ModelArgument, TrainingArguments
from llm.arguments.base import warn_unused
from llm.arguments.methods import unused_in_run
from llm.arguments.rewards import reward_kind
from llm.data import Examples, preview
from llm.data.batching.batches import Step
from llm.data.batching.steps import EpochSteps, MicroBatcher
from llm.data.batching.trees import ExampleGroup
from llm.data.examples import Example
from llm.data.preference.preview import show_preferences
from llm.data.stream import Stream
from llm.data.token_blocks import check_not_empty
from llm.display import print_sanitized
from llm.errors import Faults, InputError
from llm.modeling.devices import choose_device, total_memory
from llm.modeling.loading.builder import build_skeleton, origin_of
from llm.modeling.precision import choose_precision, dtype_name
from llm.modeling.runner import Runner
from llm.objectives.criterion import Criterion
from llm.parallel.plan import ParallelPlan
from llm.training.memory.check import MemoryCheck, ways_to_save
from llm.training.memory.estimate import estimate_memory
from llm.training.memory.token_budget import tree_room
from llm.training.preflight import collect_faults
from llm.training.rollouts.prompts import with_reply

DONE = "This was a dry run: no weights were loaded, and output_dir is untouched."
_SAMPLED_STEPS, _LARGEST_STEPS = 200, 20
_SEARCHED_STEPS, _SEARCHED_TREE_STEPS, _SEARCHED_EPOCHS = 100_000, 2_000, 20


def dry_run(model_args: ModelArgument, data_args: DataArgument, args: TrainingArguments) -> None:
    """Prints the report, even if the device or the output folder would stop the run here."""
    report(model_args, data_args, args, *collect_faults(model_args, data_args, args))


def report(
    model_args: ModelArgument,
    data_args: DataArgument,
    args: TrainingArguments,
    tokenizer: Any,
    splits: dict[str, Any],
    faults: Faults,
) -> None:
    if not splits:
        faults.raise_any()
    print_section("Config", show_config(model_args, data_args, args))
    if isinstance(stream := splits.get("train"), Stream):
        splits["train"] = stream.window(repeats=False)
        check_not_empty(splits["train"].account, "the first window")
        rows = splits["train"].account.read
        print_section("Scope", [f"lazy: the figures for train are of its first {rows:,} rows."])
    print_section("Examples", preview.show_examples(next(iter(splits.values())), tokenizer))
    print_section("Tokens in an example", preview.show_lengths(splits))
    if args.stage_spec.rows in ("pairs", "ratings"):
        print_section("Preferences", show_preferences(splits))
    if notes := list(_post_training_notes(args)):
        print_section("Not shown", notes)
    print_section("Rows", preview.show_rows(splits))
    if "train" in splits:
        with faults.gather():
            _plan(model_args, args, splits["train"])
    finish_dry_run(model_args, args, Faults(dict.fromkeys(faults)))


def _post_training_notes(args: TrainingArguments) -> Iterator[str]:
    if args.needs_only_prompts:
        yield "The examples' reply, x, stands for those that the model will sample."
    if args.samples_replies:
        yield "The memory estimate leaves out the KV cache of sampling."
    if args.stage == "distill" or "model" in map(reward_kind, args.reward_funcs or ()):
        yield "The memory estimate leaves out the weights of the teacher or the reward model."


def finish_dry_run(model_args: ModelArgument, args: TrainingArguments, faults: Faults) -> None:
    warn_unused(
        [*args.unused(), *model_args.unused(), *unused_in_run(model_args, args, args.do_train)]
    )
    faults.raise_any()
    print(DONE)


def print_section(title: str, lines: Iterable[str]) -> None:
    print_sanitized(title, *(f"  {line}" for line in lines), "")


def show_config(*groups: Any) -> Iterator[str]:
    """The keys that differ from their defaults, one to a line, and then the rest."""
    values = {key: (value, group) for group in groups for key, value in group.to_dict().items()}
    pairs = {key: f"{json.dumps(key)}: {json.dumps(v)}" for key, (v, _) in values.items()}
    changed = [key for key, (_, group) in values.items() if group.is_non_default(key)]
    yield from (pairs[key] for key in changed)
    line = "Defaults:"
    for key in [key for key in values if key not in changed]:
        if len(line) + len(pairs[key]) > 96:
            yield line
            line = " "
        line += f" {pairs[key]},"
    yield line.removesuffix(",")


def _plan(model_args: ModelArgument, args: TrainingArguments, train: Examples) -> None:
    device = planned_device(args)
    precision = choose_precision(args, device)
    skeleton = build_skeleton(model_args, precision, args.stage)
    precision = origin_of(skeleton).wider_precision or precision
    runner = (plan := ParallelPlan(skeleton, args)).runner(precision)
    padded = train.args.pad_to_max_length or args.autotuner_benchmark
    collator = Criterion(runner, args).collator(
        dataclasses.replace(train.args, pad_to_max_length=padded), True
    )
    sizes = (args.per_device_train_batch_size, args.gradient_accumulation_steps)
    steps = EpochSteps(
        train, MicroBatcher(collator, *sizes, world_size=args.parallel_dims.data), args.order_seed
    )
    if args.samples_replies:
        _plan_sampling(args, plan, runner, steps, device)
        return
    if steps.items.has_trees:
        room = tree_room(MemoryCheck(plan, runner, device, is_loaded=False))
        steps.batcher = dataclasses.replace(steps.batcher, tree_room=room)
    total = args.total_steps(len(steps))
    epochs = "" if train.args.lazy else f": {total / len(steps):.3g} epochs of {len(steps):,}"
    count = f"{total:,} steps{epochs}. A step is {steps.describe()}, on {args.processes} device(s)."
    print_section("Steps", [count, *_token_savings(steps, total), *runner.fallbacks])

    print_memory(plan, runner, _largest_steps(steps, total), device)


def _plan_sampling(
    args: TrainingArguments,
    plan: ParallelPlan,
    runner: Runner,
    rows: EpochSteps,
    device: torch.device,
) -> None:
    """Plans for the worst case: the longest prompt, with replies that all reach their limit."""
    in_epoch, size = len(rows), rows.describe()
    if args.stage == "grpo":
        prompts = args.global_batch // args.num_generations
        in_epoch = math.ceil(len(rows.items) / prompts) * args.num_iterations
        size = f"{prompts} prompts with {args.num_generations} replies each"
    total = args.total_steps(in_epoch)
    count = f"{total:,} steps: {total / in_epoch:.3g} epochs of {in_epoch:,}. A step is {size}."
    print_section("Steps", [count, *runner.fallbacks])
    length = int(rows.dataset.lengths.max())
    replies = [
        Example(*with_reply(np.full(length, number, np.int32), [0] * args.max_completion_length))
        for number in range(args.per_device_train_batch_size)
    ]
    print_memory(plan, runner, [rows.batcher.collator([[replies]])], device)


def planned_device(args: TrainingArguments) -> torch.device:
    try:
        return choose_device(args.device)
    except InputError:  # the run is planned for an accelerator that this machine lacks
        return torch.device("meta")


def print_memory(
    plan: ParallelPlan, runner: Runner, steps: Iterable[Step], device: torch.device
) -> None:
    args = plan.args
    if args.processes > 1:
        print_section("Mesh", plan.describe())
    parts = estimate_memory(plan, runner, list(steps), device.type == "cpu")
    lines = [f"{size / 2**30:7.2f} GiB  {name}" for name, size in parts.items()]
    peak, has = sum(parts.values()), total_memory(device)
    lines.append(f"{peak / 2**30:7.2f} GiB  in all" + (f", of {has / 2**30:.1f}" if has else ""))
    if device.type == "cpu" and args.device == "auto" and args.world_size:
        lines.append("This machine has no accelerator. For a GPU's figures, set device to cuda.")
    elif has and peak > has:
        ways = [*ways_to_save(args, runner), "a lower max_length"]
        if args.per_device_train_batch_size > 1:
            ways[:0] = ["a lower per_device_train_batch_size with more gradient_accumulation_steps"]
        lines.append(f"That will not fit. Try {' or '.join(ways)}.")
    where = args.device if device.type == "meta" else str(device)
    where = f"{where}, for each process at most" if args.processes > 1 else where
    print_section(
        f"Estimated peak memory on {where}, in {dtype_name(runner.precision.compute)}", lines
    )


def _micro_batches(steps: EpochSteps, number: int) -> list[Sequence[ExampleGroup]]:
    return steps.batcher.divide(steps.groups(number))


def _token_savings(steps: EpochSteps, total: int) -> Iterator[str]:
    numbers = range(0, total, -(-total // _SAMPLED_STEPS))
    tokens = padded = computed = shared = 0
    for number in numbers:
        for chosen in _micro_batches(steps, number):
            examples = (example for group in chosen for example in group.load())
            sizes = [len(sequence) for example in examples for sequence in example.split()]
            tokens, padded = tokens + sum(sizes), padded + max(sizes) * len(sizes)
        step = steps.step(number)
        computed += step.counts()[-1]
        shared += sum(b.tokens - int(b.use_counts.count_nonzero()) for b in step.batches)
        shared -= step.shared_prefix[0].length if step.shared_prefix else 0
    scope = "" if len(numbers) == total else f", in {len(numbers)} sampled steps"
    filler = computed - (tokens - shared)
    yield f"Batches padded to their longest example would compute {padded:,} tokens{scope}."
    if filler:
        yield f"  padding computed: {filler:,}"
    yield f"  padding saved: {max(padded - tokens - filler, 0):,}"
    yield f"  shared tokens saved: {shared:,}"
    yield f"  this run computes: {computed:,} ({computed / padded:.0%})"


def _largest_steps(steps: EpochSteps, total: int) -> Iterator[Step]:
    """The steps that have the largest micro-batches, by their tokens and by their longest row."""
    lengths = steps.dataset.lengths.tolist()
    # A tree's size is known only from its tokens, which take time to read.
    most = _SEARCHED_TREE_STEPS if steps.items.has_trees else _SEARCHED_STEPS
    sizes = []
    for number in range(min(total, most, _SEARCHED_EPOCHS * len(steps))):
        chosen = _micro_batches(steps, number)
        longest = max(lengths[m] for each in chosen for group in each for m in group.members)
        sizes.append((max(sum(group.tokens for group in each) for each in chosen), longest))
    numbers = {
        number
        for measure in zip(*sizes, strict=True)
        for number in heapq.nlargest(_LARGEST_STEPS, range(len(sizes)), key=measure.__getitem__)
    }
    return map(steps.step, sorted(numbers))
