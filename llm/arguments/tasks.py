"""Which benchmarks to score, and by which protocol."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self

from llm.arguments.base import Arguments, UnusedReasons, option, same_as
from llm.arguments.data import DataArgument, read_columns
from llm.arguments.generate import GenerateArgument
from llm.arguments.metrics import (
    CUSTOM_TASK,
    METRICS_HELP,
    metric_faults,
    read_metrics,
    score_names,
)
from llm.arguments.parsing import values
from llm.arguments.parsing.values import JsonObject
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
_CUSTOM_FIELDS = (
    *("metrics", "columns", "skip_bad_rows", "long_rows"),
    *("labels", "json_schema", "stop_strings"),
)


@dataclasses.dataclass(kw_only=True)
class TaskArgument(Arguments):
    """The benchmarks or your own rows to score, and how the model is asked."""

    task: list[str] | None = option(
        None,
        "One or more benchmarks. `choice` is your own multiple-choice data, and `custom` your own "
        "rows, which `metrics` scores and implies.",
        (*TASK_SCORES, CUSTOM_TASK),
    )
    metrics: list[str] | None = option(None, METRICS_HELP, parse=read_metrics)
    data_path: list[str] | None = option(
        None,
        "The data: one file or folder per task, or one folder with a subfolder per task. If unset, "
        "a benchmark is downloaded from the hub.",
    )
    encoding: str | None = option(
        None,
        "The text encoding of all data files, such as `gbk`. If unset, UTF-8.",
        check=values.check_text_encoding,
    )
    subjects: list[str] | None = option(None, "Evaluate only these subjects or categories.")
    limit: int | None = option(
        None,
        "Use only the first N questions of each subject, rows of `custom` or windows of `ppl`.",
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
        256,
        "The maximum number of tokens in an answer to `gsm8k`. If set, it limits `custom` too, "
        "which otherwise allows 512, or twice the longest reference if that is more.",
        at_least=1,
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
    columns: JsonObject | None = same_as(DataArgument, "columns")
    skip_bad_rows: bool = same_as(DataArgument, "skip_bad_rows")
    long_rows: str | None = option(
        None,
        "Truncate a prompt of `custom` that is longer than the model allows. If unset, such a row "
        "counts as a bad row.",
        ("truncate",),
    )
    labels: list[str] | None = same_as(GenerateArgument, "labels")
    json_schema: JsonObject | None = same_as(GenerateArgument, "json_schema")
    stop_strings: list[str] | None = same_as(GenerateArgument, "stop_strings")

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

    @property
    def sampling(self) -> GenerateArgument:
        """How the `custom` task generates. It is always greedy."""
        return GenerateArgument(
            max_new_tokens=self.max_new_tokens if self.is_set("max_new_tokens") else None,
            labels=self.labels,
            json_schema=self.json_schema,
            stop_strings=self.stop_strings,
        )

    @property
    def score_names(self) -> list[str]:
        """The built-in scores of these tasks, as in `mmlu_acc`."""
        by_task = TASK_SCORES | {CUSTOM_TASK: tuple(score_names(self.metrics or ()))}
        return [f"{task}_{name}" for task in self.task or () for name in by_task[task]]

    @property
    def uses_chat_template(self) -> bool:
        return self.apply_chat_template or CUSTOM_TASK in (self.task or ())

    def _resolve(self) -> Iterator[str]:
        if self.metrics and not self.task:
            self.task = [CUSTOM_TASK]
        if CUSTOM_TASK in (self.task or ()) and not self.metrics:
            yield "The task custom needs metrics, such as --metrics exact_match."
        yield from metric_faults(self.metrics)
        try:
            self.columns = self.columns and read_columns(self.columns)
            self.labels = self.sampling.labels
        except InputError as error:
            yield from error.faults
        tasks, paths = self.task or [], self.data_path or []
        if len(set(tasks)) < len(tasks):
            yield "task names a benchmark twice. Keep one."
        if tasks and len(paths) not in (0, 1, len(tasks)):
            yield f"data_path has {len(paths)} paths for {len(tasks)} tasks. Give one for each."
        if "choice" in tasks and not paths:
            yield "The task choice scores your own questions. Name their file in data_path."
        hub = "" if tasks == [CUSTOM_TASK] else " Remove it to use the hub."
        for path in paths:
            if not resolve_path(path).exists():
                yield f"data_path = {path!r}: no such file or folder.{hub}"

    def unused(self) -> Iterator[tuple[str, str]]:
        tasks, reasons = set(self.task or ()), UnusedReasons()
        prompting = ("num_fewshot", "apply_chat_template", "max_length")
        reasons.unless(tasks != {"ppl"}, "ppl asks no questions", *prompting)
        if CUSTOM_TASK in tasks and not tasks - {"ppl", CUSTOM_TASK}:
            reasons["num_fewshot"] = "custom uses your prompts as they are"
            reasons["apply_chat_template"] = "custom always uses the model's chat template"
        reasons.unless(CUSTOM_TASK in tasks, "custom is not among the tasks", *_CUSTOM_FIELDS)
        has_subjects = tasks - {"ppl", "gsm8k", CUSTOM_TASK}
        reasons.unless(has_subjects, "these tasks have no subjects", "subjects")
        generates = "gsm8k" in tasks or (CUSTOM_TASK in tasks and not self.labels)
        reasons.unless(generates, "no text is generated", "max_new_tokens")
        reasons.unless(not self.labels, "the reply is the most likely label", "stop_strings")
        reasons.unless("ppl" in tasks, "ppl is not among the tasks", "ppl_length", "ppl_protocol")
        reasons.unless(self.data_path, "data_path is not set", "encoding")
        yield from reasons.of(self)
