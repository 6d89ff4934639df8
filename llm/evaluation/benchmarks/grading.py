"""Gets the model's answers to a benchmark's questions, grades them, and averages the grades."""

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from llm.arguments import GenerateArgument
from llm.evaluation.benchmarks.prompting import FewShotPrompter, QuestionPrompt
from llm.evaluation.benchmarks.questions import LETTERS
from llm.evaluation.inference_runner import InferenceRunner
from llm.inference.reasoning import without_reasoning
from llm.inference.scoring import ScoringRequest

STOP_STRINGS = ["Question:", "</s>", "<|im_end|>"]
_FINAL_NUMBER = re.compile(r"#### (-?[0-9.,]+)")
_ANY_NUMBER = re.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")

Prediction = dict[str, Any]


def predictions(
    prompter: FewShotPrompter, inference: InferenceRunner, subject: str
) -> Iterator[Prediction]:
    """Yields a prediction for each question, with its grades under the task's score names."""
    prompts, results = prompter.build(subject), dict[int, Any]()
    # Prompts with the same shots share a prefix. One with fewer shots would shorten that prefix
    # for all, so each group runs separately.
    for kind in dict.fromkeys((each.shots, each.truncated) for each in prompts):
        group = {n: each for n, each in enumerate(prompts) if (each.shots, each.truncated) == kind}
        results |= zip(group, _run_model(prompter, inference, list(group.values())), strict=True)
    for number, each in enumerate(prompts):
        grade = _grade_number if prompter.task.scoring == "number" else _grade_choice
        yield {
            "task": prompter.task.name,
            "subject": subject,
            "number": number + 1,
            "id": each.question.id,
            "source": each.question.source,
            "question": each.question.text,
            **grade(prompter, each, results[number]),
            "shots": each.shots,
            "truncated": each.truncated,
        }


def averages(by_subject: Sequence[Sequence[Prediction]], scores: Sequence[str]) -> dict[str, float]:
    """Weighted: every question counts the same. Macro: every subject does."""
    results: dict[str, float] = {"questions": sum(map(len, by_subject))}
    for name in scores:
        grades = [[prediction[name] for prediction in subject] for subject in by_subject]
        results[name], results[f"{name}_stderr"] = _mean_and_stderr(
            [grade for group in grades for grade in group]
        )
        if len(grades) > 1:
            means, errors = zip(*map(_mean_and_stderr, grades), strict=True)
            results[f"macro_{name}"] = statistics.fmean(means)
            results[f"macro_{name}_stderr"] = math.hypot(*errors) / len(errors)
    return results


def extract_numbers(text: str) -> tuple[str | None, str | None]:
    """The first number after `####`, and the last number of all."""
    final, every = _FINAL_NUMBER.search(text), _ANY_NUMBER.findall(text)
    return _without_separators(final[1]) if final else None, _without_separators(
        every[-1]
    ) if every else None


def _without_separators(number: str) -> str:
    return re.sub(r"[,$]", "", number.strip()).removesuffix(".")


def _mean_and_stderr(grades: Sequence[bool]) -> tuple[float, float]:
    """The standard error of a single grade is NaN."""
    share = sum(grades) / len(grades)
    return share, math.sqrt(share * (1 - share) / (len(grades) - 1)) if len(
        grades
    ) > 1 else math.nan


def _run_model(
    prompter: FewShotPrompter, inference: InferenceRunner, prompts: list[QuestionPrompt]
) -> list[Any]:
    if prompter.task.scoring != "number":
        return inference.score(
            [ScoringRequest(each.prompt, each.continuations) for each in prompts]
        )
    greedy = GenerateArgument(stop_strings=STOP_STRINGS, repetition_penalty=1.0)
    return inference.generate([(each.prompt, prompter.max_new_tokens) for each in prompts], greedy)


def _grade_choice(
    prompter: FewShotPrompter, prompt: QuestionPrompt, scores: list[float]
) -> Prediction:
    question = prompt.question
    expected, chosen = LETTERS[int(question.answer)], LETTERS[scores.index(max(scores))]
    results: Prediction = {
        "choices": question.choices,
        "answer": expected,
        "log_probabilities": scores,
    }
    results |= {"prediction": chosen, "acc": chosen == expected}
    if prompter.task.scoring == "texts":
        per_character = [
            s / max(len(text), 1) for s, text in zip(scores, question.choices, strict=True)
        ]
        chosen = LETTERS[per_character.index(max(per_character))]
        results |= {"prediction_norm": chosen, "acc_norm": chosen == expected}
    return results


def _grade_number(
    prompter: FewShotPrompter, prompt: QuestionPrompt, answer: list[str]
) -> Prediction:
    (text, reason), expected = (
        answer,
        _without_separators(str(prompt.question.answer).rpartition("####")[2]),
    )
    final, last = extract_numbers(without_reasoning(text))
    return {
        "answer": expected,
        "output": text,
        "finish_reason": reason,
        "prediction": final,
        "prediction_flexible": last,
        "acc": final == expected,
        "acc_flexible": last == expected,
    }
