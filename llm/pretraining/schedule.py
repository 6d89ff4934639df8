"""The learning rate: a linear warm-up, and a linear or cosine fall to a floor."""

import math
from collections.abc import Callable

from llm.arguments import TrainingArguments
from llm.arguments.commands.pretrain import DECAYING_SCHEDULES, ScheduleArgument


def lr_factor(
    args: TrainingArguments, schedule: ScheduleArgument, decoupled: bool = False
) -> Callable[[int], float] | None:
    """The share of the peak rate after so many steps. None for a schedule of transformers' own.

    With `decoupled`, it is the share of `decoupled_lr`.
    """
    if args.lr_scheduler_type not in (*DECAYING_SCHEDULES, "constant_with_warmup"):
        return None
    # Under a ramp, steps and samples are not in proportion.
    clock: Callable[[int], int] = schedule.ramp(args).consumed if schedule.counts_samples else int
    end = clock(schedule.decay_steps) if schedule.decay_steps else schedule.decay_samples
    length = schedule.train_samples or clock(args.max_steps)
    end = end or length
    share = args.warmup_ratio * length or (schedule.lr_warmup_fraction or 0) * end
    warmup = schedule.warmup_samples or clock(args.warmup_steps) or math.ceil(share)
    peak, least = args.learning_rate, schedule.min_learning_rate
    if decoupled and schedule.decoupled_lr:
        peak = schedule.decoupled_lr
        least = least if schedule.decoupled_min_lr is None else schedule.decoupled_min_lr
    floor = min(least / peak, 1.0) if peak else 0.0

    def factor(steps: int) -> float:
        if (now := clock(steps)) < warmup:
            return now / warmup
        if args.lr_scheduler_type not in DECAYING_SCHEDULES:
            return 1.0
        done = min((now - warmup) / max(end - warmup, 1), 1)
        left = (
            1 - done if args.lr_scheduler_type == "linear" else (1 + math.cos(math.pi * done)) / 2
        )
        return floor + (1 - floor) * left

    return factor
