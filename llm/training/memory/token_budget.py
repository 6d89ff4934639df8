"""How many tokens a step's micro-batches are joined up to.

A GPU waits for the host unless a micro-batch has thousands of tokens, and the gradient does not
depend on how a step is divided.
"""

import torch

from llm.arguments import TrainingArguments
from llm.modeling.runner import Runner
from llm.modeling.structure import rope_rescaling_length
from llm.parallel.plan import ParallelPlan
from llm.training.memory.estimate import tokens_that_fit

# By estimate, so many tokens keep an H100 busy even with a model of 0.5B.
MAX_DEFAULT_BUDGET = 8192
# Of the free memory that the gradients and the optimizer leave. The estimate is rough.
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
    """From the GPU's free memory, unless the run had a budget `earlier`. 0 joins nothing."""
    device = runner.device
    if device.type != "cuda" or args.parallel_dims.splits_model or not may_retry(args):
        return 0
    if earlier:
        return earlier
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + cached
    fitting = tokens_that_fit(ParallelPlan(runner.model, args), runner, free)
    return min(int(_USED_SHARE * fitting) // 256 * 256, MAX_DEFAULT_BUDGET)
