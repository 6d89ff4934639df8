"""The formulas of DPO and its family. Each maps a micro-batch's pairs to their losses: [pairs]."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from llm.arguments import TrainingArguments

# A mean log-probability of 0, from a reply that the model is certain of, has infinite odds.
_MAX_MEAN_LOGPROB = -1e-6


class Pairs(NamedTuple):
    """Each tensor is [2, pairs]: the chosen replies, then the rejected ones."""

    # A reply's summed log-probability, minus the reference's.
    logratios: Tensor
    # Its mean log-probability per token, without the reference.
    means: Tensor
    lengths: Tensor

    @property
    def margin(self) -> Tensor:
        return self.logratios[0] - self.logratios[1]

    @property
    def margin_per_token(self) -> Tensor:
        chosen, rejected = self.logratios / self.lengths
        return chosen - rejected

    @property
    def log_odds_ratio(self) -> Tensor:
        chosen, rejected = self.means - torch.log(
            -torch.expm1(self.means.clamp(max=_MAX_MEAN_LOGPROB))
        )
        return chosen - rejected


def _logistic(x: Tensor, smoothing: float = 0.0) -> Tensor:
    """-log sigmoid(x), where the label is wrong with the probability `smoothing`."""
    return -(1 - smoothing) * F.logsigmoid(x) - smoothing * F.logsigmoid(-x)


def _robust(pairs: Pairs, args: TrainingArguments) -> Tensor:
    x, flipped = args.beta * pairs.margin, args.label_smoothing
    return ((1 - flipped) * _logistic(x) - flipped * _logistic(-x)) / (1 - 2 * flipped)


def _simpo(pairs: Pairs, args: TrainingArguments) -> Tensor:
    x = args.beta * (pairs.means[0] - pairs.means[1]) - args.simpo_gamma
    return _logistic(x, args.label_smoothing)


def _dpop(pairs: Pairs, args: TrainingArguments) -> Tensor:
    return _logistic(args.beta * (pairs.margin - args.dpop_lambda * F.relu(-pairs.logratios[0])))


def _sppo_hard(pairs: Pairs, args: TrainingArguments) -> Tensor:
    (chosen, rejected), target = pairs.logratios, 0.5 / args.beta
    return (chosen - target) ** 2 + (rejected + target) ** 2


def _nca_pair(pairs: Pairs, args: TrainingArguments) -> Tensor:
    chosen, rejected = args.beta * pairs.logratios
    return _logistic(chosen) + (_logistic(-chosen) + _logistic(-rejected)) / 2


def _bco_pair(pairs: Pairs, args: TrainingArguments) -> Tensor:
    chosen, rejected = args.beta * pairs.logratios
    return _logistic(chosen) + _logistic(-rejected)


def _apo_zero(pairs: Pairs, args: TrainingArguments) -> Tensor:
    chosen, rejected = args.beta * pairs.logratios
    return torch.sigmoid(-chosen) + torch.sigmoid(rejected)


def _apo_down(pairs: Pairs, args: TrainingArguments) -> Tensor:
    chosen, rejected = args.beta * pairs.logratios
    return torch.sigmoid(chosen) + torch.sigmoid(rejected - chosen)


def kto_pair(logratios: Tensor, means: Tensor, beta: float) -> Tensor:
    """`means`, [2], are the whole step's mean log-ratios. Each is the other side's baseline."""
    (chosen, rejected), (chosen_kl, rejected_kl) = logratios, means.clamp(min=0)
    return (
        torch.sigmoid(beta * (rejected_kl - chosen)) + torch.sigmoid(beta * (rejected - chosen_kl))
    ) / 2


# `PairLoss` itself adds `kto_pair` and the cross-entropy of `sft` and `orpo`, since those need
# totals of the whole step.
FORMULAS: dict[str, Callable[[Pairs, TrainingArguments], Tensor]] = {
    "sigmoid": lambda pairs, args: _logistic(args.beta * pairs.margin, args.label_smoothing),
    "sigmoid_norm": lambda pairs, args: _logistic(args.beta * pairs.margin_per_token),
    "hinge": lambda pairs, args: F.relu(1 - args.beta * pairs.margin),
    "ipo": lambda pairs, args: (pairs.margin_per_token - 0.5 / args.beta) ** 2,
    "orpo": lambda pairs, args: args.beta * _logistic(pairs.log_odds_ratio),
    "or": lambda pairs, args: _logistic(pairs.log_odds_ratio),
    "simpo": _simpo,
    "robust": _robust,
    "dpop": _dpop,
    "sppo_hard": _sppo_hard,
    "nca_pair": _nca_pair,
    "bco_pair": _bco_pair,
    "apo_zero": _apo_zero,
    "apo_down": _apo_down,
}
