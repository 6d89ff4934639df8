"""Samples groups of replies on all ranks, scores them, and sums up their rewards."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from llm.objectives.grpo import have_no_spread, nanstd
from llm.training.rollouts.prompts import Prompt, Prompts
from llm.training.rollouts.rewards import Replies, Rewards
from llm.training.rollouts.sampler import Rollout, RolloutRequest, RolloutSampler, on_every_rank

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer


@dataclass
class Groups:
    """Some prompts, with the same number of scored replies each. Every rank has all of them."""

    prompts: list[Prompt]
    # Those of the first prompt, then those of the second, and so on.
    rollouts: list[Rollout]
    # [prompts, replies], by the reward's name. NaN stands for no reward.
    by_reward: dict[str, Tensor]
    # [prompts, replies]: their weighted sum, or NaN if no reward applies.
    rewards: Tensor
    # What reward functions logged: for each reply, and as means.
    extras: list[dict[str, Any]]
    logged: dict[str, float]

    def metrics(self) -> dict[str, float]:
        """Under TRL's names. A reward that applied to no reply is left out."""
        metrics: dict[str, float] = {}
        for name, values in [("", self.rewards), *self.by_reward.items()]:
            keys = (f"rewards/{name}/mean", f"rewards/{name}/std")
            if not values.isnan().all():
                figures = values.nanmean().item(), nanstd(values.flatten()).item()
                metrics.update(
                    zip(keys if name else ("reward", "reward_std"), figures, strict=True)
                )
        if self.rewards.shape[1] > 1:
            metrics["frac_reward_zero_std"] = have_no_spread(self.rewards).double().mean().item()
        return self.logged | metrics | reply_metrics(self.rollouts)


def reply_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """The entropy is estimated from the sampled tokens, so that it needs no further pass."""
    tokens = sum(len(each.tokens) for each in rollouts)
    return {
        "entropy": -sum(each.logprob for each in rollouts) / tokens,
        "completions/mean_length": tokens / len(rollouts),
        "completions/clipped_ratio": statistics.fmean(each.is_truncated for each in rollouts),
    }


class GroupScorer:
    def __init__(self, trainer: "SFTTrainer", sampler: RolloutSampler, rewards: Rewards) -> None:
        self.trainer, self.sampler, self.rewards = trainer, sampler, rewards

    def __call__(
        self, split: Prompts, numbers: Sequence[int], size: int, seed: tuple[int, ...]
    ) -> Groups:
        """Samples and scores `size` replies to each of these prompts. Every rank must call it."""
        trainer, ranks = self.trainer, self.trainer.ranks
        prompts, count = [split[number] for number in numbers], len(numbers) * size
        # Neighbours stay on one rank, so that a group's prompt is computed once.
        share = range(count * ranks.rank // ranks.size, count * (ranks.rank + 1) // ranks.size)
        ours = [prompts[place // size] for place in share]
        requests = [
            RolloutRequest(prompt.tokens, (*seed, place), prompt.is_plain_text)
            for place, prompt in zip(share, ours, strict=True)
        ]
        at_once = trainer.settings.global_batch // ranks.size
        replies = Replies(
            ours, self.sampler.sample(requests, at_once), split.columns, trainer.state
        )
        scores = on_every_rank(ranks, lambda: self.rewards(replies))
        extras = [
            {name: values[n] for name, values in replies.extras.items() if n < len(values)}
            for n in range(len(ours))
        ]
        extras = json.loads(json.dumps(extras, default=str))
        parts = ranks.gather_json([[*map(vars, replies.rollouts)], scores, extras, replies.metrics])
        sampled, scores, extras = ([x for part in parts for x in part[n]] for n in range(3))
        logged = {
            name: statistics.fmean(x for *_, theirs in parts for x in theirs.get(name, ()))
            for name in sorted({name for *_, theirs in parts for name in theirs})
        }
        table = torch.tensor(scores, dtype=torch.float64).view(len(prompts), size, -1)
        total = (table * table.new_tensor(self.rewards.weights)).nansum(-1)
        total[table.isnan().all(-1)] = torch.nan
        by_reward = dict(zip(self.rewards.names, table.unbind(-1), strict=True))
        return Groups(
            prompts, [Rollout(**each) for each in sampled], by_reward, total, extras, logged
        )
