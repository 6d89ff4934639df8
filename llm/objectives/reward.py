"""The Bradley-Terry loss of a reward model, which gives a whole conversation one score."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from llm.data.batching.batches import Batch
from llm.data.examples import Example
from llm.modeling.devices import send, send_like
from llm.objectives import Objective, Outputs


class RewardLoss(Objective):
    """The chosen reply should score above the rejected one, by the row's `margin` if it has one."""

    def sequences(self, example: Example) -> list[Example]:
        """transformers reads a score at the last token that is not the config's pad token."""
        sequences = []
        for each in example.split():
            length = np.flatnonzero(each.tokens != self.config.pad_token_id)[-1] + 1
            # Outputs are read where a target is predicted, so one target follows. It is no input.
            tokens = np.append(each.tokens[:length], np.int32(0))
            sequences.append(Example(tokens, np.arange(length + 1) == length))
        return sequences

    def count(self, batch: Batch) -> int:
        return sum(example.is_pair for example in batch.members)

    def score(self, outputs: Outputs, batch: Batch) -> Tensor:
        """[examples, 2]: the rewards of each pair. A single reply has its reward twice."""
        sizes = torch.tensor([1 + example.is_pair for example in batch.members])
        ends, scores = sizes.cumsum(0), outputs.scores()
        return scores[send(torch.stack([ends - sizes, ends - 1], 1), scores.device)]

    def loss(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        pairs = [number for number, example in enumerate(batch.members) if example.is_pair]
        if not pairs:
            return outputs.scores().sum() * 0, {}
        args, rewards = self.args, self.score(outputs, batch)
        rewards = rewards[send(torch.tensor(pairs), rewards.device)]
        chosen, rejected = rewards.T
        margins = send_like([batch.members[number].margin for number in pairs], rewards)
        losses = -F.logsigmoid(chosen - rejected - margins)
        losses = losses + args.center_rewards_coefficient * (chosen + rejected) ** 2
        losses = losses + args.reward_regularization * rewards.square().mean(1)
        return losses.sum(), {
            "accuracy": (chosen > rejected).sum(),
            "margin": (chosen - rejected).sum(),
            "min_reward": rewards.min(),
            "mean_reward": rewards.mean(1).sum(),
            "max_reward": rewards.max(),
        }

    @staticmethod
    def summarize(sums: Mapping[str, float], count: float) -> dict[str, float]:
        """A file of single replies has no loss."""
        return Objective.summarize(sums, count) if count else {}
