"""Pipeline parallelism: torch's 1F1B schedules, over chunks of the model's own forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.nn import functional as F

from llm.data.batching.batches import Batch
from llm.modeling.runner import Runner
from llm.parallel.plan import ParallelPlan


class ModelChunk(nn.Module):
    """Consecutive layers that one rank runs. Under FSDP, calling it gathers their weights."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(modules)
        self.work: Callable[..., Tensor] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.work(*args, **kwargs) if self.work else args[0]()


class Pipeline:
    """Every stage has the step's batches, so only hidden states are sent between stages.

    A schedule's buffers have a fixed length. States are padded to it for sending, and the padding
    is removed before any computation.
    """

    def __init__(
        self,
        plan: ParallelPlan,
        runner: Runner,
        chunks: dict[int, ModelChunk],
        group: Any,
        dtype: torch.dtype,
    ) -> None:
        self.plan, self.runner, self.chunks, self.group = plan, runner, chunks, group
        self.dtype, self.last = dtype, len(plan.chunks) - 1
        self.sequence_shards = plan.parallel_dims.tensor if plan.sequence_parallel else 1
        self.buffer_length, self.weight = 0, 1.0
        self.batches: Sequence[Batch] = ()
        self.outputs: list[Any] = []
        self.last_stage: Callable[[Batch], Any]
        self._schedule: tuple[Any, Any] = (None, None)
        for number, chunk in chunks.items():
            chunk.work = self._work(number)

    def run(
        self,
        batches: Sequence[Batch],
        last_stage: Callable[[Batch], Any],
        weight: float | None = None,
    ) -> list[Any]:
        """Sends the batches through all stages. Their number must be a multiple of the stages'.

        `last_stage` runs the last chunk's forward pass. That stage returns its results, and the
        others an empty list. With a `weight`, each result is a loss, and `weight` times it is
        backpropagated.
        """
        count, longest = len(batches), max(batch.input_ids.numel() for batch in batches)
        if (needed := longest // self.sequence_shards) > self.buffer_length:
            self.buffer_length = needed + needed // 8 * bool(self.buffer_length)  # room to grow
        self.batches, self.last_stage, self.weight = batches, last_stage, weight or 1.0
        self.outputs = []
        if self._schedule[0] != (key := (count, self.buffer_length, weight is not None)):
            self._schedule = (None, None)  # frees the old buffers before new ones are allocated
            self._schedule = (key, self._build(count, weight is not None))
        placeholder = torch.zeros(count, device=self.runner.device)
        with self.runner.active(), torch.set_grad_enabled(weight is not None):
            inputs = [placeholder] if 0 in self.chunks else []
            self._schedule[1].step(*inputs, target=placeholder, number=torch.arange(count))
        return self.outputs

    def _build(self, count: int, trains: bool) -> Any:
        device, shape = self.runner.device, (1, self.buffer_length, self.runner.config.hidden_size)
        states = torch.empty(shape, dtype=self.dtype, device="meta", requires_grad=trains)
        result = torch.empty(1, device="meta", requires_grad=trains)
        stages = [
            PipelineStage(
                chunk,
                number,
                self.last + 1,
                device,
                input_args=states if number else torch.empty(1, device="meta"),
                output_args=result if number == self.last else states,
                group=self.group,
            )
            for number, chunk in self.chunks.items()
        ]
        loss = (lambda output, _: output.sum() * self.weight) if trains else None
        if len(stages) == 1:
            return Schedule1F1B(stages[0], count, loss, scale_grads=False)
        return ScheduleInterleaved1F1B(list(stages), count, loss, scale_grads=False)

    def _work(self, chunk: int) -> Callable[..., Tensor]:
        def work(received: Tensor, number: Tensor) -> Tensor:
            runner = self.runner
            batch = self.batches[int(number)].to(runner.device)
            length = batch.input_ids.numel() // self.sequence_shards
            with self._only(chunk, received[:, :length] if chunk else None):
                if chunk < self.last:
                    with runner.precision.autocast(runner.device):
                        states = runner.outputs(batch).last_hidden_state
                    return F.pad(states.to(self.dtype), (0, 0, 0, self.buffer_length - length))
                output = self.last_stage(batch)
            trains = torch.is_grad_enabled()
            self.outputs.append(output.detach() if trains else output)
            return output.reshape(1).clone() if trains else torch.zeros(1, device=runner.device)

        return work

    @contextmanager
    def _only(self, chunk: int, received: Tensor | None) -> Iterator[None]:
        """Makes the decoder skip all other chunks, so that the model's own forward pass is used."""
        decoder, own = self.plan.core.get_decoder(), self.plan.chunks[chunk]
        layers = (
            layer if number in own else _Skipped(layer, received if number < own.start else None)
            for number, layer in enumerate(decoder.layers)
        )
        parts: dict[str, nn.Module] = {"layers": nn.ModuleList(layers)}
        if chunk:
            parts["embed_tokens"] = _Skipped(decoder.embed_tokens, received)
        if chunk < self.last:
            parts["norm"] = _Skipped(decoder.norm, None)
        with patch.dict(decoder._modules, parts):
            yield


class _Skipped(nn.Module):
    """Replaces another chunk's module. Returns the states that were received, or its input."""

    def __init__(self, module: nn.Module, received: Tensor | None) -> None:
        super().__init__()
        self.received, self.attention_type = received, getattr(module, "attention_type", None)

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        return x if self.received is None else self.received
