"""On-policy distillation: in some steps, the student's own samples replace the rows' replies."""

import math
from collections.abc import Sequence

from llm.data.batching.batches import Collator, Step
from llm.data.batching.steps import EpochSteps, StepSource
from llm.data.examples import Example
from llm.objectives.distill import Distillation
from llm.training.rollouts.prompts import prompt_tokens, with_reply
from llm.training.rollouts.sampler import TRAINING, Rollout, RolloutRequest, RolloutSampler


class OnPolicySteps(StepSource):
    """A share `lmbda` of the steps, evenly spread, learn on samples."""

    def __init__(self, rows: EpochSteps, sampler: RolloutSampler, objective: Distillation) -> None:
        self.rows, self.batcher = rows, rows.batcher
        self.sampler, self.objective = sampler, objective

    def __len__(self) -> int:
        return len(self.rows)

    def describe(self) -> str:
        return self.rows.describe()

    def set_token_budget(self, tokens: int) -> None:
        """The samples' lengths are not known when the micro-batches are chosen, so none merge."""

    def step(self, number: int) -> Step:
        step, share = self.rows.step(number), self.objective.args.lmbda
        self.objective.is_on_policy = math.floor((number + 1) * share) > math.floor(number * share)
        if not self.objective.is_on_policy:
            return step
        return with_samples(step, self.batcher.collator, self.sampler, (TRAINING, number))


def with_samples(
    step: Step, collator: Collator, sampler: RolloutSampler, seed: tuple[int, ...]
) -> Step:
    """The same step, with a sample in place of each example's last reply. Every rank calls it."""
    requests = [
        RolloutRequest(prompt_tokens(example), (*seed, int(example.digest[:8], 16)))
        for example in step.examples
    ]
    answered = iter(_examples(requests, sampler.sample(requests)))
    return Step.of(collator, [[[next(answered)] for _ in batch.members] for batch in step.batches])


def _examples(requests: Sequence[RolloutRequest], rollouts: Sequence[Rollout]) -> list[Example]:
    return [
        Example(*with_reply(request.prompt, rollout.tokens))
        for request, rollout in zip(requests, rollouts, strict=True)
    ]
