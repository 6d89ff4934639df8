"""Stops a run before its first step if its longest example would run out of memory later."""

import bisect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel

from llm.arguments import DataArgument, ModelArgument, TrainingArguments
from llm.arguments.scheduler import current_task
from llm.data import Examples
from llm.data.examples import Example
from llm.data.stream import Stream, first_examples
from llm.display import printable
from llm.errors import InputError
from llm.modeling.devices import choose_device, total_memory
from llm.modeling.loading.builder import build_skeleton, origin_of
from llm.modeling.precision import choose_precision
from llm.modeling.runner import Runner
from llm.parallel.plan import ParallelPlan
from llm.training.memory.estimate import activation_bytes, estimate_memory, scoring_bytes

# The max_length that the error suggests is a multiple of this.
_UNIT = 256
# The estimate is rough. A length that the user set gets the benefit of the doubt.
_SAFE_SHARE, _DOUBTFUL_SHARE = 0.9, 1.15
# The length from which `spare_tokens` extrapolates, and the share of the spare memory that it uses.
_PROBED, _SPARE_SHARE = 2048, 0.75
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class MemoryCheck:
    """Raises if the longest example would not fit. It only estimates, so it takes no memory."""

    def __init__(
        self, plan: ParallelPlan, runner: Runner, device: torch.device, is_loaded: bool
    ) -> None:
        self.plan, self.runner, self.on_cpu = plan, runner, device.type == "cpu"
        self.room = usable_memory(device)
        self._collate = runner.collator(DataArgument(), training=True)
        parts = estimate_memory(plan, runner, [self._collate([])], self.on_cpu)
        if is_loaded and self.on_cpu:  # the process's measured size includes the weights
            parts["weights"] -= sum(weight.nbytes for weight in runner.model.parameters())
        self.fixed = sum(parts.values())

    def __call__(self, data: Examples | Stream, is_trained: bool = True) -> None:
        examples = first_examples(data)
        if (length := int(examples.lengths.max(initial=0))) <= _UNIT:
            return
        learned = int(examples.column("supervised").max())
        share = _DOUBTFUL_SHARE if examples.args.is_set("max_length") else _SAFE_SHARE
        if (needed := self._needed(length, learned, is_trained)) <= share * self.room:
            return
        fitting = _UNIT * bisect.bisect(
            range(_UNIT, length, _UNIT),
            _SAFE_SHARE * self.room,
            key=lambda shorter: self._needed(shorter, learned, is_trained),
        )
        if examples.row_kind == "pairs":  # max_length limits the prompt with only one reply
            fitting //= 2
        if not fitting:  # the length is not the cause, so the first step will show it
            return
        part = max(examples.parts, key=lambda part: part.block.index["length"].max(initial=0))
        place = part.where(part.block.index[part.block.index["length"].argmax()])
        ways = " or ".join(ways_to_save(self.plan.args, self.runner)) if is_trained else ""
        raise InputError(
            f"{printable(place)} has {length:,} tokens. The run would take about "
            f"{needed / 2**30:.1f} GiB, and the device has {self.room / 2**30:.1f}. Set max_length "
            f"to {fitting}, which fits" + (f", or save memory with {ways}." if ways else ".")
        )

    def spare_tokens(self) -> int:
        """About how many tokens a micro-batch can have, with some memory left over."""
        short, long = (self._needed(n, n, is_trained=True) for n in (_PROBED, 2 * _PROBED))
        spare = _SAFE_SHARE * self.room - short
        # Rounded, so that a repeated run divides its steps alike although the free memory varies.
        return (1 + int(_SPARE_SHARE * spare / max(long - short, 1))) * _PROBED if spare > 0 else 0

    def _needed(self, length: int, learned: int, is_trained: bool) -> int:
        supervised = np.arange(length) >= max(length - learned, 1)
        step = self._collate([[[Example(np.zeros(length, np.int32), supervised)]]])
        measure = activation_bytes if is_trained else scoring_bytes
        return self.fixed + measure(self.plan, self.runner, step, self.on_cpu)


def check_before_loading(
    model_args: ModelArgument, args: TrainingArguments, splits: Mapping[str, Examples | Stream]
) -> None:
    if any(first_examples(data).lengths.max(initial=0) > _UNIT for data in splits.values()):
        device = choose_device(args.device)
        precision = choose_precision(args, device)
        skeleton = build_skeleton(model_args, precision, args.stage)
        plan, precision = (
            ParallelPlan(skeleton, args),
            origin_of(skeleton).wider_precision or precision,
        )
        check = MemoryCheck(plan, plan.runner(precision), device, is_loaded=False)
        for split, data in splits.items():
            check(data, is_trained=split == "train")


def ways_to_save(args: TrainingArguments, runner: Runner) -> Iterator[str]:
    if not args.recompute:
        yield "recompute"
    if not (args.bf16 or args.fp16):
        yield "bf16"
    if not isinstance(runner.model, PeftModel):
        yield "lora"


def usable_memory(device: torch.device) -> int:
    """The bytes that this process can hold on the device."""
    total = total_memory(device) or 0
    if device.type == "cpu":
        with suppress(OSError, ValueError):  # it reads "max" where there is no limit
            total = min(total, int(_CONTAINER_LIMIT.read_text()))
        return total // (current_task().local_count or 1)
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return total
