"""The values of the `stage` key. Each selects what `finetune` minimizes."""

from typing import Literal, NamedTuple

# What a row holds: a conversation to imitate, a chosen and a rejected reply, one rated reply, or a
# prompt that the model samples its own replies to.
RowKind = Literal["conversations", "pairs", "ratings", "prompts"]


class Stage(NamedTuple):
    # A subclass of `llm.objectives.Objective`, as "module:Class". It is given by name, because
    # arguments are checked before torch is imported.
    objective: str
    # What its evaluations report besides `loss`. `metric_for_best_model` may name any of them.
    metrics: tuple[str, ...] = ()
    rows: RowKind = "conversations"
    # Whether the model gives one score for a text, in place of logits for the next token.
    trains_reward_model: bool = False


_REWARDS = ("rewards/chosen", "rewards/rejected", "rewards/margins")

STAGES = {
    "sft": Stage("llm.objectives.sft:CrossEntropy", metrics=("ppl", "accuracy")),
    "dpo": Stage("llm.objectives.dpo:PairLoss", (*_REWARDS, "rewards/accuracies"), rows="pairs"),
    "kto": Stage("llm.objectives.kto:KTO", _REWARDS, rows="ratings"),
    "rm": Stage(
        "llm.objectives.reward:RewardLoss",
        ("accuracy", "margin"),
        rows="pairs",
        trains_reward_model=True,
    ),
    "distill": Stage("llm.objectives.distill:Distillation", ("agreement",)),
    "grpo": Stage("llm.objectives.grpo:GRPO", ("reward",), rows="prompts"),
}
