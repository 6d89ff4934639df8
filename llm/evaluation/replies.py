"""Generates the last reply of each row in a dev or test split, and scores it."""

from collections.abc import Callable, Sequence
from typing import Any

from llm.arguments import GenerateArgument
from llm.arguments.generate import DETAIL_FIELDS
from llm.data import Examples
from llm.evaluation.inference_runner import InferenceRunner
from llm.evaluation.metrics.scorer import Scorer
from llm.evaluation.rouge_bleu import closest_reference, rouge_and_bleu
from llm.evaluation.task_rows import check_has_prompts, rows_of_examples
from llm.evaluation.task_scores import TaskResult, default_max_new_tokens, score_rows
from llm.inference.json_schema import schema_grammar
from llm.outputs.row_files import json_lines

GENERATED_FILE = "generated_output.json"


class ReplyEvaluation:
    """One split, with its metrics. Building it checks the split's rows, and needs no model."""

    def __init__(
        self,
        examples: Examples,
        tokenizer: Any,
        sampling: GenerateArgument,
        metrics: Sequence[str] | None = None,
    ) -> None:
        self.examples, self.sampling = examples, sampling.without(*DETAIL_FIELDS)
        self.scorer = Scorer(metrics or (), sampling.labels, sampling.json_schema)
        if sampling.json_schema is not None:
            schema_grammar(sampling.json_schema)
        check_has_prompts(examples)
        self.rows = rows_of_examples(examples, tokenizer)
        if metrics:
            self.scorer.check_references([(row.source, *row.references) for row in self.rows])

    def run(
        self,
        inference: InferenceRunner,
        note: Callable[[str], None],
        limit_key: str = "max_new_tokens",
    ) -> TaskResult:
        """With `eval_with_do_generation`, the scores include ROUGE and BLEU."""
        if (skipped := self.examples.account.kept - len(self.rows)) > 0:
            note(f"{skipped:,} rows have no prompt, so no reply is generated for them.")
        result = score_rows(inference, self.rows, self._limits(), self.sampling, self.scorer)
        if self.examples.args.eval_with_do_generation:
            outputs = (each["prediction"] for each in result.predictions)
            texts = [
                (output, closest_reference(output, row.references))
                for output, row in zip(outputs, self.rows, strict=True)
            ]
            result.summary["scores"] |= rouge_and_bleu(texts)
        if self.scorer.metrics and (warning := result.warning(limit_key)):
            note(warning)
        return result

    def _limits(self) -> list[int]:
        args, limit = self.examples.args, self.sampling.max_new_tokens
        if limit or not args.eval_with_do_generation:
            return [limit or default_max_new_tokens(self.rows)] * len(self.rows)
        if args.is_set("max_length"):
            return [args.max_length - len(row.prompt.tokens) for row in self.rows]
        return [max(args.max_length, row.reference_length) for row in self.rows]


def generated_lines(result: TaskResult) -> str:
    """The content of `generated_output.json`. PaddleNLP's two keys come first."""
    return json_lines(
        [
            {"output": each["prediction"], "tgt": each["reference"]}
            | {key: each[key] for key in ("prompt", "id", "source", "line", "finish_reason")}
            for each in result.predictions
        ]
    )
