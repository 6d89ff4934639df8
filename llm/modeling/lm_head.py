"""Cross-entropy and log-probabilities from hidden states, with one chunk of logits at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from llm.modeling.ops.portable import TORCH_OPS, TorchOps

# The logits in a chunk. An accelerator needs larger matmuls than a CPU does to stay busy.
CPU_CHUNK, DEVICE_CHUNK = 2**24, 2**27
_IDENTITY = torch.nn.Identity()


class VocabularyShard(NamedTuple):
    """Under tensor parallelism, the range of tokens whose logits this rank computes."""

    start: int
    ranks: int
    # Stacks a tensor from every tensor rank: [...] to [ranks, ...].
    all_gather: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class LMHead:
    """The output layer of a language model."""

    vocab_size: int
    # [rows, hidden size] to [rows, vocabulary]. The default is for inputs that are logits already.
    logits: Callable[[Tensor], Tensor] = _IDENTITY
    trained_weights: Sequence[Tensor] = ()
    shard: VocabularyShard | None = None
    kernels: TorchOps = TORCH_OPS

    @property
    def is_identity(self) -> bool:
        return self.logits is _IDENTITY

    def chunks(
        self, hidden: Tensor, *per_row: Tensor, upcast: bool = True
    ) -> Iterator[tuple[Tensor, ...]]:
        """Splits these tensors by rows. A GPU's chunk is doubled if its logits stay in 16 bits."""
        width = self.vocab_size // (self.shard.ranks if self.shard else 1)
        size = CPU_CHUNK if hidden.is_cpu else DEVICE_CHUNK * (1 if upcast else 2)
        return zip(*(x.split(max(size // width, 1)) for x in (hidden, *per_row)), strict=True)

    def map_chunks(
        self, function: Callable[..., Tensor], hidden: Tensor, *per_row: Tensor
    ) -> Tensor:
        """Applies `function` to each chunk's fp32 logits, which the backward pass recomputes."""

        def run(states: Tensor, *rows: Tensor) -> Tensor:
            return function(self.logits(states).float(), *rows)

        chunks = self.chunks(hidden, *per_row)
        return torch.cat([checkpoint(run, *chunk, use_reentrant=False) for chunk in chunks])

    def cross_entropy(self, logits: Tensor, targets: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The summed loss, and the logits' gradient times `scale`. It may overwrite the logits."""
        if self.shard is None:
            return self.kernels.cross_entropy(logits, targets, scale)
        softmax = _LogSoftmax(logits.float(), targets, self.shard)
        return -softmax.logprobs.sum(), softmax.loss_gradient(scale).to(logits.dtype)


def summed_loss(
    head: LMHead,
    hidden: Tensor,
    targets: Tensor,
    gradient_scale: float,
    function: Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]] | None = None,
) -> Tensor:
    """The cross-entropy of [rows, hidden size] and [rows], summed. It takes one backward pass.

    `gradient_scale` is roughly the gradient that the sum will get. It changes no result, but keeps
    fp16 gradients in the range that loss scaling chose for them. A `function` takes the place of
    `head.cross_entropy`.
    """
    return _ChunkedLoss.apply(
        head, function, targets, gradient_scale, hidden, *head.trained_weights
    )


def counted_loss(
    head: LMHead, hidden: Tensor, targets: Tensor, counts: Tensor, gradient_scale: float
) -> Tensor:
    """`summed_loss`, as if each row were there as many times as `counts`, [rows], says."""

    def loss(logits: Tensor, rows: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        softmax, weights = _LogSoftmax(logits.float(), rows[:, 0], head.shard), rows[:, 1].float()
        gradient = softmax.loss_gradient(weights[:, None] * scale)
        return -(weights * softmax.logprobs).sum(), gradient.to(logits.dtype)

    return summed_loss(head, hidden, torch.stack([targets, counts], 1), gradient_scale, loss)


def token_logprobs(
    head: LMHead, hidden: Tensor, targets: Tensor, gradient_scale: float = 1.0
) -> Tensor:
    """[rows, hidden size] and [rows] to each target's log-probability: [rows], differentiable."""
    # A trained head's gradient depends on each row's weight in the loss, which is not known yet.
    if head.is_identity or (head.trained_weights and torch.is_grad_enabled()):
        return head.map_chunks(lambda *chunk: _LogProbs.apply(*chunk, head.shard), hidden, targets)
    return _FrozenHeadLogProbs.apply(head, targets, gradient_scale, hidden)


@torch.no_grad()
def score(head: LMHead, hidden: Tensor, targets: Tensor, counts: Tensor | None = None) -> Tensor:
    """[2]: the summed loss, and the number of targets that are the likeliest token.

    `counts`, [rows], says how many targets each row stands for. By default it is one.
    """
    counts = torch.ones_like(targets) if counts is None else counts
    totals = torch.zeros(2, device=hidden.device)
    for states, tokens, weights in head.chunks(hidden, targets, counts):
        logits = head.logits(states).float()
        highest, best = logits.max(-1)
        softmax = _LogSoftmax(logits, tokens, shard := head.shard)
        if shard:
            best = shard.all_gather(best + shard.start)
            best = best.gather(0, shard.all_gather(highest).argmax(0, keepdim=True))[0]
        # Unlike `softmax`, nll_loss refuses a target that is outside the vocabulary.
        losses = -softmax.logprobs if shard else F.nll_loss(logits, tokens, reduction="none")
        totals[0] += (losses * weights).sum()
        totals[1] += ((best == tokens) * weights).sum()
    return totals


class _LogSoftmax:
    """Overwrites [rows, vocabulary] fp32 logits with their log-softmax, and picks the targets'."""

    def __init__(self, logits: Tensor, targets: Tensor, shard: VocabularyShard | None) -> None:
        columns = targets[:, None] - (shard.start if shard else 0)
        self.logs, self.columns = logits, columns.clamp(0, logits.shape[1] - 1)
        # [rows, 1]: 1 where the target lies in this rank's shard.
        self.is_local = (columns == self.columns).to(logits.dtype)
        picked = logits.gather(1, self.columns)
        logprobs = torch.log_softmax(logits, -1, out=logits).gather(1, self.columns)
        # The probability mass of this rank's shard.
        self.mass: Tensor | float = 1.0
        if shard:
            local_sum = picked - logprobs  # the shard's log-sum-exp
            gathered = shard.all_gather(torch.stack([local_sum, picked * self.is_local]))
            total = gathered[:, 0].logsumexp(0)
            logprobs, self.mass = gathered[:, 1].sum(0) - total, (local_sum - total).exp()
        self.logprobs = logprobs.squeeze(1)

    def loss_gradient(self, scale: Tensor | float) -> Tensor:
        """The gradient of `-scale * logprobs` by the logits. A tensor `scale` is [rows, 1]."""
        probabilities = self.logs.exp_().mul_(self.mass * scale)
        return probabilities.scatter_add_(1, self.columns, self.is_local * -scale)


class _LogProbs(torch.autograd.Function):
    """`_LogSoftmax` for autograd. It saves only the logits, so that `checkpoint` can free them."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, shard: VocabularyShard | None) -> Tensor:
        ctx.shard = shard
        ctx.save_for_backward(logits, targets)
        return _LogSoftmax(logits.clone(), targets, shard).logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, targets = ctx.saved_tensors
        softmax = _LogSoftmax(logits.clone(), targets, ctx.shard)
        return softmax.loss_gradient(-grad[:, None]), None, None


class _FrozenHeadLogProbs(torch.autograd.Function):
    """Takes each row's gradient in the forward pass. The backward pass only scales the rows."""

    @staticmethod
    def forward(
        ctx: Any, head: LMHead, targets: Tensor, gradient_scale: float, hidden: Tensor
    ) -> Tensor:
        logprobs, needs_gradient = [], ctx.needs_input_grad[-1]
        gradients: list[Tensor] = []
        for states, tokens in head.chunks(hidden.detach(), targets):
            with torch.set_grad_enabled(needs_gradient):
                states = states.detach().requires_grad_(needs_gradient).view_as(states)
                logits = head.logits(states)
            softmax = _LogSoftmax(logits.detach().float(), tokens, head.shard)
            logprobs.append(softmax.logprobs)
            if needs_gradient:
                ctx.scale = gradient_scale if logits.dtype == torch.float16 else 1.0
                gradients += torch.autograd.grad(
                    logits, states, softmax.loss_gradient(ctx.scale).to(logits.dtype)
                )
            del logits, softmax  # before the next chunk's are allocated
        ctx.gradients = gradients
        return torch.cat(logprobs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None, Tensor]:
        gradient, ctx.gradients = torch.cat(ctx.gradients), None
        return None, None, None, gradient.mul_(grad[:, None] / -ctx.scale)


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients in the forward pass, so no logits are kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        head: LMHead,
        function: Any,
        targets: Tensor,
        gradient_scale: float,
        hidden: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        total = torch.zeros((), device=hidden.device)
        grad_hidden: list[Tensor] = []
        grad_weights: list[Tensor] = []
        upcast = head.kernels.upcasts_logits or head.shard is not None or function is not None
        function = function or head.cross_entropy
        for states, tokens in head.chunks(hidden.detach(), targets, upcast=upcast):
            with torch.enable_grad():
                # A view, since module hooks such as the FLOP counter's refuse a leaf here.
                states = states.detach().requires_grad_().view_as(states)
                logits = head.logits(states)
            ctx.scale = gradient_scale if logits.dtype == torch.float16 else 1.0
            loss, grad_logits = function(logits.detach(), tokens, ctx.scale)
            total += loss
            grad, *grads = torch.autograd.grad(logits, [states, *weights], grad_logits)
            grad_hidden.append(grad)
            sums = zip(grad_weights, grads, strict=False)
            grad_weights = [kept.float().add_(new) for kept, new in sums] or grads
            del logits, grad_logits, sums, grads  # before the next chunk's are allocated
        ctx.gradients = [torch.cat(grad_hidden), *grad_weights]
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ratio = ctx.gradients, grad / ctx.scale
        del ctx.gradients
        return None, None, None, None, *(gradient.mul_(ratio) for gradient in gradients)
