"""Distillation: the divergence between a teacher's and the student's next-token distributions."""

import functools
import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from llm.data.batching.batches import Batch
from llm.objectives import Objective, Outputs


class Teacher(Protocol):
    def logits_of(self, batch: Batch) -> Callable[[Tensor], Tensor]:
        """Runs the batch. The result maps numbers of its targets, [rows], to their logits."""


class Distillation(Objective):
    """KL(teacher, student) at `beta` 0, the reverse at 1, and a Jensen-Shannon divergence between.

    Neither model's logits are ever whole: both heads run on one chunk of targets at a time.
    """

    # The trainer sets both.
    teacher: Teacher
    temperature = 1.0
    # The ordinary loss is only for the rows' replies, not for the student's own samples.
    is_on_policy = False

    def loss(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        if not len(batch.targets):
            return outputs.cross_entropy(), {}
        # The divergence, the cross-entropy, and how often the two rank the same token first.
        sums = torch.zeros(3, device=batch.targets.device)
        chunk_loss = functools.partial(
            self._chunk_loss, self.teacher.logits_of(batch), batch.targets, sums
        )
        loss = outputs.summed(chunk_loss)
        return loss, dict(zip(("divergence", "nll_loss", "agreement"), sums, strict=True))

    def _chunk_loss(
        self,
        teacher_logits: Callable[[Tensor], Tensor],
        targets: Tensor,
        sums: Tensor,
        logits: Tensor,
        rows: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The chunk's summed loss, and its gradient by the fp32 `logits`, which it overwrites."""
        teacher, targets = teacher_logits(rows), targets[rows]
        # Vocabularies may be padded to different sizes. The columns past the smaller are no tokens.
        width, padding = teacher.shape[1], logits.shape[1] - teacher.shape[1]
        teacher = teacher[:, : logits.shape[1]]
        agreement = (logits[:, :width].argmax(-1) == teacher.argmax(-1)).sum()
        nll = (logits.logsumexp(-1) - logits.gather(1, targets[:, None])[:, 0]).sum()
        sft_ratio = 0.0 if self.is_on_policy else self.args.sft_loss_ratio
        probabilities = logits.softmax(-1) if sft_ratio else None

        divergence, gradient = _divergence(
            _log_softmax(logits[:, :width], self.temperature),
            _log_softmax(teacher, self.temperature),
            self.args.beta,
        )
        gradient /= self.temperature
        if padding > 0:
            gradient = F.pad(gradient, (0, padding))
        if probabilities is not None:
            probabilities[torch.arange(len(targets), device=targets.device), targets] -= 1
            gradient.add_(probabilities, alpha=sft_ratio)
        sums += torch.stack([divergence, nll, agreement])
        return divergence + sft_ratio * nll, gradient


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    """In place, where it can be. A token that a model rules out keeps a finite log-probability."""
    logits = logits.contiguous().div_(temperature)
    return torch.log_softmax(logits, -1, out=logits).clamp_(min=-1e4)


def _divergence(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """The divergence summed over rows, and its gradient by the student's logits.

    Both inputs are log-probabilities, [rows, vocabulary], and are overwritten. Written out, the
    gradient takes two more tensors of that size at most. Autograd would keep about eight.
    """
    if beta == 0:
        probabilities = teacher.exp()
        divergence = teacher.sub_(student).mul_(probabilities).sum()
        return divergence, student.exp_().sub_(probabilities)
    other, weight, divergence = teacher, 1.0, student.new_zeros(())
    if beta < 1:  # both are compared with their mixture
        other, weight = teacher + math.log(beta / (1 - beta)), 1 - beta
        torch.logaddexp(other, student, out=other).add_(math.log(1 - beta))
        divergence = beta * (teacher - other).mul_(teacher.exp_()).sum()
    terms = torch.sub(student, other, out=other).mul_(probabilities := student.exp_())
    by_row = terms.sum(-1, keepdim=True)
    gradient = terms.addcmul_(probabilities, by_row, value=-1).mul_(weight)
    return divergence + weight * by_row.sum(), gradient
