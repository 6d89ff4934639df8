"""Chooses the dtype that a fully tuned model is saved in, and rounds its weights to it.

That happens as training ends, so every later score is that of the model as it is saved.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from llm.arguments import DataArgument
from llm.data.examples import Example
from llm.data.stream import Stream
from llm.evaluation.heldout_loss import score_batches
from llm.modeling.stochastic_rounding import (
    MAX_LOST_SHARE,
    round_stochastically,
    wider_dtype_warning,
)
from llm.parallel.data_parallel import DataParallel
from llm.parallel.weight_shard import local_tensor

# A change in loss this small is no reason to double a model's size.
_NOISE = 1e-4
_PROBE_TOKENS, _PROBE_ROWS = 4096, 64
# A quarter of fp16's range, since other text will give larger activations than the probe's.
_SAFE_IN_FP16 = 2.0**14


class FinalRounding:
    """Build it while the model still has its starting weights. Every rank calls it."""

    def __init__(
        self, share: DataParallel, train: Any, dtype: torch.dtype, may_widen: bool
    ) -> None:
        """With `may_widen`, `dtype` is the source's, and a wider one may take its place."""
        self.share, self.dtype, self.fallback = share, dtype, ""
        self.probe: list[Example] = []
        # A run that computes in the source's dtype has never had a finer model to lose.
        may_lose = share.runner.precision.compute != dtype and dtype.itemsize == 2
        if may_widen and may_lose:
            self.probe = _probe(train.head if isinstance(train, Stream) else train)
            self.first_loss = self._loss()

    @property
    def changes_weights(self) -> bool:
        """The same on every rank, whichever layers it has."""
        return self.dtype.itemsize < self.share.runner.precision.trainable.itemsize

    def apply(self) -> None:
        """Afterwards `dtype` holds each weight exactly, and `fallback` says if it had to change."""
        if not self.changes_weights:
            return
        if not self.probe:
            self._round(self.dtype)
            return
        source = self.dtype
        with _largest_activations(self.share.runner.model) as peaks:
            tuned = self._loss()
        peaks += [w.abs().max() for w in map(local_tensor, self.share.trained) if w.numel()]
        is_safe = all(self.share.ranks.gather(all(peak < _SAFE_IN_FP16 for peak in peaks)))
        allowed = max(MAX_LOST_SHARE * abs(self.first_loss - tuned), _NOISE)
        for dtype in dict.fromkeys([source, torch.float16] if is_safe else [source]):
            # On the host, since the gradients may never have needed this much of the device.
            kept = [local_tensor(weight).to("cpu", copy=True) for weight in self.share.trained]
            self._round(dtype)
            if self._loss() - tuned <= allowed:
                self.dtype = dtype
                break
            for weight, exact in zip(self.share.trained, kept, strict=True):
                local_tensor(weight).copy_(exact)
            del kept
        else:
            self.dtype = torch.float32
        if self.dtype != source:
            weights = sum(weight.numel() for weight in self.share.full_model.parameters())
            self.fallback = wider_dtype_warning(source, self.dtype, weights, "tuning's gain")

    def _round(self, dtype: torch.dtype) -> None:
        for piece in self.share.weight_shards:
            weight = local_tensor(piece.weight)
            if weight.dtype != torch.float32:
                continue
            if piece.weight.requires_grad:
                place = piece.shape, piece.offsets
                weight.copy_(round_stochastically(weight, dtype, piece.name, *place))
            else:
                weight.copy_(weight.to(dtype))

    def _loss(self) -> float:
        collate = self.share.runner.collator(DataArgument(), training=False)
        batches = (batch for example in self.probe for batch in collate([[[example]]]).batches)
        return score_batches(self.share, batches).quality()["loss"]


def _probe(examples: Any) -> list[Example]:
    """Rows from all over the training data."""
    probe, tokens = [], 0
    for number in range(0, len(examples), -(-len(examples) // _PROBE_ROWS)):
        probe.append(examples.example(number))
        if (tokens := tokens + len(probe[-1])) >= _PROBE_TOKENS:
            break
    return probe


@contextmanager
def _largest_activations(model: Any) -> Iterator[list[Tensor]]:
    """Of all that goes into or out of a module that has weights."""
    peaks: list[Tensor] = []

    def watch(module: Any, inputs: tuple[Any, ...], output: Any) -> None:
        found = (x for x in (*inputs, output) if torch.is_tensor(x) and x.is_floating_point())
        peaks.extend(x.abs().max() for x in found if x.numel())

    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(module.register_forward_hook(watch))
        yield peaks
