"""The token budget: how large a step's micro-batches may get when they are merged.

A GPU waits for the host unless a micro-batch has thousands of tokens, and the gradient does not
depend on how a step is divided.
"""

import torch

from llm.arguments import TrainingArguments
from llm.modeling.runner import Runner
from llm.modeling.structure import rope_rescaling_length
from llm.parallel.plan import ParallelPlan
from llm.training.memory.check import MemoryCheck
from llm.training.memory.estimate import tokens_that_fit

# By estimate, this many tokens keep an H100 busy even with a 0.5B model.
MAX_DEFAULT_BUDGET = 8192
# The share to use of the memory that gradients and optimizer leave free, since estimates are rough.
_USED_SHARE = 0.5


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


def default_budget(runner: Runner, args: TrainingArguments, earlier: int | None) -> int:
    """Chosen from the GPU's free memory, unless a checkpoint has an `earlier` one. 0 is off."""
    device = runner.device
    if device.type != "cuda" or args.parallel_dims.splits_model or not may_retry(args):
        return 0
    if earlier:
        return earlier
    if runner.is_recurrent:  # the estimate does not know what a scan keeps for its backward pass
        return 0
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + cached
    fitting = tokens_that_fit(ParallelPlan(runner.model, args), runner, free)
    return min(int(_USED_SHARE * fitting) // 256 * 256, MAX_DEFAULT_BUDGET)


def tree_room(check: MemoryCheck) -> int:
    """The tokens up to which the tree of a long conversation may stay in one micro-batch.

    A retry is not enough to make that safe, since a host that runs out of memory ends the process.
    """
    args = check.plan.args
    if args.micro_batch_tokens is not None or not may_retry(args):
        return 0
    return 0 if why_not_joined(check.runner, args, pads=False) else check.spare_tokens()
