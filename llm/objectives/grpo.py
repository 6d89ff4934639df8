"""GRPO: raises the probability of the replies that scored above the others to the same prompt."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from llm.arguments import TrainingArguments
from llm.data.batching.batches import Batch
from llm.data.examples import Example
from llm.modeling.devices import send, send_like
from llm.objectives import Objective, Outputs, Workers


@dataclass(frozen=True)
class ScoredReply(Example):
    """A prompt with one sampled reply, which is its supervised tokens."""

    advantage: float = 0.0
    # The weight of each of its tokens in the step's loss. `token_weights` gives it.
    weight: float = 0.0
    # Its tokens' log-probabilities when it was sampled, unless the weights are still the same.
    old_logprobs: Sequence[float] | None = None
    # The same on the reference, unless `beta` is 0.
    reference_logprobs: Sequence[float] | None = None


def advantages(rewards: Tensor, scale: str) -> Tensor:
    """[prompts, replies]. A reward of NaN stands for none: it counts in no mean, and gets 0."""
    # In fp32, the mean of equal rewards can differ from them, and the scaling would magnify that.
    rewards = rewards.double()
    centered = (rewards - rewards.nanmean(1, keepdim=True)).masked_fill(
        have_no_spread(rewards)[:, None], 0
    )
    if scale != "none":
        std = nanstd(rewards)[:, None] if scale == "group" else nanstd(rewards.flatten())
        centered = centered / (std + 1e-4)
    return centered.nan_to_num(0.0)


def nanstd(values: Tensor) -> Tensor:
    """The sample standard deviation along the last dimension, without NaNs. One value gives 0."""
    squares = (values - values.nanmean(-1, keepdim=True)).square().nansum(-1)
    return (squares / ((~values.isnan()).sum(-1) - 1).clamp(min=1)).sqrt()


def have_no_spread(rewards: Tensor) -> Tensor:
    """[prompts]: whether all of a prompt's replies that have a reward have the same one."""
    return rewards.nan_to_num(-torch.inf).amax(1) <= rewards.nan_to_num(torch.inf).amin(1)


def token_weights(lengths: Sequence[int], args: TrainingArguments) -> list[float]:
    """Each reply's weight per token, given all the step's replies. A masked one has length 0."""
    if args.losses == ["grpo"]:
        return [1 / (max(length, 1) * len(lengths)) for length in lengths]
    is_constant = args.losses == ["dr_grpo"]
    tokens = len(lengths) * args.max_completion_length if is_constant else sum(lengths)
    return [1 / max(tokens, 1)] * len(lengths)


class GRPO(Objective):
    """The clipped policy gradient loss on `ScoredReply` examples, with an optional KL penalty.

    Each reply's `weight` has the step's divisor in it. So a reply that has no gradient can be left
    out of the batches, and still counts.
    """

    # That of the sampling. The trainer sets it.
    temperature = 1.0
    _replies_in_step = 1.0

    def __init__(self, args: TrainingArguments) -> None:
        super().__init__(args)
        self.uses_reference = args.beta > 0

    def count(self, batch: Batch) -> int:
        return batch.examples

    def sequences(self, example: Example) -> list[Example]:
        return [example]

    def prepare(self, examples: Iterable[Example], workers: Workers) -> None:
        (self._replies_in_step,) = workers.total([len(list(examples))])

    def score(self, outputs: Outputs, batch: Batch) -> Tensor:
        """[replies, the longest's tokens]: their log-probabilities, padded with 0."""
        logprobs = outputs.token_logprobs(self.temperature)
        return pad_sequence(list(logprobs.split(batch.target_counts)), batch_first=True)

    def loss(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        args, logprobs = self.args, outputs.token_logprobs(self.temperature)
        if not batch.members:
            return logprobs.sum(), {}
        replies = cast(Sequence[ScoredReply], batch.members)
        lengths = send(torch.tensor(batch.target_counts), logprobs.device)

        def per_token(values: Tensor) -> Tensor:
            return values.repeat_interleave(lengths, dim=-1, output_size=len(logprobs))

        def joined(rows: Iterable[Sequence[float] | None]) -> Tensor:
            return send_like([value for row in rows for value in row or ()], logprobs)

        old = logprobs.detach()
        if replies[0].old_logprobs:
            old = joined(reply.old_logprobs for reply in replies)
        ratios = token_ratios = (logprobs - old).exp()
        if args.importance_sampling_level == "sequence":
            by_reply = pad_sequence(list((logprobs - old).split(batch.target_counts)))
            ratios = per_token((by_reply.sum(0) / lengths).exp())

        advantage, weight = per_token(
            send_like([(reply.advantage, reply.weight) for reply in replies], logprobs).T
        )
        low = 1 - args.epsilon
        high = 1 + (args.epsilon if args.epsilon_high is None else args.epsilon_high)
        capped = ratios if args.delta is None else ratios.clamp(max=args.delta)
        losses = -torch.minimum(capped * advantage, ratios.clamp(low, high) * advantage)
        is_clipped = ((ratios < low) & (advantage < 0)) | ((ratios > high) & (advantage > 0))
        metrics = {"clip_ratio/region_mean": is_clipped.sum()}
        if args.beta:
            gap = joined(reply.reference_logprobs for reply in replies) - logprobs
            kl = gap.exp() - gap - 1
            if args.use_bias_correction_kl:
                kl = kl * token_ratios
            losses, metrics["kl"] = losses + args.beta * kl, kl.sum()
        # The trainer divides by the step's count, but the weights have their own divisor.
        return (losses * weight).sum() * self._replies_in_step, metrics

    def is_printed(self, name: str) -> bool:
        if name.startswith("rewards/"):
            return name.endswith("/mean") and len(self.args.reward_funcs or ()) > 1
        return self.args.num_iterations > 1 or not name.startswith("clip_ratio/")

    @staticmethod
    def summarize(sums: Mapping[str, float], count: float) -> dict[str, float]:
        """Each figure has its own count, as `count/NAME`: of steps, or of tokens."""
        counted = (name for name in sums if sums.get(f"count/{name}"))
        return {name: sums[name] / sums[f"count/{name}"] for name in counted}
