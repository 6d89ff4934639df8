"""Runs the benchmarks that the arguments name."""

import difflib
import logging
from typing import Any

from llm.arguments import TaskArgument
from llm.arguments.base import warn_unused
from llm.arguments.inference import BATCH_SIZE
from llm.arguments.metrics import CUSTOM_TASK
from llm.arguments.tasks import TASK_SCORES
from llm.data.chat.base_templates import saved_prompt_settings
from llm.data.schemas.row_schema import RowSchema
from llm.data.sources.memory import memory_source
from llm.data.sources.source import Source
from llm.errors import Faults, InputError
from llm.evaluation.benchmarks import grading
from llm.evaluation.benchmarks.loading import (
    PerplexityText,
    QuestionSet,
    load_question_set,
    load_text,
)
from llm.evaluation.benchmarks.perplexity import perplexity
from llm.evaluation.benchmarks.prompting import FewShotPrompter
from llm.evaluation.benchmarks.tasks import SCORING, TASKS
from llm.evaluation.custom_task import CustomTask
from llm.evaluation.inference_runner import InferenceRunner
from llm.evaluation.report import Report
from llm.inference.engine import Engine
from llm.stored import digest

logger = logging.getLogger(__name__)


def evaluate(
    model: Any,
    tokenizer: Any,
    args: TaskArgument,
    *,
    data: Any = None,
    batch_size: int = BATCH_SIZE,
    fast_path: bool = True,
) -> Report:
    """Scores a causal model or PEFT adapter in memory, and leaves it as it was.

    `data` is a DataFrame, a `datasets.Dataset` or a list of rows, for `args.metrics` to score.
    """
    if data is not None and (args.task != [CUSTOM_TASK] or args.data_path):
        raise InputError("data is scored by metrics. Set that, and neither task nor data_path.")
    source = None if data is None else memory_source(data, "data", RowSchema())
    benchmarks = BenchmarkSuite(args, tokenizer, source)
    warn_unused(args.unused())
    inference = InferenceRunner(Engine.of(model, batch_size, fast_path), tokenizer)
    report = benchmarks.run(inference)
    report.fallbacks[:0] = inference.engine.runner.fallbacks
    for fallback in report.fallbacks:
        logger.warning(fallback)
    return report


