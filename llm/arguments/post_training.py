"""The settings of distillation and GRPO. Their names are TRL's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llm.arguments import limits, methods
from llm.arguments.base import Arguments, UnusedReasons, option
from llm.arguments.generate import GenerateArgument
from llm.arguments.metrics import read_metrics
from llm.arguments.parallel_dims import ParallelDims
from llm.arguments.parsing import values
from llm.arguments.preference import PreferenceArgument
from llm.arguments.rewards import REWARDS_HELP, reward_faults, reward_kind

# The keys of `GenerateArgument` that make sampling random. A run's `metrics` do not use them.
_RANDOM_FIELDS = ("temperature", "top_p", "top_k")
_ROLLOUT_FIELDS = (*_RANDOM_FIELDS, "repetition_penalty", "stop_strings")
_CLIPPING = ("epsilon", "epsilon_high", "delta")


@dataclass(kw_only=True)
class PostTrainingArgument(PreferenceArgument):
    """What the run minimizes, if it has a teacher or rewards."""

    teacher_model_name_or_path: str | None = option(
        None,
        "With `distill`, the teacher: any model or adapter that `sculler generate` can run. Under "
        "`do_qat`, the default is the model itself, unquantized.",
    )
    teacher_weight_quantize_algo: str | None = option(
        None, "Quantize the teacher's linear layers as it loads.", methods.WEIGHT_QUANTIZE_ALGOS
    )
    lmbda: float = option(
        0.0,
        "With `distill`, the share of steps that learn on the student's own samples. The others "
        "learn on the rows' replies.",
        at_least=0,
        at_most=1,
    )
    distill_temperature: float | None = option(
        None,
        "The temperature of the teacher's and the student's softmax. If unset, `temperature`.",
        at_least=1 / limits.MAX_FACTOR,
        at_most=limits.MAX_FACTOR,
    )
    reward_funcs: list[str] | None = option(None, REWARDS_HELP, parse=read_metrics)
    reward_weights: list[float] | None = option(
        None, "The weight of each entry of `reward_funcs`. If unset, 1 for each."
    )
    num_generations: int = option(
        8,
        "With `grpo`, the number of replies to sample for each prompt. Batch sizes count replies.",
        at_least=2,
        at_most=limits.MAX_BATCH,
    )
    num_generations_eval: int = option(
        1, "The number of replies for each dev or test prompt.", at_least=1, at_most=10_000
    )
    max_completion_length: int = option(
        512, "The maximum number of tokens in a sampled reply.", at_least=1
    )
    rollout_batch_size: int | None = option(
        None,
        "The number of replies that a device samples at a time. If unset, all that it needs for a "
        "step. Lower it to save memory.",
        at_least=1,
    )
    num_iterations: int = option(
        1, "The number of optimizer steps on each batch of sampled replies.", at_least=1
    )
    epsilon: float = option(
        0.2, "Probability ratios are clipped to 1 ± epsilon.", at_least=0, at_most=1
    )
    epsilon_high: float | None = option(
        None, "A separate epsilon for the upper bound, such as DAPO's 0.28.", at_least=0
    )
    delta: float | None = option(
        None, "A cap on the probability ratio that also holds for a negative advantage.", above=1
    )
    importance_sampling_level: str = option(
        "token",
        "Whether each `token` has its own probability ratio, or each `sequence` has one (GSPO).",
        ("token", "sequence"),
    )
    scale_rewards: str = option(
        "group",
        "Divide advantages by the standard deviation of the rewards in their `group`, in the whole "
        "`batch`, or by `none`.",
        ("group", "batch", "none"),
    )
    mask_truncated_completions: bool = option(
        False, "Leave replies that reach `max_completion_length` out of the loss."
    )
    use_bias_correction_kl: bool = option(
        True,
        "Weight GRPO's KL penalty by the probability ratio, as TRL does. The paper does not.",
    )
    save_rollouts_steps: float = option(
        0.02,
        "Add a prompt's replies and rewards to `rollouts.jsonl` every N steps. A value below 1 is "
        "a fraction of all steps, and 0 saves none.",
        at_least=0,
        check=values.check_count_or_fraction,
    )

    def _resolve(self) -> Iterator[str]:
        yield from super()._resolve()
        if self.stage in ("distill", "grpo") and not self.is_set("beta"):
            self.beta = 0.0
        if self.stage == "distill" and self.beta > 1:
            yield f"beta = {self.beta}: must be from 0 (forward KL) to 1 (reverse KL)."
        if self.stage != "grpo":
            return
        if not self.reward_funcs:
            yield "stage grpo needs reward_funcs, such as exact_match, or file.py:function."
        yield from reward_faults(self.reward_funcs or [])
        if self.reward_weights and len(self.reward_weights) != len(self.reward_funcs or ()):
            yield f"reward_weights = {self.reward_weights}: give one for each of reward_funcs."

    @property
    def samples_replies(self) -> bool:
        """Whether the model learns on replies that it samples itself."""
        return self.stage == "grpo" or (self.stage == "distill" and self.lmbda > 0)

    @property
    def needs_only_prompts(self) -> bool:
        return self.stage == "grpo" or (self.stage == "distill" and self.lmbda == 1)

    @property
    def data_stage(self) -> str:
        """The stage whose kind of rows this run reads."""
        return "grpo" if self.needs_only_prompts else self.stage

    @property
    def sampling_fields(self) -> tuple[str, ...]:
        """The keys of `GenerateArgument` that the training itself reads."""
        if self.samples_replies:
            return _ROLLOUT_FIELDS
        return ("temperature",) if self.stage == "distill" and not self.distill_temperature else ()

    def layout_faults(self, global_batch: int, parallel_dims: ParallelDims) -> Iterator[str]:
        if self.stage in ("distill", "grpo") and parallel_dims.tensor * parallel_dims.pipeline > 1:
            yield (
                f"stage {self.stage} cannot run under tensor or pipeline parallelism. Use sharding "
                "instead."
            )
        if self.stage == "grpo" and global_batch % self.num_generations:
            yield (
                f"A step has {global_batch} replies (batch size x accumulation x processes), which "
                f"must be a multiple of num_generations, {self.num_generations}."
            )

    def evaluation_sampling(self, sampling: GenerateArgument) -> GenerateArgument:
        """How `metrics` generate. Where the training has a temperature, they are greedy."""
        if self.stage not in ("distill", "grpo"):
            return sampling
        greedy = sampling.without(*_RANDOM_FIELDS)
        if self.needs_only_prompts and not greedy.max_new_tokens:
            greedy.max_new_tokens = self.max_completion_length
        return greedy

    def unused_sampling(
        self, sampling: GenerateArgument, generates: bool
    ) -> Iterator[tuple[str, str]]:
        """The keys of `sampling` without an effect. `generates` is whether an evaluation does."""
        rest = sampling.without(*self.sampling_fields)
        if self.stage in ("distill", "grpo"):
            given = filter(rest.was_given, _RANDOM_FIELDS)
            yield from ((name, "nothing is sampled") for name in given)
            rest = rest.without(*_RANDOM_FIELDS)
        for name, reason in rest.unused(generates):
            is_mistaken = name == "max_new_tokens" and self.samples_replies
            yield name, "max_completion_length limits the samples" if is_mistaken else reason

    def stage_faults(self, *groups: Arguments | None) -> Iterator[str]:
        yield from super().stage_faults(*groups)
        for sampling in (group for group in groups if isinstance(group, GenerateArgument)):
            if "temperature" in self.sampling_fields and not sampling.temperature:
                yield f"temperature = 0: stage {self.stage} needs a temperature above 0."
            if self.samples_replies and sampling.was_given("top_k") and sampling.top_k == 1:
                yield f"top_k = 1 is greedy, and stage {self.stage} samples. Remove the key."
        refused = {"lazy": "its prompts are read whole", "train_on_prompt": "it samples replies"}
        if self.needs_only_prompts:
            refused["ignore_empty_think"] = "no row has reasoning, so it would turn thinking off"
            refused["zero_padding"] = "its batches count replies, and have no padding anyway"
        for name, reason in refused.items() if self.samples_replies else ():
            if any(getattr(group, name, None) for group in groups):
                yield f"{name} cannot be used with stage {self.stage}: {reason}. Remove {name}."

    def objective_settings(self) -> dict[str, Any]:
        settings = super().objective_settings()
        if self.stage == "grpo":  # a file, a model or a server may move
            settings["reward_funcs"] = [
                "server" if reward_kind(entry) == "server" else entry.rpartition("/")[2]
                for entry in self.reward_funcs or ()
            ]
        # These only score or record. The teacher is known by its weights, wherever they are.
        for name in ("num_generations_eval", "rollout_batch_size", "save_rollouts_steps"):
            settings.pop(name, None)
        settings.pop("teacher_model_name_or_path", None)
        return settings

    def unused(self) -> Iterator[tuple[str, str]]:
        yield from super().unused()
        reasons = UnusedReasons()
        if self.stage == "distill":
            reasons.unless(self.lmbda, "lmbda is 0", "max_completion_length", "rollout_batch_size")
            reasons.unless(self.lmbda < 1, "lmbda is 1", "sft_loss_ratio")
        elif self.stage == "grpo":
            reasons.unless(self.num_iterations > 1, "num_iterations is 1", *_CLIPPING)
            reasons.unless(self.beta, "beta is 0", "use_bias_correction_kl")
        yield from reasons.of(self)
