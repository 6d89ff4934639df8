"""Marks an exam's answers, and averages the marks."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from llm.arguments import GenerateArgument
from llm.evaluation.benchmarks.prompting import FewShotPrompter, QuestionPrompt
from llm.evaluation.benchmarks.questions import LETTERS
from llm.evaluation.inference_runner import InferenceRunner
from llm.inference.scoring import ScoringRequest

STOP_STRINGS = ["Question:", "</s>", "<|im_end|>"]
_FINAL_NUMBER = re.compile(r"#### (-?[0-9.,]+)")
_ANY_NUMBER = re.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")

Prediction = dict[str, Any]


def predictions(
    asker: FewShotPrompter, answers: InferenceRunner, subject: str
) -> Iterator[Prediction]:
    """One for each question, with its marks under the names of the task's scores."""
    asked, found = asker.ask(subject), dict[int, Any]()
    # Those with the same shots start alike, and one that lost some would spoil that for all.
    groups = defaultdict(list)
    for number, each in enumerate(asked):
        groups[each.shots, each.truncated].append(number)
    for numbers in groups.values():
        found.update(
            zip(numbers, _answer(asker, answers, [asked[n] for n in numbers]), strict=True)
        )
    for number, each in enumerate(asked):
        mark = _number if asker.task.scoring == "number" else _choice
        yield {
            "task": asker.task.name,
            "subject": subject,
            "number": number + 1,
            "id": each.question.id,
            "question": each.question.text,
            **mark(asker, each, found[number]),
            "shots": each.shots,
            "truncated": each.truncated,
        }


def averages(by_subject: Sequence[Sequence[Prediction]], scores: Sequence[str]) -> dict[str, float]:
    """Weighted: every question counts the same. Macro: every subject does."""
    found: dict[str, float] = {"questions": sum(map(len, by_subject))}
    for name in scores:
        marks = [[prediction[name] for prediction in subject] for subject in by_subject]
        found[name], found[f"{name}_stderr"] = _mean([mark for some in marks for mark in some])
        if len(marks) > 1:
            means, errors = zip(*map(_mean, marks), strict=True)
            found[f"macro_{name}"] = statistics.fmean(means)
            found[f"macro_{name}_stderr"] = math.hypot(*errors) / len(errors)
    return found


def extract_numbers(text: str) -> tuple[str | None, str | None]:
    """The first number after `####`, and the last number of all."""
    final, every = _FINAL_NUMBER.search(text), _ANY_NUMBER.findall(text)
    return _plain(final[1]) if final else None, _plain(every[-1]) if every else None


def _plain(number: str) -> str:
    return re.sub(r"[,$]", "", number.strip()).removesuffix(".")


def _mean(marks: Sequence[bool]) -> tuple[float, float]:
    """With its standard error, which one mark has none of."""
    share = sum(marks) / len(marks)
    return share, math.sqrt(share * (1 - share) / (len(marks) - 1)) if marks[1:] else math.nan


def _answer(
    asker: FewShotPrompter, answers: InferenceRunner, asked: list[QuestionPrompt]
) -> list[Any]:
    if asker.task.scoring != "number":
        return answers.scores([ScoringRequest(each.prompt, each.continuations) for each in asked])
    greedy = GenerateArgument(stop_strings=STOP_STRINGS, repetition_penalty=1.0)
    return answers.texts([(each.prompt, asker.new_tokens) for each in asked], greedy)


def _choice(asker: FewShotPrompter, asked: QuestionPrompt, scores: list[float]) -> Prediction:
    question = asked.question
    right, chosen = LETTERS[int(question.answer)], LETTERS[scores.index(max(scores))]
    found: Prediction = {"choices": question.choices, "answer": right, "log_probabilities": scores}
    found |= {"prediction": chosen, "acc": chosen == right}
    if asker.task.scoring == "texts":
        norms = [s / max(len(text), 1) for s, text in zip(scores, question.choices, strict=True)]
        chosen = LETTERS[norms.index(max(norms))]
        found |= {"prediction_norm": chosen, "acc_norm": chosen == right}
    return found


def _number(asker: FewShotPrompter, asked: QuestionPrompt, answer: list[str]) -> Prediction:
    (text, reason), right = answer, _plain(str(asked.question.answer).rpartition("####")[2])
    final, last = extract_numbers(text)
    found = {"answer": right, "output": text, "finish_reason": reason}
    marks = {"acc": final == right, "acc_flexible": last == right}
    return found | {"prediction": final, "prediction_flexible": last} | marks
