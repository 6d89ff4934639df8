"""Which benchmarks to score, and by which protocol."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self

from llm.arguments.base import Arguments, option
from llm.arguments.parsing.config_files import encoding_fault
from llm.arguments.paths import resolve_path
from llm.errors import InputError

# Each task's scores. The first is its headline.
TASK_SCORES = {
    "mmlu": ("acc",),
    "ceval": ("acc",),
    "gsm8k": ("acc", "acc_flexible"),
    "arc": ("acc", "acc_norm"),
    "choice": ("acc",),
    "ppl": ("perplexity",),
}


@dataclasses.dataclass(kw_only=True)
class TaskArgument(Arguments):
    """The benchmarks, and their protocol."""

    task: list[str] | None = option(
        None, "One or more. `choice` is your own multiple-choice data.", tuple(TASK_SCORES)
    )
    data_path: list[str] | None = option(
        None,
        "A file or folder for each task, or one folder with a subfolder for each. Unset: the hub.",
    )
    encoding: str | None = option(None, "Of all data files, such as `gbk`. Unset: UTF-8.")
    subjects: list[str] | None = option(None, "Only these subjects or categories.")
    limit: int | None = option(
        None, "Only each subject's first N questions, and the first N windows.", at_least=1
    )
    num_fewshot: int | None = option(
        None, "Solved examples in a prompt. Unset: 5, and 0 for `arc` and `choice`.", at_least=0
    )
    apply_chat_template: bool = option(False, "Ask in the chat template, with the shots as turns.")
    max_length: int | None = option(
        None, "The most tokens in a prompt with its answer. Unset: the model's limit.", at_least=8
    )
    max_new_tokens: int = option(256, "The most tokens in an answer to `gsm8k`.", at_least=1)
    ppl_length: int | None = option(
        None, "Tokens in a window of `ppl`. Unset: 2,048, or the model's limit.", at_least=2
    )
    ppl_protocol: str = option(
        "every_token",
        "`whole_windows` is that of quantization papers: no BOS, and no shorter last window.",
        ("every_token", "whole_windows"),
    )

    @classmethod
    def nested(cls, keys: Mapping[str, Any], owner: str) -> Self:
        """Builds one from the object that is another field's value."""
        names = [field.name for field in dataclasses.fields(TaskArgument)]
        try:
            if unknown := [key for key in keys if key not in names]:
                raise InputError(f"no key {unknown[0]!r:.40}. It takes {', '.join(names)}.")
            args = cls(**keys)
            if not args.task:
                raise InputError('task is required, as in {"task": "mmlu"}.')
        except InputError as error:
            raise InputError(*(f"{owner}: {fault}" for fault in error.faults)) from None
        return args

    def _resolve(self) -> Iterator[str]:
        tasks, paths = self.task or [], self.data_path or []
        if len(set(tasks)) < len(tasks):
            yield "task names a benchmark twice. Keep one."
        if tasks and len(paths) not in (0, 1, len(tasks)):
            yield f"data_path has {len(paths)} paths for {len(tasks)} tasks. Give one for each."
        if "choice" in tasks and not paths:
            yield "The task choice scores your own questions. Name their file in data_path."
        for path in paths:
            if not resolve_path(path).exists():
                yield f"data_path = {path!r}: no such file or folder. Remove it to use the hub."
        if fault := self.encoding and encoding_fault(self.encoding):
            yield fault

    def unused(self) -> Iterator[tuple[str, str]]:
        tasks, reasons = set(self.task or ()), dict[str, str]()
        if tasks == {"ppl"}:
            asking = ("num_fewshot", "apply_chat_template", "max_length")
            reasons |= dict.fromkeys(asking, "ppl asks no questions")
        if tasks <= {"ppl", "gsm8k"}:
            reasons["subjects"] = "these tasks have no subjects"
        if "gsm8k" not in tasks:
            reasons["max_new_tokens"] = "only gsm8k generates"
        if "ppl" not in tasks:
            reasons |= dict.fromkeys(("ppl_length", "ppl_protocol"), "ppl is not among the tasks")
        if not self.data_path:
            reasons["encoding"] = "data_path is not set"
        yield from ((name, reason) for name, reason in reasons.items() if self.is_non_default(name))
