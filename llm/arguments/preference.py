"""The objective, and the settings of preference tuning: DPO and its family, KTO, reward models."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llm.arguments.base import Arguments, UnusedReasons, option
from llm.arguments.stages import STAGES, Stage

# `llm/objectives/pair_losses.py` has their formulas.
PAIR_LOSSES = (
    *("sigmoid", "hinge", "ipo", "orpo", "simpo", "robust", "dpop", "sppo_hard", "nca_pair"),
    *("kto_pair", "bco_pair", "apo_zero", "apo_down", "sigmoid_norm", "or", "sft"),
)
KTO_LOSSES = ("kto", "apo_zero_unpaired")
GRPO_LOSSES = ("dapo", "grpo", "dr_grpo", "bnpo")
_LOSSES = {"dpo": PAIR_LOSSES, "kto": KTO_LOSSES, "grpo": GRPO_LOSSES}
WITHOUT_REFERENCE = ("orpo", "simpo", "or", "sft")
_SMOOTHED = ("sigmoid", "robust", "simpo")
# The fields that each stage reads, besides `disable_dropout`.
LOSS_FIELDS = {
    "dpo": (
        *("beta", "loss_type", "loss_weights", "label_smoothing", "sft_loss_ratio"),
        *("sft_loss_average", "simpo_gamma", "dpop_lambda", "ld_alpha", "ld_reference"),
        "reference_free",
    ),
    "kto": ("beta", "loss_type", "desirable_weight", "undesirable_weight"),
    "rm": ("center_rewards_coefficient", "reward_regularization"),
    "distill": (
        *("teacher_model_name_or_path", "teacher_weight_quantize_algo", "beta", "lmbda"),
        *("distill_temperature", "sft_loss_ratio", "max_completion_length", "rollout_batch_size"),
    ),
    "grpo": (
        *("reward_funcs", "reward_weights", "num_generations", "num_generations_eval", "beta"),
        *("loss_type", "max_completion_length", "num_iterations", "epsilon", "epsilon_high"),
        *("delta", "importance_sampling_level", "scale_rewards", "mask_truncated_completions"),
        *("use_bias_correction_kl", "rollout_batch_size", "save_rollouts_steps"),
    ),
}

_NOT_WITH_PREFERENCES = {
    "train_on_prompt": "only the replies are compared",
    **dict.fromkeys(("eval_with_do_generation", "metrics"), "its rows have no reference answers"),
}
_NOT_WITH_REWARDS = {
    "eval_tasks": "a reward model cannot answer questions",
    "prefix_tuning": "PEFT's prefixes for classifiers are of another kind",
}


@dataclass(kw_only=True)
class PreferenceArgument(Arguments):
    """What the run minimizes."""

    stage: str = option(
        "sft",
        "What to train for. `sft` imitates replies. `dpo` prefers a chosen reply to a rejected "
        "one, by any `loss_type`. `kto` learns from replies rated good or bad. `rm` trains a "
        "reward model on pairs. `distill` imitates a teacher's probabilities. `grpo` learns from "
        "rewards for its own replies.",
        tuple(STAGES),
    )
    beta: float = option(
        0.1,
        "With `dpo` and `kto`, how strongly the model is held to the reference. With ORPO, the "
        "weight of the odds-ratio term. With `grpo`, the weight of the KL penalty, by default 0. "
        "With `distill`, the divergence: from forward KL at 0, the default, to reverse KL at 1.",
        at_least=0,
    )
    loss_type: list[str] | None = option(
        None,
        "The loss, or several to add up. If unset, `sigmoid` with `dpo`, `kto` with `kto`, and "
        "`dapo` with `grpo`.",
        (*PAIR_LOSSES, *KTO_LOSSES, *GRPO_LOSSES),
    )
    loss_weights: list[float] | None = option(
        None, "The weight of each entry of `loss_type`. If unset, 1 for each.", at_least=0
    )
    label_smoothing: float = option(
        0.0,
        "The probability that a pair is labelled the wrong way round, for the losses `sigmoid`, "
        "`robust` and `simpo`.",
        at_least=0,
        below=0.5,
    )
    sft_loss_ratio: float = option(
        0.0,
        "Add the cross-entropy of the chosen reply, or with `distill` of the row's reply, to the "
        "loss, with this weight.",
        at_least=0,
    )
    sft_loss_average: str | None = option(
        None,
        "What that cross-entropy is a mean over: all `reply_tokens` of the step, its `replies` "
        "(each a mean over its own tokens), or `all_tokens`, which includes the prompts. If unset, "
        "`all_tokens` with ORPO, and else `reply_tokens`.",
        ("reply_tokens", "replies", "all_tokens"),
    )
    simpo_gamma: float = option(0.5, "SimPO's target margin.", at_least=0)
    dpop_lambda: float = option(
        50.0, "DPOP's penalty on a chosen reply that becomes less likely.", at_least=0
    )
    ld_alpha: float | None = option(
        None,
        "LD-DPO: the weight of the longer reply's tokens past the length of the shorter one. If "
        "unset, they count in full.",
        at_least=0,
        at_most=1,
    )
    ld_reference: bool = option(
        True, "Apply `ld_alpha` to the reference's log-probabilities too, as TRL does."
    )
    reference_free: bool = option(
        False, "Use no reference: its log-probabilities count as 0. ORPO and SimPO never use one."
    )
    desirable_weight: float = option(1.0, "KTO's weight for replies rated good.", at_least=0)
    undesirable_weight: float = option(1.0, "KTO's weight for replies rated bad.", at_least=0)
    center_rewards_coefficient: float = option(
        0.0,
        "With `rm`, the weight of (chosen reward + rejected reward)², which centers rewards on 0.",
        at_least=0,
    )
    reward_regularization: float = option(
        0.0, "With `rm`, the weight of the mean squared reward.", at_least=0
    )
    disable_dropout: bool = option(
        True,
        "In every stage but `sft`, turn all dropout off, LoRA's included, so that noise does not "
        "count as a difference between two replies or two models.",
    )

    def _resolve(self) -> Iterator[str]:
        yield from super()._resolve()
        if (known := _LOSSES.get(self.stage)) is None:
            return
        if unknown := [name for name in self.loss_type or () if name not in known]:
            yield f"loss_type = {unknown[0]!r}: stage {self.stage} has only {', '.join(known)}."
        if self.stage != "dpo" and len(self.loss_type or ()) > 1:
            yield f"loss_type: stage {self.stage} takes one loss."
        if self.stage != "grpo" and not self.beta:
            yield f"beta = 0: must be above 0 with stage {self.stage}."
        count = len(self.loss_type or known[:1])
        if self.stage == "dpo" and self.loss_weights and len(self.loss_weights) != count:
            yield f"loss_weights = {self.loss_weights}: give one for each of the {count} losses."

    @property
    def stage_spec(self) -> Stage:
        return STAGES[self.stage]

    @property
    def losses(self) -> list[str]:
        return self.loss_type or list(_LOSSES.get(self.stage, ())[:1])

    @property
    def turns_dropout_off(self) -> bool:
        """Whether dropout is turned off for this run."""
        return self.disable_dropout and self.stage in LOSS_FIELDS

    def stage_faults(self, *groups: Arguments | None) -> Iterator[str]:
        """The keys of these other argument groups that this stage cannot honour."""
        if self.stage_spec.rows not in ("pairs", "ratings"):
            return
        refused = _NOT_WITH_PREFERENCES | (
            _NOT_WITH_REWARDS if self.stage_spec.trains_reward_model else {}
        )
        for name, reason in refused.items():
            if any(getattr(group, name, None) for group in (self, *groups)):
                yield f"{name} cannot be used with stage {self.stage}: {reason}. Remove one."

    def objective_settings(self) -> dict[str, Any]:
        """The fields that shape this stage's loss."""
        names = (*LOSS_FIELDS[self.stage], "disable_dropout") if self.stage in LOSS_FIELDS else ()
        return {name: self.losses if name == "loss_type" else getattr(self, name) for name in names}

    def unused(self) -> Iterator[tuple[str, str]]:
        yield from super().unused()
        reasons, losses = UnusedReasons(), set(self.losses)
        listed = f"loss_type is {', '.join(self.losses)}"
        reasons.unless(losses & {*_SMOOTHED}, listed, "label_smoothing")
        reasons.unless("simpo" in losses, listed, "simpo_gamma")
        reasons.unless("dpop" in losses, listed, "dpop_lambda")
        reasons.unless(self.stage != "dpo" or losses - {"or", "sft"}, listed, "beta")
        reasons.unless(losses - {*WITHOUT_REFERENCE}, listed, "ld_alpha")
        reasons.unless(self.ld_alpha is not None, "ld_alpha is not set", "ld_reference")
        has_sft = self.sft_loss_ratio or losses & {"orpo", "sft"}
        reasons.unless(has_sft, "sft_loss_ratio is 0", "sft_loss_average")
        every = {"disable_dropout", *(name for names in LOSS_FIELDS.values() for name in names)}
        read = (*LOSS_FIELDS[self.stage], "disable_dropout") if self.stage in LOSS_FIELDS else ()
        reasons |= dict.fromkeys(sorted(every - {*read}), f"stage is {self.stage}")
        yield from reasons.of(self)
