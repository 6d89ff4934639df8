"""What distillation and GRPO add to a run: a teacher or rewards, and the sampling of replies."""

import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from llm.arguments import GenerateArgument, ModelArgument, TrainingArguments
from llm.data import Examples, text_windows
from llm.data.batching.batches import Batch
from llm.data.batching.steps import EpochSteps, StepSource
from llm.data.preference.prompts import WITHOUT_ANSWER
from llm.errors import InputError
from llm.inference.engine import context_length
from llm.modeling.data_checks import check_examples_fit
from llm.objectives.distill import Distillation
from llm.objectives.grpo import GRPO
from llm.training.frozen_model import TEACHER_KEY, TeacherModel, dtype_beside, naming, open_teacher
from llm.training.rollouts.distill_steps import OnPolicySteps, with_samples
from llm.training.rollouts.grpo_steps import GRPOSteps
from llm.training.rollouts.prompts import Prompts
from llm.training.rollouts.rewards import Rewards
from llm.training.rollouts.sampler import EVALUATION, RolloutSampler
from llm.training.rollouts.scoring import GroupScorer

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer


def check_post_training(
    model_args: ModelArgument, args: TrainingArguments, tokenizer: Any, splits: Mapping[str, Any]
) -> None:
    """The checks of the teacher and the rewards that need no weights."""
    _check_prompts(args, splits)
    if args.stage == "distill":
        open_teacher(model_args, args, tokenizer)
    elif args.stage == "grpo":
        rewards = Rewards(model_args, args, tokenizer)
        for examples in splits.values():
            rewards.prompts_of(examples)


def _check_prompts(args: TrainingArguments, splits: Mapping[str, Any]) -> None:
    for name, examples in splits.items() if args.samples_replies else ():
        shapes = examples.account.shapes.keys()
        is_text = examples.row_kind != "prompts" and shapes & {"text", text_windows.SHAPE}
        if is_text and (name == "train" or args.needs_only_prompts):
            raise InputError(
                f"The {name} split has plain text, which has no prompt to sample a reply to. Set "
                "lmbda to 0, or give rows with prompts."
            )
        needs_answers = name != "train" and (args.metrics or examples.args.eval_with_do_generation)
        if needs_answers and any(shape.endswith(WITHOUT_ANSWER) for shape in shapes):
            raise InputError(
                f"The {name} split has rows without an answer, so replies cannot be compared "
                "with one. Remove metrics and eval_with_do_generation."
            )


class PostTraining:
    """A trainer has one in every stage. In the others it changes nothing."""

    def __init__(self, trainer: "SFTTrainer", sampling: GenerateArgument) -> None:
        self.trainer, self.args, self.sampling = trainer, trainer.settings, sampling
        self.objective = trainer.criterion.objective
        # What must be unchanged for the run to resume, besides the training arguments.
        self.identity: dict[str, Any] = {}
        self._dev_prompts: Prompts | None = None
        if self.args.samples_replies:
            if trainer.processing_class is None:
                raise InputError("Sampling needs the tokenizer. Pass it as processing_class.")
            _check_prompts(self.args, trainer.splits)
            self.sampler = RolloutSampler(trainer, sampling)
            self.identity |= self.sampler.settings
        if isinstance(self.objective, Distillation):
            self.objective.teacher = self._load_teacher()
            self.objective.temperature = self.args.distill_temperature or sampling.temperature
            self.identity["the softmax's temperature"] = self.objective.temperature
        elif isinstance(self.objective, GRPO):
            self.objective.temperature = sampling.temperature
            self.scorer = GroupScorer(trainer, self.sampler, self._load_rewards())

    def steps(self, rows: StepSource) -> StepSource:
        """The run's steps, given those of its rows."""
        if not (self.args.samples_replies and isinstance(rows, EpochSteps)):
            return rows
        if isinstance(self.objective, Distillation):
            return OnPolicySteps(rows, self.sampler, self.objective)
        prompts = self.scorer.rewards.prompts_of(rows.dataset)
        return GRPOSteps(self.trainer, rows, prompts, self.scorer)

    def held_out_batches(self, steps: EpochSteps) -> Iterator[list[Batch]]:
        """An evaluation's batches, step by step. Every rank must take them all."""
        is_sampled = self.args.needs_only_prompts
        if isinstance(self.objective, Distillation):
            self.objective.is_on_policy = is_sampled
        if not is_sampled:
            return (step.batches for step in steps)
        # All sampling comes first, since sharded ranks score their batches in lockstep.
        collator, seed = steps.batcher.collator, (EVALUATION,)
        return iter([with_samples(step, collator, self.sampler, seed).batches for step in steps])

    def reward_scores(self, examples: Examples) -> dict[str, float]:
        """GRPO's evaluation. Its `loss` is minus the mean reward, so that lower is better."""
        began, prompts = time.perf_counter(), self._held_out_prompts(examples)
        size = self.args.num_generations_eval
        scores = self.scorer(prompts, range(len(prompts)), size, (EVALUATION,)).metrics()
        totals = {"samples": len(prompts), "runtime": time.perf_counter() - began}
        self.trainer.criterion.metric_names.update(filter(self.objective.is_printed, scores))
        return {"loss": 0.0 - scores.get("reward", float("nan"))} | scores | totals

    def _held_out_prompts(self, examples: Examples) -> Prompts:
        """The dev split is scored again and again, so its rows are read and checked only once."""
        if self._dev_prompts is not None and self._dev_prompts.examples is examples:
            return self._dev_prompts
        prompts = self.scorer.rewards.prompts_of(examples)
        if examples is self.trainer.eval_dataset:
            self._dev_prompts = prompts
        return prompts

    def _load_teacher(self) -> TeacherModel:
        trainer, dtype = self.trainer, dtype_beside(self.trainer.runner.precision)
        loader = open_teacher(trainer.origin.args, self.args, trainer.processing_class, dtype)
        with naming(TEACHER_KEY):
            teacher = TeacherModel(loader.load(), self.args.fast_path)
            check_examples_fit(teacher.model, trainer.splits)
        teacher.replaced_end = trainer.runner.replaced_end
        if self.args.samples_replies:
            self.sampler.positions = min(self.sampler.positions, context_length(teacher.model))
        self.identity["the teacher (its weights)"] = teacher.description["fingerprint"]
        for fallback in teacher.fallbacks:
            trainer.note(f"The teacher: {fallback}")
        return teacher

    def _load_rewards(self) -> Rewards:
        trainer = self.trainer
        rewards = Rewards(trainer.origin.args, self.args, trainer.processing_class)
        for reward in rewards.models:
            reward.load()
            self.identity[f"{reward.name} (its weights)"] = reward.model.description["fingerprint"]
            for fallback in reward.model.fallbacks:
                trainer.note(f"The reward model: {fallback}")
        return rewards
