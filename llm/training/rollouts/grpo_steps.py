"""GRPO's steps: samples replies to a step's prompts, and batches those that have a gradient."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from llm.data.batching.batches import Batch, Step
from llm.data.batching.steps import EpochSteps, StepSource
from llm.objectives.grpo import ScoredReply, advantages, token_weights
from llm.parallel.workers import AllRanks
from llm.training.rollouts.prompts import Prompts, prompt_tokens, with_reply
from llm.training.rollouts.rollouts_file import RolloutsFile
from llm.training.rollouts.sampler import TRAINING
from llm.training.rollouts.scoring import Groups, GroupScorer

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer

# A warning follows when this many batches in a row had no advantage.
_WARN_AFTER = (1, 10, 100)


class GRPOSteps(StepSource):
    """A round samples one batch of replies, and then takes `num_iterations` steps on them.

    The replies depend on the weights, the seed and the round's number alone. So only a checkpoint
    from the middle of a round has to hold them.
    """

    def __init__(
        self, trainer: "SFTTrainer", rows: EpochSteps, prompts: Prompts, scorer: GroupScorer
    ) -> None:
        self.trainer, self.args = trainer, trainer.settings
        self.prompts, self.scorer = prompts, scorer
        self.batcher, self.items, self.file = rows.batcher, rows.items, RolloutsFile(trainer)
        self.prompts_per_round = self.args.global_batch // self.args.num_generations
        self.rounds_per_epoch = math.ceil(len(self.items) / self.prompts_per_round)
        # The current round, as JSON: its `replies` that are computed, and its `metrics`.
        self._round: dict[str, Any] | None = None
        self._is_round_over, self._idle_rounds = True, 0

    def __len__(self) -> int:
        return self.rounds_per_epoch * self.args.num_iterations

    def describe(self) -> str:
        return f"{self.prompts_per_round} prompts with {self.args.num_generations} replies each"

    def state_dict(self) -> dict[str, Any] | None:
        return None if self._is_round_over else self._round

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._round, self._is_round_over = state, state is None

    def step(self, number: int) -> Step:
        if self._is_round_over or self._round is None:
            self._round = self._sample_round(number)
        self._is_round_over = (number + 1) % self.args.num_iterations == 0
        self.trainer.criterion.objective.step_metrics = self._round["metrics"]
        return self._batched(self._round["replies"])

    def _sample_round(self, step: int) -> dict[str, Any]:
        args, number = self.args, step // self.args.num_iterations
        (epoch, index), size = divmod(number, self.rounds_per_epoch), self.prompts_per_round
        items = self.items.order(epoch)[index * size :][:size].tolist()
        numbers = [int(self.items.members(item)[0]) for item in items]
        groups = self.scorer(self.prompts, numbers, args.num_generations, (TRAINING, number))
        by_group = advantages(groups.rewards, args.scale_rewards)
        self.file.add(step, groups, by_group)

        is_masked = args.mask_truncated_completions
        lengths = [0 if is_masked and r.is_truncated else len(r.tokens) for r in groups.rollouts]
        gains, weights = by_group.flatten().tolist(), token_weights(lengths, args)
        replies = [
            {
                "prompt": numbers[n // args.num_generations],
                "tokens": rollout.tokens,
                "advantage": gains[n],
                "weight": weights[n],
            }
            for n, rollout in enumerate(groups.rollouts)
            if lengths[n] and (gains[n] or args.beta)
        ]
        self._warn_if_idle(groups, any(reply["advantage"] for reply in replies))
        self._add_logprobs(replies)
        metrics = groups.metrics()
        counts = dict.fromkeys(metrics, 1) | dict.fromkeys(
            ("kl", "clip_ratio/region_mean"), sum(lengths)
        )
        metrics |= {f"count/{name}": count for name, count in counts.items()}
        return {"replies": replies, "metrics": metrics | {"clip_ratio/region_mean": 0}}

    def _add_logprobs(self, replies: list[dict[str, Any]]) -> None:
        """Gives each reply those of the reference, and of the weights that sampled it."""
        trainer, args = self.trainer, self.args
        if not (replies and (args.beta or args.num_iterations > 1)):
            return
        ours = [reply for pieces in self._micro_batches(replies) for p in pieces for reply in p]
        scores = {}
        if args.beta:
            scores["reference_logprobs"] = trainer.reference.score(ours)
        if args.num_iterations > 1:
            scores["old_logprobs"] = AllRanks(trainer.parallel).score(ours)
        for reply, example in zip(replies, self._examples(replies), strict=True):
            length = len(reply["tokens"])
            reply |= {name: found[example.digest][:length] for name, found in scores.items()}

    def _batched(self, replies: list[dict[str, Any]]) -> Step:
        if not (micro_batches := self._micro_batches(replies)):
            # The optimizer still steps, with a zero gradient, as if the replies had been computed.
            return Step([Batch.filler(self.batcher.collator.flat)])
        singly = [[[reply] for piece in pieces for reply in piece] for pieces in micro_batches]
        return Step.of(self.batcher.collator, singly)

    def _examples(self, replies: list[dict[str, Any]]) -> list[ScoredReply]:
        examples = []
        for reply in replies:
            own = {key: value for key, value in reply.items() if key not in ("prompt", "tokens")}
            prompt = prompt_tokens(self.prompts.examples.example(reply["prompt"]))
            examples.append(ScoredReply(*with_reply(prompt, reply["tokens"]), **own))
        return examples

    def _micro_batches(self, replies: list[dict[str, Any]]) -> list[Sequence[Any]]:
        """This rank's micro-batches. Each is a list of pieces, whose replies share a prompt.

        A group stays in one piece if it then has no more tokens than the batch size's number of
        replies would have, each with a prompt of its own.
        """
        args = self.args
        size, groups = args.per_device_train_batch_size, dict[int, list[ScoredReply]]()
        for reply, example in zip(replies, self._examples(replies), strict=True):
            groups.setdefault(reply["prompt"], []).append(example)
        is_shared = self.batcher.tree_limit is not None
        pieces, lengths = [], []
        for group in groups.values():
            longest, shared = max(map(len, group)), len(prompt_tokens(group[0])) * is_shared
            most = (size * longest - shared) // (longest - shared)
            most = min(most, args.global_batch // self.batcher.world_size)
            count = math.ceil(len(group) / most)
            pieces += [group[start::count] for start in range(count)]
            lengths += [shared + sum(len(e) - shared for e in piece) for piece in pieces[-count:]]
        pieces_per_batch = max(size // max(map(len, pieces), default=1), 1)
        batcher = dataclasses.replace(self.batcher, batch_size=pieces_per_batch)
        return batcher.micro_batches(pieces, lengths) if pieces else []

    def _warn_if_idle(self, groups: Groups, has_advantage: bool) -> None:
        self._idle_rounds = 0 if has_advantage else self._idle_rounds + 1
        if self._idle_rounds not in _WARN_AFTER:
            return
        if all(rollout.is_truncated for rollout in groups.rollouts):
            cause = "Every reply was cut off. Raise max_completion_length"
        else:
            cause = (
                "Each prompt's replies all got the same reward. If that goes on, the task is too "
                "easy or too hard for the model, or the reward too coarse"
            )
        steps = "a step" if self._idle_rounds == 1 else f"{self._idle_rounds} batches in a row"
        self.trainer.note(
            f"No reply had an advantage in {steps}, so the rewards taught nothing. {cause}."
        )
