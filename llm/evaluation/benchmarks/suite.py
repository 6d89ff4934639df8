"""Runs the benchmarks that the arguments name."""

import difflib
import logging
from collections import defaultdict
from typing import Any

from llm.arguments import TaskArgument
from llm.arguments.base import warn_unused
from llm.arguments.inference import BATCH_SIZE
from llm.arguments.tasks import TASK_SCORES
from llm.data.chat.base_templates import saved_prompt_settings
from llm.errors import Faults, InputError
from llm.evaluation.benchmarks import grading
from llm.evaluation.benchmarks.loading import (
    PerplexityText,
    QuestionSet,
    digest,
    load_question_set,
    load_text,
)
from llm.evaluation.benchmarks.perplexity import perplexity
from llm.evaluation.benchmarks.prompting import FewShotPrompter
from llm.evaluation.benchmarks.tasks import SCORING, TASKS
from llm.evaluation.inference_runner import InferenceRunner
from llm.evaluation.report import Report
from llm.inference.engine import Engine

logger = logging.getLogger(__name__)


def evaluate(
    model: Any,
    tokenizer: Any,
    args: TaskArgument,
    *,
    batch_size: int = BATCH_SIZE,
    fast_path: bool = True,
) -> Report:
    """Scores a causal model or PEFT adapter in memory, and leaves it as it was."""
    benchmarks = BenchmarkSuite(args, tokenizer)
    warn_unused(args.unused())
    answers = InferenceRunner(Engine.of(model, batch_size, fast_path), tokenizer)
    report = benchmarks.run(answers)
    report.fallbacks[:0] = answers.engine.runner.fallbacks
    for fallback in report.fallbacks:
        logger.warning(fallback)
    return report


class BenchmarkSuite:
    """Building one reads and checks all of the data, and needs no model."""

    def __init__(self, args: TaskArgument, tokenizer: Any) -> None:
        self.args, self.data, faults = args, dict[str, QuestionSet | PerplexityText](), Faults()
        if not args.task:
            raise InputError("task is required.")
        for name in args.task:
            with faults.gather():
                self.data[name] = (load_text if name == "ppl" else load_question_set)(
                    TASKS[name], args
                )
        exams = [data for data in self.data.values() if isinstance(data, QuestionSet)]
        if exams and args.apply_chat_template and not tokenizer.chat_template:
            faults.append(
                "apply_chat_template is set, and the tokenizer has no chat template. Remove the "
                "key, or set chat_template."
            )
        faults.raise_any()
        if "subjects" not in dict(args.unused()):
            _check_subjects(args.subjects or [], exams)

    def check_fit(self, positions: int) -> None:
        args = self.args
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

    def run(self, answers: InferenceRunner) -> Report:
        self.check_fit(answers.engine.positions)
        report = Report()
        for name, data in self.data.items():
            if isinstance(data, PerplexityText):
                report.tasks[name], predictions = perplexity(
                    data, answers, self.args, report.fallbacks
                )
            else:
                report.tasks[name], predictions = self._sit(data, answers, report)
            report.predictions += predictions
        report.usage = answers.usage()
        return report

    def _sit(
        self, exam: QuestionSet, answers: InferenceRunner, report: Report
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        args, task, positions = self.args, exam.task, answers.engine.positions
        limit = min(args.max_length or positions, positions)
        if limit < (args.max_length or 0):
            report.fallbacks.append(f"{task.name}: max_length is cut to the model's {limit:,}.")
        asker = FewShotPrompter(
            exam, answers.tokenizer, args.apply_chat_template, limit, args.max_new_tokens
        )
        if asker.skips_reasoning:
            report.fallbacks.append(f"{task.name}: choices are scored after empty reasoning.")
        with answers.counting(task.name, sum(map(len, exam.questions.values()))):
            marked = {s: list(grading.predictions(asker, answers, s)) for s in exam.questions}
        every = [prediction for some in marked.values() for prediction in some]

        counts = {
            "questions": len(every),
            "with_fewer_shots": sum(each["shots"] < exam.num_fewshot for each in every),
            "truncated": sum(each["truncated"] for each in every),
        }
        if is_cut := bool(counts["with_fewer_shots"] or counts["truncated"]):
            report.fallbacks.append(
                f"{task.name}: to fit {limit:,} tokens, {counts['with_fewer_shots']:,} of "
                f"{len(every):,} prompts lose shots, and {counts['truncated']:,} their start."
            )
        if task.scoring == "number":
            counts["answers_cut"] = sum(each["finish_reason"] == "length" for each in every)
        scores, categories = TASK_SCORES[task.name], defaultdict(list)
        for subject in filter(exam.category, marked):
            categories[exam.category(subject)].append(marked[subject])
        part = {
            "source": exam.source,
            "protocol": self._protocol(asker, limit if is_cut else None),
            "counts": counts,
            "scores": grading.averages(list(marked.values()), scores),
            "categories": {k: grading.averages(v, scores) for k, v in sorted(categories.items())},
            "subjects": {
                subject: {"category": exam.category(subject)} | grading.averages([some], scores)
                for subject, some in marked.items()
            },
        }
        return part, every

    def _protocol(self, asker: FewShotPrompter, cut_to: int | None) -> dict[str, Any]:
        """Two scores compare only if all of this is the same."""
        exam, task, args = asker.exam, asker.task, self.args
        chat = asker.prompter and {
            "fingerprint": digest(str(asker.tokenizer.chat_template)),
            "date": asker.prompter.encoder.day,
            **saved_prompt_settings(asker.tokenizer),
        }
        generating = {"max_new_tokens": args.max_new_tokens, "stop_strings": grading.STOP_STRINGS}
        return {
            "split": exam.split,
            "data_fingerprint": exam.fingerprint(),
            "subjects": exam.matched_subjects or None,
            "limit": args.limit,
            "num_fewshot": exam.num_fewshot,
            "cut_to": cut_to,
            "header": task.header,
            "question": task.question,
            "chat_template": chat,
            "scoring": SCORING[task.scoring],
            **(generating if task.scoring == "number" else {}),
        }


def _check_subjects(wanted: list[str], exams: list[QuestionSet]) -> None:
    if unknown := [name for name in wanted if not any(name in e.matched_subjects for e in exams)]:
        known = sorted({name for e in exams for name in (*e.questions, *e.task.categories)})
        near = difflib.get_close_matches(unknown[0], known, n=3) or known
        raise InputError(f"subjects: there is no {unknown[0]!r:.60}. Try {', '.join(near):.300}.")
    for exam in exams if wanted else ():
        if not exam.matched_subjects and len(exam.questions) > 1:
            logger.warning(f"subjects names none of {exam.task.name}'s, so all of them are scored.")
