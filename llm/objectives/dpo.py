"""DPO and its family: losses on a chosen and a rejected reply to one prompt."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from llm.arguments import TrainingArguments
from llm.arguments.preference import WITHOUT_REFERENCE
from llm.data.batching.batches import Batch
from llm.data.examples import Example
from llm.modeling.devices import send, send_like
from llm.objectives import Outputs, Workers
from llm.objectives.pair_losses import FORMULAS, Pairs, kto_pair
from llm.objectives.preference import PreferenceObjective, logprobs_by_sequence


class PairLoss(PreferenceObjective):
    """The weighted sum of the losses in `loss_type`, and of the chosen reply's cross-entropy."""

    def __init__(self, args: TrainingArguments) -> None:
        super().__init__(args)
        self.weights = dict.fromkeys(args.losses, 0.0)
        for name, weight in zip(
            args.losses, args.loss_weights or [1.0] * len(args.losses), strict=True
        ):
            self.weights[name] += weight
        self.has_logratios = bool(self.weights.keys() - {*WITHOUT_REFERENCE})
        self.uses_reference = self.has_logratios and not args.reference_free
        self.sft_weight = args.sft_loss_ratio + sum(self.weights.get(n, 0) for n in ("sft", "orpo"))
        default = "all_tokens" if "orpo" in self.weights else "reply_tokens"
        self.sft_average = (args.sft_loss_average or default) if self.sft_weight else None
        # `prepare` sets these for each step.
        self.tokens_per_pair = 1.0
        self.mean_logratios, self.baseline_gradient = torch.zeros(2, 2)

    def sequences(self, example: Example) -> list[Example]:
        chosen, rejected = super().sequences(example)
        if self.sft_average == "all_tokens":
            chosen = dataclasses.replace(chosen, supervised=np.arange(len(chosen)) > 0)
        return [chosen, rejected]

    def score(self, outputs: Outputs, batch: Batch) -> Tensor:
        """[pairs, 2, 2]: each reply's log-probability, in the two parts of `_split_sums`."""
        return self._split_sums(*self._replies(logprobs_by_sequence(outputs, batch), batch))

    def prepare(self, examples: Iterable[Example], workers: Workers) -> None:
        pairs = list(examples)
        if self.sft_average in ("reply_tokens", "all_tokens"):
            tokens = sum(int(self.sequences(pair)[0].supervised.sum()) for pair in pairs)
            tokens_in_step, pairs_in_step = workers.total([tokens, len(pairs)])
            self.tokens_per_pair = tokens_in_step / pairs_in_step
        if "kto_pair" in self.weights:
            self._prepare_kto_pair(pairs, workers)

    def loss(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        if not batch.members:
            return outputs.token_logprobs().sum(), {}
        by_sequence = logprobs_by_sequence(outputs, batch)
        replies, lengths = self._replies(by_sequence, batch)
        sums = self._split_sums(replies, lengths)
        logprobs = self._discounted(sums).T
        pairs = Pairs(self._logratios(sums, batch.members), (sums.sum(-1) / lengths).T, lengths.T)

        metrics = self._metrics(pairs, logprobs)
        loss = logprobs.new_zeros(())
        for name in filter(FORMULAS.__contains__, self.weights):
            loss = loss + self.weights[name] * FORMULAS[name](pairs, self.args).sum()
        if "kto_pair" in self.weights:
            loss = loss + self.weights["kto_pair"] * self._kto_pair(pairs.logratios)
        if self.sft_average:
            by_token = by_sequence[::2].sum() / self.tokens_per_pair
            metrics["nll_loss"] = -(
                pairs.means[0].sum() if self.sft_average == "replies" else by_token
            )
            loss = loss + self.sft_weight * metrics["nll_loss"]
        return loss, metrics

    def _replies(self, by_sequence: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The replies' token log-probabilities, [pairs, 2, tokens], and lengths, [pairs, 2]."""
        masks = [each.supervised for pair in batch.members for each in pair.split()]
        lengths = [int(mask.sum()) for mask in masks]
        if self.sft_average == "all_tokens":  # a chosen sequence has its prompt's tokens too
            rows = list(by_sequence)
            for number in range(0, len(rows), 2):
                in_reply = torch.from_numpy(np.flatnonzero(masks[number]) - 1)
                rows[number] = rows[number][send(in_reply, by_sequence.device)]
            by_sequence = pad_sequence(rows, batch_first=True)
        return by_sequence.unflatten(0, (-1, 2)), send_like(lengths, by_sequence).view(-1, 2)

    @staticmethod
    def _split_sums(replies: Tensor, lengths: Tensor) -> Tensor:
        """[pairs, 2, 2]: each reply's sum up to the shorter reply's length, and past that."""
        positions = torch.arange(replies.shape[-1], device=replies.device)
        is_common = positions < lengths.amin(1)[:, None, None]
        return torch.stack(
            [replies.where(is_common, 0).sum(-1), replies.where(~is_common, 0).sum(-1)], -1
        )

    def _discounted(self, sums: Tensor) -> Tensor:
        alpha = 1.0 if self.args.ld_alpha is None else self.args.ld_alpha
        return sums[..., 0] + alpha * sums[..., 1]

    def _logratios(self, sums: Tensor, pairs: Sequence[Example]) -> Tensor:
        """[pairs, 2, 2] to [2, pairs]."""
        logratios = self._discounted(sums)
        if self.uses_reference:
            reference = self.reference_scores(pairs, sums.device)
            is_discounted = self.args.ld_reference
            logratios = logratios - (
                self._discounted(reference) if is_discounted else reference.sum(-1)
            )
        return logratios.T

    def _metrics(self, pairs: Pairs, logprobs: Tensor) -> dict[str, Tensor]:
        if not self.has_logratios:  # as TRL reports them for ORPO and SimPO
            logprobs = pairs.means
        chosen, rejected = self.args.beta * (pairs.logratios if self.has_logratios else pairs.means)
        metrics = {
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/accuracies": chosen > rejected,
            "rewards/margins": chosen - rejected,
            "logps/chosen": logprobs[0],
            "logps/rejected": logprobs[1],
        }
        if self.weights.keys() & {"orpo", "or"}:
            metrics["log_odds_ratio"] = F.logsigmoid(pairs.log_odds_ratio)
        return {name: values.sum() for name, values in metrics.items()}

    def _prepare_kto_pair(self, pairs: list[Example], workers: Workers) -> None:
        """Its baselines are means over the step, and take a gradient. One more pass finds both."""
        scores = workers.score(pairs)
        own = []
        if pairs:
            sums = torch.tensor([scores[pair.digest] for pair in pairs])
            own = self._logratios(sums, pairs).T.tolist()
        logratios = torch.tensor([row for of_rank in workers.gather(own) for row in of_rank]).T
        self.mean_logratios = logratios.mean(1)
        with torch.enable_grad():
            means = self.mean_logratios.clone().requires_grad_()
            mean_loss = kto_pair(logratios, means, self.args.beta).mean()
        (self.baseline_gradient,) = torch.autograd.grad(mean_loss, means)

    def _kto_pair(self, logratios: Tensor) -> Tensor:
        means, gradient = (
            send(x, logratios.device) for x in (self.mean_logratios, self.baseline_gradient)
        )
        # This is 0, and gives each log-ratio the gradient that reaches it through the baselines.
        through_baselines = (gradient[:, None] * (logratios - logratios.detach())).sum()
        return kto_pair(logratios, means, self.args.beta).sum() + through_baselines
