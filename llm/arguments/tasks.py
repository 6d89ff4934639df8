"""Which benchmarks to score, and by which protocol."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self

from llm.arguments.base import Arguments, UnusedReasons, option
from llm.arguments.parsing import values
from llm.arguments.paths import resolve_path
from llm.errors import InputError

# Each task's scores. The first is the main one.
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
    """The benchmarks to run, and how their questions are asked."""

    task: list[str] | None = option(
        None,
        "One or more benchmarks. `choice` is your own multiple-choice data.",
        tuple(TASK_SCORES),
    )
    data_path: list[str] | None = option(
        None,
        "The benchmark data: one file or folder per task, or one folder with a subfolder per task. "
        "If unset, it is downloaded from the hub.",
    )
    encoding: str | None = option(
        None,
        "The text encoding of all data files, such as `gbk`. If unset, UTF-8.",
        check=values.check_text_encoding,
    )
    subjects: list[str] | None = option(None, "Evaluate only these subjects or categories.")
    limit: int | None = option(
        None,
        "Evaluate only the first N questions of each subject, or the first N windows for `ppl`.",
        at_least=1,
    )
    num_fewshot: int | None = option(
        None,
        "The number of solved examples in each prompt. If unset, 5, or 0 for `arc` and `choice`.",
        at_least=0,
    )
    apply_chat_template: bool = option(
        False,
        "Format each question with the chat template. Few-shot examples become earlier turns.",
    )
    max_length: int | None = option(
        None,
        "The maximum number of tokens in a prompt and its answer. If unset, the model's limit.",
        at_least=8,
    )
    max_new_tokens: int = option(
        256, "The maximum number of tokens in an answer to `gsm8k`.", at_least=1
    )
    ppl_length: int | None = option(
        None,
        "The number of tokens in each window of `ppl`. If unset, 2,048, or the model's limit if "
        "that is lower.",
        at_least=2,
    )
    ppl_protocol: str = option(
        "every_token",
        "How `ppl` cuts the text. `whole_windows` is the protocol of quantization papers: it adds "
        "no BOS token, and drops a shorter last window.",
        ("every_token", "whole_windows"),
    )

    @classmethod
    def nested(cls, keys: Mapping[str, Any], owner: str) -> Self:
        """Builds one from the JSON object in the field `owner`, such as `eval_tasks`."""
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

    def unused(self) -> Iterator[tuple[str, str]]:
        tasks, reasons = set(self.task or ()), UnusedReasons()
        prompting = ("num_fewshot", "apply_chat_template", "max_length")
        reasons.unless(tasks != {"ppl"}, "ppl asks no questions", *prompting)
        reasons.unless(tasks - {"ppl", "gsm8k"}, "these tasks have no subjects", "subjects")
        reasons.unless("gsm8k" in tasks, "only gsm8k generates", "max_new_tokens")
        reasons.unless("ppl" in tasks, "ppl is not among the tasks", "ppl_length", "ppl_protocol")
        reasons.unless(self.data_path, "data_path is not set", "encoding")
        yield from reasons.of(self)