class BenchmarkSuite:
    """The benchmarks of one evaluation. Building it reads and checks their data, with no model."""

    def __init__(self, args: TaskArgument, tokenizer: Any, source: Source | None = None) -> None:
        self.args, faults = args, Faults()
        self.data: dict[str, QuestionSet | PerplexityText | CustomTask] = {}
        if not args.task:
            raise InputError("task is required.")
        for name in args.task:
            with faults.gather():
                if name == CUSTOM_TASK:
                    self.data[name] = CustomTask(args, tokenizer, source)
                else:
                    load = load_text if name == "ppl" else load_question_set
                    self.data[name] = load(TASKS[name], args)
        question_sets = [data for data in self.data.values() if isinstance(data, QuestionSet)]
        if question_sets and args.apply_chat_template and not tokenizer.chat_template:
            faults.append(
                "apply_chat_template is set, and the tokenizer has no chat template. Remove the "
                "key, or set chat_template."
            )
        faults.raise_any()
        if "subjects" not in dict(args.unused()):
            _check_subjects(args.subjects or [], question_sets)

    def check_fit(self, positions: int) -> None:
        args = self.args
        if isinstance(custom := self.data.get(CUSTOM_TASK), CustomTask):
            custom.prepare(positions)
        if "ppl" in self.data and (length := args.ppl_length or 0) > positions:
            raise InputError(
                f"ppl_length = {length}: the model has {positions} positions. Lower it."
            )
        limit = min(args.max_length or positions, positions)
        if "gsm8k" in self.data and args.max_new_tokens + 2 > limit:
            raise InputError(
                f"max_new_tokens = {args.max_new_tokens} leaves gsm8k no room for a question in "
                f"{limit:,} tokens. Lower it, or raise max_length."
            )

    def run(self, inference: InferenceRunner) -> Report:
        self.check_fit(inference.engine.positions)
        report = Report()
        for name, data in self.data.items():
            if isinstance(data, CustomTask):
                result = data.run(inference)
                report.tasks[name], predictions = result.summary, result.predictions
                report.fallbacks += filter(None, [result.warning()])
            elif isinstance(data, PerplexityText):
                report.tasks[name], predictions = perplexity(
                    data, inference, self.args, report.fallbacks
                )
            else:
                report.tasks[name], predictions = self._score_questions(data, inference, report)
            report.predictions += predictions
        report.usage = inference.usage()
        return report

    def _score_questions(
        self, question_set: QuestionSet, inference: InferenceRunner, report: Report
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        args, task, positions = self.args, question_set.task, inference.engine.positions
        limit = min(args.max_length or positions, positions)
        if limit < (args.max_length or 0):
            report.fallbacks.append(f"{task.name}: max_length is cut to the model's {limit:,}.")
        prompter = FewShotPrompter(
            question_set, inference.tokenizer, args.apply_chat_template, limit, args.max_new_tokens
        )
        if prompter.skips_reasoning:
            report.fallbacks.append(f"{task.name}: choices are scored after empty reasoning.")
        with inference.progress(task.name, sum(map(len, question_set.questions.values()))):
            by_subject = {
                s: list(grading.predictions(prompter, inference, s)) for s in question_set.questions
            }
        predictions = [prediction for group in by_subject.values() for prediction in group]

        counts = {
            "questions": len(predictions),
            "with_fewer_shots": sum(
                each["shots"] < question_set.num_fewshot for each in predictions
            ),
            "truncated": sum(each["truncated"] for each in predictions),
        }
        if is_cut := bool(counts["with_fewer_shots"] or counts["truncated"]):
            report.fallbacks.append(
                f"{task.name}: to fit {limit:,} tokens, {counts['with_fewer_shots']:,} of "
                f"{len(predictions):,} prompts lose shots, and {counts['truncated']:,} their start."
            )
        if task.scoring == "number":
            counts["answers_cut"] = sum(each["finish_reason"] == "length" for each in predictions)
        scores = TASK_SCORES[task.name]
        categories = {
            category: [by_subject[s] for s in by_subject if question_set.category(s) == category]
            for category in filter(None, map(question_set.category, by_subject))
        }
        summary = {
            "source": question_set.source,
            "protocol": self._protocol(prompter, limit if is_cut else None),
            "counts": counts,
            "scores": grading.averages(list(by_subject.values()), scores),
            "categories": {k: grading.averages(v, scores) for k, v in sorted(categories.items())},
            "subjects": {
                subject: {"category": question_set.category(subject)}
                | grading.averages([group], scores)
                for subject, group in by_subject.items()
            },
        }
        return summary, predictions

    def _protocol(self, prompter: FewShotPrompter, cut_to: int | None) -> dict[str, Any]:
        """How the task was run. Two scores are comparable only if all of this is the same."""
        question_set, task, args = prompter.question_set, prompter.task, self.args
        chat = prompter.chat_builder and {
            "fingerprint": digest(str(prompter.tokenizer.chat_template)),
            "date": prompter.chat_builder.encoder.day,
            **saved_prompt_settings(prompter.tokenizer),
        }
        generating = {"max_new_tokens": args.max_new_tokens, "stop_strings": grading.STOP_STRINGS}
        return {
            "split": question_set.split,
            "data_fingerprint": question_set.fingerprint(),
            "subjects": question_set.matched_subjects or None,
            "limit": args.limit,
            "num_fewshot": question_set.num_fewshot,
            "cut_to": cut_to,
            "header": task.header,
            "question": task.question,
            "chat_template": chat,
            "scoring": SCORING[task.scoring],
            **(generating if task.scoring == "number" else {}),
        }


def _check_subjects(wanted: list[str], question_sets: list[QuestionSet]) -> None:
    if unknown := [
        name for name in wanted if not any(name in each.matched_subjects for each in question_sets)
    ]:
        known = sorted(
            {name for each in question_sets for name in (*each.questions, *each.task.categories)}
        )
        near = difflib.get_close_matches(unknown[0], known, n=3) or known
        raise InputError(f"subjects: there is no {unknown[0]!r:.60}. Try {', '.join(near):.300}.")
    for question_set in question_sets:
        if wanted and not question_set.matched_subjects and len(question_set.questions) > 1:
            logger.warning(
                f"subjects names no subject of {question_set.task.name}, so all are scored."
            )
