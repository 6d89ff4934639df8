"""Pipeline parallelism: torch's 1F1B schedules, over chunks of the model's own forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.nn import functional as F

from llm.data.batching.batches import Batch
from llm.modeling.runner import Runner
from llm.parallel.plan import ParallelPlan


class ModelChunk(nn.Module):
    """The modules that a rank runs in one go. Under sharding, calling it gathers their weights."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(modules)
        self.work: Callable[..., Tensor] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.work(*args, **kwargs) if self.work else args[0]()


class Pipeline:
    """Every stage has the step's batches, so only hidden states travel.

    A schedule's buffers have one length. States are padded to it on the way, and none of that
    padding is computed.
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
        self.split = plan.parallel_dims.tensor if plan.sequence_parallel else 1
        self.room, self.weight = 0, 1.0
        self.batches: Sequence[Batch] = ()
        self.outputs: list[Tensor] = []
        self._schedule: tuple[Any, Any] = (None, None)
        for number, chunk in chunks.items():
            chunk.work = self._work(number)

    def run(self, batches: Sequence[Batch], weight: float | None = None) -> list[Tensor]:
        """Takes the gradient of `weight` times each loss; or without one, scores each batch.

        Only the last stage returns the losses or scores. There must be a multiple of the stages.
        """
        count, longest = len(batches), max(batch.input_ids.numel() for batch in batches)
        if (needed := longest // self.split) > self.room:
            self.room = needed + needed // 8 * bool(self.room)  # one that varies will grow again
        self.batches, self.outputs, self.weight = batches, [], weight or 1.0
        if self._schedule[0] != (key := (count, self.room, weight is not None)):
            self._schedule = (None, None)  # its buffers go first
            self._schedule = (key, self._build(count, weight is not None))
        nothing = torch.zeros(count, device=self.runner.device)
        with self.runner.active(), torch.set_grad_enabled(weight is not None):
            inputs = [nothing] if 0 in self.chunks else []
            self._schedule[1].step(*inputs, target=nothing, number=torch.arange(count))
        return self.outputs

    def _build(self, count: int, trains: bool) -> Any:
        device, shape = self.runner.device, (1, self.room, self.runner.config.hidden_size)
        states = torch.empty(shape, dtype=self.dtype, device="meta", requires_grad=trains)
        result = torch.empty(1 if trains else 2, device="meta", requires_grad=trains)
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
            length = batch.input_ids.numel() // self.split
            with self._only(chunk, received[:, :length] if chunk else None):
                if chunk < self.last:
                    with runner.precision.autocast(runner.device):
                        states = runner.outputs(batch).last_hidden_state
                    return F.pad(states.to(self.dtype), (0, 0, 0, self.room - length))
                trains = torch.is_grad_enabled()
                output = runner.loss(batch, self.weight) if trains else runner.score(batch)
            self.outputs.append(output.detach())
            return output.reshape(-1).clone()

        return work

    @contextmanager
    def _only(self, chunk: int, received: Tensor | None) -> Iterator[None]:
        """Has the decoder skip all but this chunk, so the family's own code still runs it."""
        decoder, own = self.plan.core.get_decoder(), self.plan.chunks[chunk]
        parts = decoder._modules
        before = dict(parts)
        parts["layers"] = nn.ModuleList(
            layer if number in own else _Skipped(layer, received if number < own.start else None)
            for number, layer in enumerate(decoder.layers)
        )
        if chunk:
            parts["embed_tokens"] = _Skipped(decoder.embed_tokens, received)
        if chunk < self.last:
            parts["norm"] = _Skipped(decoder.norm, None)
        try:
            yield
        finally:
            parts.update(before)


class _Skipped(nn.Module):
    """Gives the states that the stage received, or else its input."""

    def __init__(self, module: nn.Module, received: Tensor | None) -> None:
        super().__init__()
        self.received, self.attention_type = received, getattr(module, "attention_type", None)

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        return x if self.received is None else self.received
