"""The token budget: how large a step's micro-batches may get when they are merged.

A GPU waits for the host unless a micro-batch has thousands of tokens, and a CPU reads every weight
once for each micro-batch. The gradient does not depend on how a step is divided.
"""

import torch

from llm.arguments import TrainingArguments
from llm.data.batching.steps import EpochSteps, StepSource
from llm.modeling.runner import Runner
from llm.modeling.structure import rope_rescaling_length
from llm.parallel.plan import ParallelPlan
from llm.training.memory.check import MemoryCheck
from llm.training.memory.estimate import tokens_that_fit

# By estimate, this many tokens keep an H100 busy even with a 0.5B model.
MAX_DEFAULT_BUDGET = 8192
# The share to use of the memory that gradients and optimizer leave free, since estimates are rough.
_USED_SHARE = 0.5
# A CPU gains nothing from a larger micro-batch. Its budget is read from so many of the first steps.
_MAX_CPU_BUDGET, _SAMPLED_STEPS = 2048, 100


def why_not_joined(runner: Runner, args: TrainingArguments, pads: bool) -> str | None:
    """Why joining micro-batches would change the result or gain nothing, if it would."""
    if not runner.flat or pads:
        return "the batches are padded"
    if runner.has_balancing_loss:
        return "the experts' balancing loss depends on the micro-batch"
    if rope_rescaling_length(runner.config) is not None:
        return "this RoPE scaling depends on the micro-batch's longest example"
    if args.parallel_dims.pipeline > 1:
        return "a pipeline needs its micro-batches to keep its stages busy"
    return None


def may_retry(args: TrainingArguments) -> bool:
    """Whether a step that runs out of memory can start again. Other ranks would not wait."""
    return args.processes == 1 and not args.galore_optim_per_parameter


def default_budget(
    runner: Runner, args: TrainingArguments, steps: StepSource, earlier: int | None
) -> int:
    """The budget of a run that sets none, where 0 is off. `earlier` is its checkpoint's."""
    device = runner.device
    if args.parallel_dims.splits_model or not may_retry(args):
        return 0
    if device.type == "cpu":
        # A host that runs out of memory ends the process, so no micro-batch may get larger.
        largest = _largest_micro_batch(steps)
        return largest if earlier is None else min(largest, earlier)
    if device.type != "cuda":
        return 0
    if earlier is not None:
        return earlier
    if runner.is_recurrent:  # the estimate does not know what a scan keeps for its backward pass
        return 0
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + cached
    fitting = tokens_that_fit(ParallelPlan(runner.model, args), runner, free)
    return min(int(_USED_SHARE * fitting) // 256 * 256, MAX_DEFAULT_BUDGET)


def _largest_micro_batch(steps: StepSource) -> int:
    """The tokens in the largest micro-batch of the first steps. 0 if there is nothing to join.

    It does not depend on the run's length, so that a run that is extended divides its steps alike.
    """
    if not isinstance(steps, EpochSteps) or steps.batcher.accumulation == 1:
        return 0
    largest = 0
    for number in range(min(len(steps), _SAMPLED_STEPS)):
        largest = max(largest, steps.batcher.step(steps.groups(number)).largest)
        if largest >= _MAX_CPU_BUDGET:
            return _MAX_CPU_BUDGET
    return largest


def tree_room(check: MemoryCheck, earlier: int | None = None) -> int:
    """The tokens up to which the tree of a long conversation may stay in one micro-batch.

    A retry is not enough to make that safe, since a host that runs out of memory ends the process.
    A resumed run keeps its checkpoint's value, `earlier`, so that it divides its steps alike.
    """
    args = check.plan.args
    if args.micro_batch_tokens is not None or not may_retry(args):
        return 0
    if why_not_joined(check.runner, args, pads=False):
        return 0
    if earlier is None:
        return check.spare_tokens()
    return min(earlier, check.spare_tokens()) if check.on_cpu else earlier
