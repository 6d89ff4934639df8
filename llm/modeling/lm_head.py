"""Cross-entropy from hidden states, with only a chunk of logits alive at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from llm.modeling.ops.portable import TORCH_OPS, TorchOps

# Logits in a chunk. An accelerator needs larger products than a CPU does to stay busy.
CPU_CHUNK, DEVICE_CHUNK = 2**24, 2**27


class VocabularyShard(NamedTuple):
    """The run of tokens whose logits a tensor rank has."""

    start: int
    ranks: int
    # Stacks a tensor from every rank.
    from_all: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class LMHead:
    """What turns hidden states into logits, and those of its weights that are trained."""

    logits: Callable[[Tensor], Tensor]
    vocabulary: int
    weights: Sequence[Tensor] = ()
    part: VocabularyShard | None = None
    kernels: TorchOps = TORCH_OPS

    def chunks(
        self, hidden: Tensor, targets: Tensor, widened: bool = True
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """A chunk has twice as many logits if they are not `widened` to fp32."""
        width = self.vocabulary // (self.part.ranks if self.part else 1)
        size = (CPU_CHUNK if hidden.is_cpu else DEVICE_CHUNK) * (1 if widened else 2)
        rows = max(size // width, 1)
        return zip(hidden.split(rows), targets.split(rows), strict=True)

    def cross_entropy(self, logits: Tensor, tokens: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The summed loss, and the logits' gradient times `scale`. It may overwrite them."""
        if self.part is None:
            return self.kernels.cross_entropy(logits, tokens, scale)
        softmax = _SplitSoftmax(logits.float(), tokens, self.part)
        return softmax.loss, softmax.gradient(scale).to(logits.dtype)


def summed_loss(head: LMHead, hidden: Tensor, targets: Tensor, expected: Tensor | float) -> Tensor:
    """The loss summed over `targets`, for one backward pass.

    `expected` is about what the sum's own gradient will be. It changes no result, but keeps fp16
    gradients in the range that loss scaling chose for them.
    """
    return _ChunkedLoss.apply(head, targets, expected, hidden, *head.weights)


@torch.no_grad()
def score(head: LMHead, hidden: Tensor, targets: Tensor) -> Tensor:
    """The summed loss, and the number of targets that are the likeliest token."""
    totals = torch.zeros(2, device=hidden.device)
    for states, tokens in head.chunks(hidden, targets):
        logits = head.logits(states).float()
        highest, best = logits.max(-1)
        if part := head.part:
            best = part.from_all(best + part.start)
            best = best.gather(0, part.from_all(highest).argmax(0, keepdim=True))[0]
            totals[0] += _SplitSoftmax(logits, tokens, part).loss
        else:
            logs = torch.log_softmax(logits, -1, out=logits)
            totals[0] += F.nll_loss(logs, tokens, reduction="sum")
        totals[1] += (best == tokens).sum()
    return totals


class _SplitSoftmax:
    """Over a vocabulary that tensor ranks have split. It works in the logits' own memory."""

    def __init__(self, logits: Tensor, tokens: Tensor, part: VocabularyShard) -> None:
        columns = tokens[:, None] - part.start
        self.logs, self.columns = logits, columns.clamp(0, logits.shape[1] - 1)
        self.ones = (columns == self.columns).to(logits.dtype)
        picked = logits.gather(1, self.columns)
        torch.log_softmax(logits, -1, out=logits)
        own = picked - logits.gather(1, self.columns)  # the log of our part's sum
        sums, targets = part.from_all(torch.stack([own, picked * self.ones])).unbind(1)
        total = sums.logsumexp(0)
        self.loss, self.share = (total - targets.sum(0)).sum(), (own - total).exp()

    def gradient(self, scale: float) -> Tensor:
        chances = self.logs.exp_().mul_(self.share * scale)
        return chances.scatter_add_(1, self.columns, self.ones * -scale)


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients in the forward pass, so no logits are kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        head: LMHead,
        targets: Tensor,
        expected: Tensor | float,
        hidden: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        total = torch.zeros((), device=hidden.device)
        grad_hidden: list[Tensor] = []
        grad_weights: list[Tensor] = []
        widened = head.kernels.upcasts_logits or head.part is not None
        for states, tokens in head.chunks(hidden.detach(), targets, widened):
            with torch.enable_grad():
                # A view, since module hooks such as the FLOP counter's refuse a leaf here.
                states = states.detach().requires_grad_().view_as(states)
                logits = head.logits(states)
            ctx.scale = float(expected) if logits.dtype == torch.float16 else 1.0
            loss, slope = head.cross_entropy(logits.detach(), tokens, ctx.scale)
            total += loss
            grad, *grads = torch.autograd.grad(logits, [states, *weights], slope)
            grad_hidden.append(grad)
            sums = zip(grad_weights, grads, strict=False)
            grad_weights = [kept.float().add_(new) for kept, new in sums] or grads
            del logits, slope, sums, grads  # before the next chunk's are made
        ctx.gradients = [torch.cat(grad_hidden), *grad_weights]
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ratio = ctx.gradients, grad / ctx.scale
        del ctx.gradients
        return None, None, None, *(gradient.mul_(ratio) for gradient in gradients)
