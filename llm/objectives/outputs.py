"""A forward pass's result, as an objective sees it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from llm.errors import InputError
from llm.modeling import lm_head


@dataclass(frozen=True)
class Outputs:
    """The model's outputs at the positions that predict a target token.

    There is no `logits` attribute, because [targets, vocabulary] logits would take most of a run's
    memory. Each method computes them from `hidden`, a chunk of rows at a time.
    """

    # [targets, hidden size]. If the model ran its stock code, these are logits: [targets, vocab].
    hidden: Tensor
    # [targets]: the token that each position should predict.
    targets: Tensor
    head: lm_head.LMHead
    # All that the decoder returned, or the whole model if that ran its stock code.
    model_outputs: Any
    # Roughly the gradient that the loss will get. It only keeps fp16 gradients in range.
    gradient_scale: float = 1.0
    # [targets]: how many of the batch's targets each of these stands for. None means one each, as
    # it always is unless the objective `takes_distinct_targets`.
    counts: Tensor | None = None

    def cross_entropy(self) -> Tensor:
        """The summed cross-entropy, a scalar. Faster than `-token_logprobs().sum()`."""
        if self.counts is not None:
            return lm_head.counted_loss(
                self.head, self.hidden, self.targets, self.counts, self.gradient_scale
            )
        if self.head.is_identity:
            return F.cross_entropy(self.hidden.float(), self.targets, reduction="sum")
        return lm_head.summed_loss(self.head, self.hidden, self.targets, self.gradient_scale)

    def cross_entropy_and_hits(self) -> Tensor:
        """[2], without gradients: that sum, and how many targets the model ranks first."""
        return lm_head.score(self.head, self.hidden, self.targets, self.counts)

    def token_logprobs(self, temperature: float = 1.0) -> Tensor:
        """[targets], in fp32 and differentiable: each target token's log-probability."""
        head = self.head
        if temperature != 1:
            head = replace(head, logits=lambda x: self.head.logits(x).float() / temperature)
        return lm_head.token_logprobs(head, self.hidden, self.targets, self.gradient_scale)

    def scores(self) -> Tensor:
        """[targets], in fp32 and differentiable: the output of a reward model's head."""
        scores = self.head.logits(self.hidden).float().squeeze(1)
        if not self.head.shard:
            return scores
        # Every tensor rank has the whole head, and the ranks' gradients are added up.
        share = scores / self.head.shard.ranks
        return scores.detach() + (share - share.detach())

    def chunked(self, function: Callable[..., Tensor], *per_token: Tensor) -> Tensor:
        """Any other function of the logits, with one result per target. It is differentiable.

        `function(logits, *rows)` gets a chunk's fp32 logits, [rows, vocabulary], and the same rows
        of each `per_token` tensor, [targets, ...]. Its results, [rows, ...], are concatenated.
        """
        self._check_whole_vocabulary()
        return self.head.map_chunks(function, self.hidden, *per_token)

    def summed(self, function: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Tensor:
        """A summed loss whose gradient is known. Unlike `chunked`, it computes the logits once.

        `function(logits, rows)` gets a chunk's fp32 logits, which it may overwrite, and the numbers
        of its targets. It returns the chunk's loss, and that loss's gradient by the logits.
        """
        self._check_whole_vocabulary()
        head, rows = self.head, torch.arange(len(self.targets), device=self.targets.device)
        if not torch.is_grad_enabled():
            chunks = head.chunks(self.hidden, rows)
            return torch.stack([function(head.logits(x).float(), n)[0] for x, n in chunks]).sum()

        def scaled(logits: Tensor, rows: Tensor, scale: float) -> tuple[Tensor, Tensor]:
            loss, gradient = function(logits.float(), rows)
            return loss, gradient.mul_(scale).to(logits.dtype)

        return lm_head.summed_loss(head, self.hidden, rows, self.gradient_scale, scaled)

    def _check_whole_vocabulary(self) -> None:
        if self.head.shard:
            raise InputError(
                "This stage's loss needs the logits of the whole vocabulary, which "
                "tensor_parallel_degree splits. Use sharding instead."
            )
