"""Generates an answer to each of the user's rows, and scores the answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llm.arguments import GenerateArgument
from llm.arguments.metrics import CUSTOM_TASK
from llm.evaluation.inference_runner import InferenceRunner
from llm.evaluation.metrics.scorer import Scorer
from llm.evaluation.task_rows import TaskRow, row_id
from llm.inference.detokenizer import decode
from llm.inference.reasoning import answer_prefix, without_reasoning
from llm.reporting.predictions import Prediction
from llm.stored import digest

_DEFAULT_MAX_NEW_TOKENS = 512
# Enough of a prompt's end to show whether it opens the reply's reasoning.
_PROMPT_END_TOKENS = 16


@dataclass
class TaskResult:
    # For `run.json`: the `protocol`, `counts` and `scores`, and any tables by class or field.
    summary: dict[str, Any]
    predictions: list[Prediction]

    def warning(self, limit_key: str = "max_new_tokens") -> str | None:
        """`limit_key` is the argument that limited the answers' length."""
        if not self.summary["counts"]["answers_cut"]:
            return None
        return (
            f"Some answers reached {limit_key}, and are scored as far as they got. Their "
            "finish_reason is length."
        )


def default_max_new_tokens(rows: Sequence[TaskRow]) -> int:
    """Leaves room for an answer that is longer than any reference."""
    return max(_DEFAULT_MAX_NEW_TOKENS, *(2 * row.reference_length for row in rows))


def score_rows(
    inference: InferenceRunner,
    rows: Sequence[TaskRow],
    limits: Sequence[int],
    args: GenerateArgument,
    scorer: Scorer,
) -> TaskResult:
    """`limits` has the most new tokens for each row."""
    tokenizer = inference.tokenizer
    with inference.progress("generating", len(rows)):
        replies = inference.respond([row.prompt for row in rows], limits, args)
    predictions, prefix = [], answer_prefix(tokenizer)
    for number, (row, reply) in enumerate(zip(rows, replies, strict=True), 1):
        answer = reply["text"]
        if not args.labels and args.json_schema is None:
            prompt_end = decode(tokenizer, row.prompt.tokens[-_PROMPT_END_TOKENS:], special=True)
            answer = without_reasoning(answer, prompt_end).removeprefix(prefix)
        prediction = {
            "task": CUSTOM_TASK,
            "number": number,
            "id": row_id(row.record),
            "source": row.source,
            "line": row.line,
            "prompt": row.prompt_text,
            "reference": row.reference,
            "prediction": answer,
            **scorer.score_row(row, answer),
            "finish_reason": reply["finish_reason"],
            "truncated": row.prompt.truncated,
        }
        if answer != reply["text"]:
            prediction["output"] = reply["text"]
        if reply["label_probabilities"]:
            prediction["label_probabilities"] = reply["label_probabilities"]
        predictions.append(prediction)
    return TaskResult(summarize(rows, predictions, args, scorer), predictions)


def summarize(
    rows: Sequence[TaskRow],
    predictions: Sequence[Prediction],
    args: GenerateArgument,
    scorer: Scorer,
) -> dict[str, Any]:
    texts = [(row.prompt_text, *row.references) for row in rows]
    settings = {name: value for name, value in args.to_dict().items() if args.is_non_default(name)}
    if args.is_greedy:
        settings.pop("seed", None)
    return {
        "protocol": {"data_fingerprint": digest(repr(texts)), **settings},
        "counts": {
            "rows": len(predictions),
            "correct": sum(each["correct"] for each in predictions),
            "truncated": sum(each["truncated"] for each in predictions),
            "answers_cut": sum(each["finish_reason"] == "length" for each in predictions),
        },
        **scorer.summarize(rows, predictions),
    }
