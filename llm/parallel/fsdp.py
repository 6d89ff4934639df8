"""ZeRO stages 1 to 3 on torch's FSDP2. Each shards the master weights and the optimizer state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

from llm.arguments.parallel_dims import ParallelDims
from llm.modeling.runner import Runner


class Fsdp:
    def __init__(self, runner: Runner, parallel_dims: ParallelDims, mesh: Any) -> None:
        self.zero_stage, self.units = parallel_dims.zero_stage, list[Any]()
        self._has_run = False
        compute = runner.precision.compute
        self.settings: dict[str, Any] = {
            "mesh": mesh["replica", "shard"]
            if parallel_dims.data > parallel_dims.data_shards
            else mesh["shard"],
            "mp_policy": MixedPrecisionPolicy(compute, torch.float32, cast_forward_inputs=False),
        }
        if parallel_dims.offload:
            self.settings["offload_policy"] = CPUOffloadPolicy(runner.device.type != "cpu")
        # A pipeline would gather each layer again for every micro-batch.
        self.reshards_after_forward = parallel_dims.zero_stage == 3 and parallel_dims.pipeline == 1

    def shard(self, modules: Sequence[nn.Module], is_root: bool = False) -> None:
        """Makes these modules one FSDP unit. A root unit takes all weights that are left."""
        reshards = self.reshards_after_forward and not is_root
        unsharded = {weight for module in modules for weight in module.parameters()}
        fully_shard(list(modules), reshard_after_forward=reshards, **self.settings)
        for weight in unsharded.difference(*(module.parameters() for module in modules)):
            weight.data = weight.new_empty(0)  # the loader still refers to it
        unit: Any = modules[0]
        # The loss is divided by the whole step's tokens already, so gradients are summed.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        self.units.append(unit)
        if is_root:
            unit.register_forward_pre_hook(lambda *_: setattr(self, "_has_run", True))

    def before_batch(self, is_last: bool) -> None:
        """Sets what stays unsharded during a step: gradients in ZeRO-1, weights in ZeRO-1 and 2."""
        for unit in self.units:
            unit.set_requires_gradient_sync(is_last or self.zero_stage > 1, recurse=False)
            unit.set_requires_all_reduce(is_last, recurse=False)  # among replicas
            unit.set_reshard_after_backward(is_last or self.zero_stage == 3, recurse=False)

    @contextmanager
    def gathering_layers(self) -> Iterator[None]:
        """Gathers every unit below the root, and keeps it so: forward passes then send nothing."""
        layers: list[Any] = self.units[:-1]
        for unit in layers:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        try:
            yield
        finally:
            for unit in layers:
                unit.set_reshard_after_forward(self.reshards_after_forward, recurse=False)

    def release(self) -> None:
        """Reshards the weights. Without a backward pass they would stay gathered, and go stale."""
        for unit in self.units:
            unit.reshard()

    def reset(self) -> None:
        """Like `release`, but also after a pass that an exception has cut short."""
        # Only recent versions of torch have this method, and it fails before the first pass.
        if self._has_run and hasattr(self.units[-1], "reset_iter_state"):
            self.units[-1].reset_iter_state()
        self.release()
