"""Each benchmark's source, prompt and scoring. They are lm-eval's, so scores are comparable."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from llm.evaluation.benchmarks import subjects

SCORING = {
    "letters": "the likeliest letter",
    "texts": "the likeliest choice; acc_norm divides its log-probability by its characters",
    "number": "the greedy answer's number after `####`; acc_flexible takes its last number",
}


@dataclass(frozen=True)
class Task:
    name: str
    scoring: Literal["letters", "texts", "number"] = "letters"
    header: str = ""
    question: str = "{question}\n{options}\nAnswer:"
    shots: int = 0
    # In order of preference. "" stands for files whose names do not give a split.
    splits: tuple[str, ...] = ("test", "val", "", "dev", "train")
    shot_splits: tuple[str, ...] = ("dev", "train")
    hub: str = ""
    hub_configs: tuple[str, ...] = ()
    categories: Mapping[str, str] = field(default_factory=dict)
    titles: Mapping[str, str] = field(default_factory=dict)

    def header_for(self, subject: str) -> str:
        return self.header.format(subject=self.titles.get(subject, subject.replace("_", " ")))


_OPEN_QUESTION = "Question: {question}\nAnswer:"
_TASKS = (
    Task(
        "mmlu",
        header="The following are multiple choice questions (with answers) about {subject}.\n\n",
        shots=5,
        hub="cais/mmlu",
        hub_configs=("all",),
        categories=subjects.MMLU_CATEGORIES,
    ),
    Task(
        "ceval",
        header="以下是中国关于{subject}的单项选择题，请选出其中的正确答案。\n\n",  # noqa: RUF001
        question="{question}\n{options}\n答案：",  # noqa: RUF001
        shots=5,
        splits=("val", "test", "", "dev"),
        hub="ceval/ceval-exam",
        hub_configs=tuple(subjects.CEVAL_TITLES),
        categories=subjects.CEVAL_CATEGORIES,
        titles=subjects.CEVAL_TITLES,
    ),
    Task(
        "gsm8k",
        "number",
        question=_OPEN_QUESTION,
        shots=5,
        shot_splits=("train",),
        hub="openai/gsm8k",
        hub_configs=("main",),
    ),
    Task(
        "arc",
        "texts",
        question=_OPEN_QUESTION,
        shot_splits=("train", "dev", "val"),
        hub="allenai/ai2_arc",
        hub_configs=("ARC-Challenge", "ARC-Easy"),
    ),
    Task("choice"),
    Task("ppl", hub="Salesforce/wikitext", hub_configs=("wikitext-2-raw-v1",)),
)
TASKS = {task.name: task for task in _TASKS}
