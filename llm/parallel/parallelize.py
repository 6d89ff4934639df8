"""Chooses how this rank takes part in a run: with the whole model, or with a part of it."""

import torch

from llm.modeling.precision import Precision
from llm.parallel.data_parallel import DataParallel
from llm.parallel.plan import ParallelPlan
from llm.parallel.ranks import Ranks


def parallelize(
    plan: ParallelPlan, precision: Precision, device: torch.device, ranks: Ranks
) -> DataParallel:
    """Applies the plan to its model, in place, and returns what runs this rank's batches."""
    if plan.parallel_dims.splits_model:
        # FSDP and pipelining take a second to import, which a single process should not pay.
        from llm.parallel.model_parallel import ModelParallel

        parallel: DataParallel = ModelParallel(plan, precision, device, ranks)
    else:
        parallel = DataParallel(plan.runner(precision), ranks, plan.args)
    # All ranks must take the same path, so one failure counts for all.
    results = ranks.gather(parallel.check_fast_path())
    parallel.runner.accept(next((each for each in results if each.status == "failed"), results[0]))
    return parallel
