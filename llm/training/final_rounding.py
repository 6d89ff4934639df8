"""Chooses the dtype that a fully tuned model is saved in, and rounds its weights to it.

This happens when training ends, so every later score is that of the model as it is saved.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from llm.data.examples import Example
from llm.data.stream import first_examples
from llm.evaluation.heldout_loss import mean_loss
from llm.modeling.precision import dtype_name
from llm.modeling.stochastic_rounding import (
    MAX_LOST_SHARE,
    round_stochastically,
    wider_dtype_warning,
)
from llm.parallel.data_parallel import DataParallel
from llm.parallel.weight_shard import local_tensor
from llm.training.reference import Reference

# A change in loss this small is no reason to double a model's size.
_NOISE = 1e-4
_PROBE_TOKENS, _PROBE_ROWS = 4096, 64
# A quarter of fp16's range, since other text will give larger activations than the probe's.
_SAFE_IN_FP16 = 2.0**14


class FinalRounding:
    """Build it while the model still has its starting weights. Every rank calls it."""

    def __init__(
        self,
        parallel: DataParallel,
        train: Any,
        dtype: torch.dtype,
        may_widen: bool,
        reference: Reference,
    ) -> None:
        """With `may_widen`, `dtype` is the base model's, and is widened if it loses the tuning."""
        self.parallel, self.dtype, self.fallback = parallel, dtype, ""
        self.probe: list[Example] = []
        # A run that computes in the saved dtype never saw more precise weights to lose.
        may_lose = parallel.runner.precision.compute != dtype and dtype.itemsize == 2
        # Prompts alone have no loss that would show what rounding loses, so it is not risked.
        if may_widen and may_lose and parallel.criterion.objective.args.needs_only_prompts:
            self.dtype = parallel.runner.precision.trainable
            self.fallback = (
                f"The model is saved in {dtype_name(self.dtype)}, since rounding it to "
                f"{dtype_name(dtype)} could undo its small updates. To round it, set save_dtype."
            )
        elif may_widen and may_lose:
            self.probe = _probe(first_examples(train))
            reference.add(self.probe)
            self.first_loss = mean_loss(self.parallel, self.probe)

    @property
    def changes_weights(self) -> bool:
        """The same on every rank, whichever layers it has."""
        return self.dtype.itemsize < self.parallel.runner.precision.trainable.itemsize

    def apply(self) -> None:
        """Rounds the weights to `dtype`. If that had to be widened, `fallback` explains why."""
        if not self.changes_weights:
            return
        if not self.probe:
            self._round(self.dtype)
            return
        source = self.dtype
        with _largest_activations(self.parallel.runner.model) as peaks:
            tuned = mean_loss(self.parallel, self.probe)
        peaks += [w.abs().max() for w in map(local_tensor, self.parallel.trained) if w.numel()]
        is_safe = all(self.parallel.ranks.gather(all(peak < _SAFE_IN_FP16 for peak in peaks)))
        allowed = max(MAX_LOST_SHARE * abs(self.first_loss - tuned), _NOISE)
        for dtype in dict.fromkeys([source, torch.float16] if is_safe else [source]):
            # The copy is on the host, since the device may have no room for it.
            kept = [local_tensor(weight).to("cpu", copy=True) for weight in self.parallel.trained]
            self._round(dtype)
            if mean_loss(self.parallel, self.probe) - tuned <= allowed:
                self.dtype = dtype
                break
            for weight, exact in zip(self.parallel.trained, kept, strict=True):
                local_tensor(weight).copy_(exact)
            del kept
        else:
            self.dtype = torch.float32
        if self.dtype != source:
            weights = sum(weight.numel() for weight in self.parallel.full_model.parameters())
            self.fallback = wider_dtype_warning(source, self.dtype, weights, "tuning's gain")

    def _round(self, dtype: torch.dtype) -> None:
        for shard in self.parallel.weight_shards:
            weight = local_tensor(shard.weight)
            if weight.dtype == torch.float32 and shard.weight.requires_grad:
                weight.copy_(
                    round_stochastically(weight, dtype, shard.name, shard.shape, shard.offsets)
                )
            elif weight.dtype == torch.float32:
                weight.copy_(weight.to(dtype))


def _probe(examples: Any) -> list[Example]:
    """A small, evenly spaced sample of the training data."""
    probe, tokens = [], 0
    for number in range(0, len(examples), -(-len(examples) // _PROBE_ROWS)):
        probe.append(examples.example(number))
        if (tokens := tokens + len(probe[-1])) >= _PROBE_TOKENS:
            break
    return probe


@contextmanager
def _largest_activations(model: Any) -> Iterator[list[Tensor]]:
    """Collects the largest absolute input and output of each module that has weights."""
    peaks: list[Tensor] = []

    def watch(module: Any, inputs: tuple[Any, ...], output: Any) -> None:
        found = (x for x in (*inputs, output) if torch.is_tensor(x) and x.is_floating_point())
        peaks.extend(x.abs().max() for x in found if x.numel())

    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(module.register_forward_hook(watch))
        yield peaks
