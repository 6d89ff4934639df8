"""The values of the `stage` key. Each selects what `finetune` minimizes."""

from typing import NamedTuple


class Stage(NamedTuple):
    # A subclass of `llm.objectives.Objective`, as "module:Class". It is given by name, because
    # arguments are checked before torch is imported.
    objective: str
    # What its evaluations report besides `loss`. `metric_for_best_model` may name any of them.
    metrics: tuple[str, ...] = ()


STAGES = {
    "sft": Stage("llm.objectives.sft:CrossEntropy", metrics=("ppl", "accuracy")),
}
