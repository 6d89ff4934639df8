"""NEFTune: uniform noise on the embeddings, scaled by each example's own length."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from llm.data.batching.batches import Batch
from llm.modeling.devices import send


@contextmanager
def adding_noise(embedding: nn.Module, batch: Batch, alpha: float) -> Iterator[None]:
    if batch.layout is None:
        lengths = batch.use_counts.sum(1, keepdim=True)
    else:  # under noise nothing is shared, so each segment is an example
        sizes = torch.tensor([segment.length for segment in batch.layout.segments])
        lengths = send(sizes.repeat_interleave(sizes)[None], batch.use_counts.device)

    def add(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        bound = alpha * (lengths * output.shape[-1]).rsqrt().unsqueeze(-1)
        return output + torch.empty_like(output).uniform_(-1, 1).mul_(bound)

    with embedding.register_forward_hook(add):
        yield
