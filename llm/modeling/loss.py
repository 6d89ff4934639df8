"""Cross-entropy from hidden states, with only a chunk of logits alive at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# Logits in a chunk. An accelerator needs larger products than a CPU does to stay busy.
CPU_CHUNK, DEVICE_CHUNK = 2**24, 2**27


@dataclass(frozen=True)
class Head:
    """What turns hidden states into logits, and those of its weights that are trained."""

    logits: Callable[[Tensor], Tensor]
    vocabulary: int
    weights: Sequence[Tensor] = ()

    def chunks(self, hidden: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        rows = max((CPU_CHUNK if hidden.is_cpu else DEVICE_CHUNK) // self.vocabulary, 1)
        return zip(hidden.split(rows), targets.split(rows), strict=True)


def summed_loss(head: Head, hidden: Tensor, targets: Tensor, expected: Tensor | float) -> Tensor:
    """The loss summed over `targets`, for one backward pass.

    `expected` is about what the sum's own gradient will be. It changes no result, but keeps fp16
    gradients in the range that loss scaling chose for them.
    """
    return _ChunkedLoss.apply(head, targets, expected, hidden, *head.weights)


@torch.no_grad()
def score(head: Head, hidden: Tensor, targets: Tensor) -> Tensor:
    """The summed loss, and the number of targets that are the likeliest token."""
    totals = torch.zeros(2, device=hidden.device)
    for states, tokens in head.chunks(hidden, targets):
        logits = head.logits(states).float()
        totals[0] += F.cross_entropy(logits, tokens, reduction="sum")
        totals[1] += (logits.argmax(-1) == tokens).sum()
    return totals


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients in the forward pass, so no logits are kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        head: Head,
        targets: Tensor,
        expected: Tensor | float,
        hidden: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        total = torch.zeros((), device=hidden.device)
        grad_hidden: list[Tensor] = []
        grad_weights: list[Tensor] = []
        for states, tokens in head.chunks(hidden.detach(), targets):
            with torch.enable_grad():
                # A view, since module hooks such as the FLOP counter's refuse a leaf here.
                states = states.detach().requires_grad_().view_as(states)
                loss = F.cross_entropy(head.logits(states).float(), tokens, reduction="sum")
                grad, *grads = torch.autograd.grad(loss * expected, [states, *weights])
            total += loss.detach()
            grad_hidden.append(grad)
            for kept, new in zip(grad_weights, grads, strict=False):
                kept += new
            grad_weights = grad_weights or grads
        ctx.gradients, ctx.expected = [torch.cat(grad_hidden), *grad_weights], expected
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ratio = ctx.gradients, grad / ctx.expected
        del ctx.gradients
        return None, None, None, *(gradient.mul_(ratio) for gradient in gradients)
